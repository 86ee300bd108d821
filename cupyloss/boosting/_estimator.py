"""What the four estimators share: their two parameters, and the rows that they learn from."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from scipy.special import expit, softmax
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.links import LinkName
from cupyloss.boosting._start import best_constant
from cupyloss.boosting._task import Task, facts_of, suited

OWN_PARAMETERS = ("loss", "loss_options")
DOC = """`{parent}`, trained on a loss of `cupyloss`.

    Parameters
    ----------
    loss : function, optional
        A loss that suits trees, such as `cupyloss.{example}`. Training starts from its best
        constant score, the evaluation sets report it under its name, and predictions go through
        its link. With None this is the library's own estimator.
    loss_options : dict, optional
        The options of `loss`. A search can also set one of them as ``loss_options__<name>``.
    **kwargs
        The arguments of `{parent}`, except for ``objective``.
    """

Arguments = dict[str, Any]
"""Those of a call of ``fit``, by name."""


class WithLoss:
    """Goes before the library's class. It has no ``get_params``, or theirs would recurse."""

    loss: Loss[...] | None
    loss_options: Mapping[str, Any] | None

    def set_params(self, **params: Any) -> Self:
        """Set parameters, among them single options of the loss as ``loss_options__<name>``."""
        for key in [key for key in params if key.startswith("loss_options__")]:
            options = params.get("loss_options", self.loss_options) or {}
            params["loss_options"] = {**options, key.partition("__")[2]: params.pop(key)}
        return super().set_params(**params)  # type: ignore[misc]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy or R², as the library does, over the rows that are not ignored."""
        return super().score(*self._kept(X, y, sample_weight))  # type: ignore[misc]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        # Tags are also read from an estimator with bad parameters, which only fit may refuse.
        facts = facts_of(self.loss)
        if tags.classifier_tags and facts:
            tags.classifier_tags.multi_class = facts.name == "softmax"
            tags.classifier_tags.multi_label &= facts.name != "softmax"
        tags.target_tags.positive_only = facts is not None and facts.name == "log"
        return tags

    def _fit_loss(self, task: Task, fit: Callable[..., Any], arguments: Arguments) -> None:
        raise NotImplementedError

    def _kept(self, X: Any, y: Any, *others: Any) -> tuple[Any, ...]:
        """Return the arrays less the rows that ``ignore_index`` marks."""
        ignore_index = (self.loss_options or {}).get("ignore_index")
        if ignore_index is None or (is_kept := on_host(y).ravel() != ignore_index).all():
            return X, y, *others
        rows = np.flatnonzero(is_kept)
        return tuple(a if a is None else _safe_indexing(a, rows) for a in (X, y, *others))

    def _drop_ignored(self, arguments: Arguments, companions: Mapping[str, str]) -> None:
        """`companions` names each further array with a row for each label, and its lists."""
        names, lists = ["X", "y", *companions], list(companions.values())
        arguments.update(zip(names, self._kept(*map(arguments.get, names)), strict=True))
        if pairs := arguments.get("eval_set"):
            given = [per_set(arguments.get(name), len(pairs)) for name in lists]
            kept = [self._kept(*pair, *rest) for pair, *rest in zip(pairs, *given, strict=True)]
            arguments["eval_set"] = [arrays[:2] for arrays in kept]
            arguments.update((name, [a[i] for a in kept]) for i, name in enumerate(lists, 2))


def fit_with_loss(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a library's ``fit``, with its signature, as it is for an estimator with a loss."""
    signature = inspect.signature(fit)

    @wraps(fit)
    def with_loss(self: WithLoss, *args: Any, **kwargs: Any) -> Any:
        if self.loss is None:
            if self.loss_options:
                raise ValueError(f"loss_options needs a loss, got {self.loss_options} and none")
            return fit(self, *args, **kwargs)
        arguments = dict(signature.bind(self, *args, **kwargs).arguments)
        del arguments["self"]
        if arguments["y"] is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        task = Task(self.loss, self.loss_options or {})
        if is_classifier(self) != (task.link in ("logit", "softmax")):
            kind = "regressor" if is_classifier(self) else "classifier"
            raise TypeError(f"{task.name} is a loss for a {kind}, not for {type(self).__name__}")
        if "ignore_index" in task.options:
            # Those rows are dropped, and the classes that remain may be numbered anew.
            task.options["ignore_index"] = None
        self._fit_loss(task, fit, arguments)
        return self

    return with_loss


def threads(*settings: Any) -> int:
    """Return how many threads the library has, which are idle while the loss is worked out."""
    return effective_n_jobs(int(next(filter(None, settings), -1)))


def link_of(task: Task, labels: NDArray) -> LinkName:
    """Two classes get one score under any loss, as they do under the libraries' own."""
    has_many = task.link in ("logit", "softmax") and labels.max(initial=0) > 1
    if has_many and task.link == "logit":
        raise ValueError(
            f"Only binary classification is supported by {task.name}, with labels 0 and 1: for "
            f"more classes use one of {suited('softmax')}"
        )
    return "logit" if task.link == "softmax" and not has_many else task.link


def start(task: Task, link: LinkName, labels: NDArray, weights: NDArray | None) -> Any:
    is_classes = task.link == "softmax"
    score = best_constant(task, labels if is_classes else labels.astype(np.float64), weights)
    return score[1] - score[0] if is_classes and link == "logit" else score


def linked(link: LinkName, scores: NDArray) -> NDArray:
    if link == "softmax":
        return softmax(scores, axis=-1)
    return {"identity": np.asarray, "log": np.exp, "logit": expit}[link](scores)


def on_predictions(metric: Callable[..., Any], link: LinkName) -> Callable[..., Any]:
    """Return a user's metric as one of raw scores, which is what a custom objective gives it."""

    @wraps(metric)
    def of_scores(y_true: NDArray, scores: NDArray, *args: Any, **kwargs: Any) -> Any:
        return metric(y_true, linked(link, scores), *args, **kwargs)

    return of_scores


def favouring(positives: float, labels: NDArray, weights: NDArray | None) -> NDArray | None:
    """Return the weights, with those of class 1 multiplied by `positives`."""
    if positives == 1:
        return weights
    return (np.where(labels == 1, positives, 1) * (1 if weights is None else weights)).astype("f")


def on_host(array: Any) -> NDArray:
    if hasattr(array, "__cuda_array_interface__"):
        import cupy

        return cupy.asnumpy(array)
    return np.asarray(array)


def checked_weights(weights: Any, labels: NDArray) -> NDArray | None:
    if weights is None:
        return None
    weights = on_host(weights).astype(np.float32)
    if weights.ndim and weights.shape != labels.shape[:1]:
        raise ValueError(f"sample_weight must have shape {labels.shape[:1]}, got {weights.shape}")
    return np.broadcast_to(weights, labels.shape[:1])


@contextmanager
def replaced(estimator: object, **attributes: Any) -> Iterator[None]:
    """The libraries' ``fit`` reads attributes, but scikit-learn forbids it to change them."""
    before = {name: getattr(estimator, name) for name in attributes}
    vars(estimator).update(attributes)
    try:
        yield
    finally:
        vars(estimator).update(before)


def per_set(arrays: Any, count: int) -> list[Any]:
    """LightGBM also takes a dictionary by position, and a list that stops early."""
    by_position = arrays if isinstance(arrays, dict) else dict(enumerate(arrays or ()))
    return [by_position.get(position) for position in range(count)]
