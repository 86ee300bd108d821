"""What a loss that suits trees, with its options, makes of scores and labels."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

import cupyloss
from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.links import Link, LinkName
from cupyloss._core.spec import Shared

_RESERVED = {"axis", "reduction", *Shared.__annotations__}


class Task:
    """A loss that suits trees, with its options."""

    def __init__(self, loss: Loss[...], options: Mapping[str, Any]) -> None:
        self.loss, self.name = loss, getattr(loss, "__name__", repr(loss))
        self.facts = facts_of(loss) or _refuse(loss, self.name)
        self.link = self.facts.name
        known = inspect.signature(loss).parameters.values()
        defaults = {p.name: p.default for p in known if p.kind is p.KEYWORD_ONLY}
        off_link = self.facts.broken_by
        allowed = [name for name in defaults if name not in _RESERVED.union(off_link)]
        for name in options.keys() - allowed:
            why = ", which would change what a score means" if name in off_link else ""
            raise TypeError(f"with trees, {self.name} takes {allowed}, got {name!r}{why}")
        self.options = {name: options.get(name, defaults[name]) for name in allowed}
        self.has_arrays = any(np.ndim(value) for value in self.options.values())
        # A bad option should fail here, and not once the data is loaded.
        numbers = {name: value for name, value in options.items() if not np.ndim(value)}
        scores = np.empty((0, 2) if self.link == "softmax" else 0)
        loss.workspace_size(scores, np.empty(0, int), **numbers)

    @property
    def quantile(self) -> Any:
        """The quantile of the labels that the loss seeks, or None if it seeks none."""
        return self._fact(self.facts.quantile)

    @property
    def power(self) -> Any:
        """The power of the mean with which the variance grows, or None if it is no likelihood."""
        return self._fact(self.facts.power)

    def _fact(self, fact: float | str | None) -> Any:
        return self.options[fact] if isinstance(fact, str) else fact

    def refuse_setting(self, name: str, value: Any, options: Iterable[str]) -> None:
        """Refuse a setting of a library's own objectives, unless one of `options` says the same."""
        if not any(np.array_equal(value, self.options.get(option, ())) for option in options):
            raise ValueError(
                f"{name} has no effect on {self.name}: its options {list(self.options)} go in "
                f"loss_options, or are keywords of its objective"
            )

    def labels(self, labels: Any, scores: NDArray) -> NDArray:
        """Return a library's labels, which are floats and may be flat, as the loss takes them."""
        labels = np.asarray(labels)
        if self.link == "softmax":
            with np.errstate(invalid="ignore"):
                classes = labels.astype(np.int64)
            _require(classes == labels, labels, "whole numbers")
            return classes
        if np.ndim(self.quantile) and scores.ndim == 2 and labels.size == len(scores):
            return labels.reshape(-1, 1)
        if labels.size != scores.size:
            raise ValueError(
                f"{self.name} needs a label per score, got {labels.size} for shape "
                f"{scores.shape}: for several classes use one of {suited('softmax')}"
            )
        if self.link == "logit":
            _require((labels >= 0) & (labels <= 1), labels, "in [0, 1]")
        else:
            _require(np.isfinite(labels), labels, "finite")
        return labels.reshape(scores.shape)

    def mean(self, scores: NDArray, labels: NDArray, weights: NDArray | None) -> float:
        """Return the weighted mean of the loss over the rows that are not ignored."""
        scores = self.widened(scores)
        shares = np.ones(len(scores)) if weights is None else weights
        total = self.loss(
            scores,
            labels,
            sample_weight=self.per_row(weights, scores),
            reduction="sum",
            dtype=np.float64,
            **self.options,
        )
        if self.link != "softmax":
            return float(total / (shares.sum(dtype=np.float64) * scores[0].size))
        is_kept = (labels != self.options.get("ignore_index")) & (shares != 0)
        shares, class_weights = shares[is_kept], self.options.get("weight")
        if class_weights is not None:
            shares = shares * np.asarray(class_weights)[labels[is_kept]]
        return float(total / shares.sum(dtype=np.float64))

    def widened(self, scores: NDArray) -> NDArray:
        """Two classes share one score, by which the second leads the first."""
        if self.link == "softmax" and scores.ndim == 1:
            return np.stack([np.zeros_like(scores), scores]).T
        return scores

    def per_row(self, weights: NDArray | None, scores: NDArray) -> Any:
        has_outputs = scores.ndim == 2 and self.link != "softmax"
        return weights[:, None] if weights is not None and has_outputs else weights


def row_weights(weights: Any) -> NDArray | None:
    """XGBoost gives an empty array for none."""
    return None if weights is None or not np.size(weights) else np.ravel(weights)


def facts_of(loss: object) -> Link | None:
    spec = getattr(loss, "_spec", None)
    return spec.link if spec and spec.has_hessian else None


def suited(*links: LinkName) -> str:
    """Name the losses of `cupyloss` that have one of these links, or any link, for a message."""
    facts = {name: facts_of(getattr(cupyloss, name)) for name in cupyloss.__all__}
    return ", ".join(name for name, f in facts.items() if f and (not links or f.name in links))


def _refuse(loss: Loss[...], name: str) -> NoReturn:
    if not hasattr(loss, "_spec"):
        why = "is not a loss of cupyloss"
    elif not loss._spec.has_hessian:
        why = "has no grad_and_hessian"
    elif more := [n for n, x in list(loss._spec.inputs.items())[2:] if not x.is_optional]:
        why = f"needs a {more[0]} beside each score"
    else:
        why = (
            "declares no link from an unbounded score to a prediction. Those that take "
            "probabilities, give none or have no curvature cannot"
        )
    raise TypeError(f"loss must suit trees, but {name} {why}: use one of {suited()}")


def _require(is_valid: NDArray, labels: NDArray, wanted: str) -> None:
    if not is_valid.all():
        position = int(is_valid.argmin())
        raise ValueError(f"labels must be {wanted}, got {labels.flat[position]} at {position}")
