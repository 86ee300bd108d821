"""All that relies on LightGBM's private names, or on the text of its models."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cupyloss.boosting._estimator import OWN_PARAMETERS


class Hooks:
    """Goes before LightGBM's estimator, and decides which parameters reach its booster."""

    _library_class: type
    _other_params: dict[str, Any]
    _objective: Any
    objective: Any
    _training: Mapping[str, Any] = {}
    """The parameters that take the place of the user's while ``fit`` runs."""

    def _process_params(self, stage: str) -> dict[str, Any]:
        # LightGBM would read "loss" as another name for its objective.
        plain = copy.copy(self)
        plain.__class__ = self._library_class
        others = self._other_params.items()
        plain._other_params = {name: value for name, value in others if name not in OWN_PARAMETERS}
        if stage == "fit":
            # The link of an earlier fit must not become the objective of this one.
            plain._objective = self.objective
        params = plain._process_params(stage)
        self._objective = plain._objective
        return params | dict(self._training)

    def _finish(self, booster: Any, objective: str, start: Any) -> None:
        """Make the model one of `objective`, which applies the link when it predicts."""
        self._objective = objective
        booster.model_from_string(_finished(booster.model_to_string(-1), objective, start))


class KeepConfiguration:
    """LightGBM clears its objective before a custom round, which fails if no feature can split.

    The objective is clear already, so this callback tells it that.
    """

    before_iteration = True

    def __call__(self, env: Any) -> None:
        env.model._Booster__set_objective_to_none = True


def _finished(model: str, objective: str, start: Any) -> str:
    """Return a model's text with its link named, and its start added to the first trees.

    That is how LightGBM saves a model of its own objectives.
    """
    header, *trees = re.split(r"^(?=Tree=|end of trees)", model, flags=re.MULTILINE)
    classes = re.findall(r"^num_class=(\d+)", header, re.MULTILINE)[0]
    details = {"binary": " sigmoid:1", "multiclass": f" num_class:{classes}"}.get(objective, "")
    # The sizes are an optional index, which the new numbers would put out of date.
    header = re.sub(r"^(objective|tree_sizes)=.*\n", "", header, flags=re.MULTILINE)
    header = header.replace("\nfeature_names=", f"\nobjective={objective}{details}\nfeature_names=")
    for index, score in enumerate([] if start is None else np.ravel(start)):
        trees[index] = "".join(_shifted(line, score) for line in trees[index].splitlines(True))
    return header + "".join(trees)


def _shifted(line: str, score: float) -> str:
    name, _, values = line.partition("=")
    if name not in ("leaf_value", "internal_value", "leaf_const"):
        return line
    return f"{name}={' '.join(repr(float(value) + float(score)) for value in values.split())}\n"
