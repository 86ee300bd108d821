"""Which losses suit trees, and what one with its options makes of scores and labels."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.spec import Shared

Link = Literal["identity", "exp", "sigmoid", "softmax"]
"""What turns a score into a prediction."""

_LINKS: dict[str, Link] = {
    "binary_cross_entropy_with_logits": "sigmoid",
    "sigmoid_focal_loss": "sigmoid",
    "sparse_softmax_cross_entropy": "softmax",
    "softmax_focal_loss": "softmax",
    "mse_loss": "identity",
    "l1_loss": "identity",
    "huber_loss": "identity",
    "smooth_l1_loss": "identity",
    "log_cosh_loss": "identity",
    "quantile_loss": "identity",
    "poisson_nll_loss": "exp",
    "tweedie_loss": "exp",
}
_UNSUITED = {
    "binary_cross_entropy": "takes probabilities, but trees give unbounded scores",
    "nll_loss": "takes log-probabilities, but trees give unbounded scores",
    "hinge_loss": "has no curvature and gives no probabilities",
    "soft_margin_loss": "is binary_cross_entropy_with_logits for labels of -1 and 1",
    "sparse_sigmoid_focal_loss": "gives probabilities that do not sum to 1",
    "gaussian_nll_loss": "needs a variance beside each score",
}
_RESERVED = {"axis", "reduction", *Shared.__annotations__}
# They change what a score means, which the libraries' predictions would not follow.
_OFF_LINK = {"temperature", "softcap", "z_loss", "log_input"}


class Task:
    """A loss that suits trees, with its options."""

    def __init__(self, loss: Loss[...], options: Mapping[str, Any]) -> None:
        self.loss, self.name = loss, getattr(loss, "__name__", repr(loss))
        self.link = _link(loss, self.name)
        known = inspect.signature(loss).parameters.values()
        defaults = {p.name: p.default for p in known if p.kind is p.KEYWORD_ONLY}
        allowed = [name for name in defaults if name not in _RESERVED | _OFF_LINK]
        for name in options.keys() - allowed:
            why = ", which would change what a score means" if name in _OFF_LINK else ""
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
        return self.options.get("quantile", 0.5 if self.name == "l1_loss" else None)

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
                f"{scores.shape}: for several classes use sparse_softmax_cross_entropy"
            )
        if self.link == "sigmoid":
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
        is_kept = (labels != self.options["ignore_index"]) & (shares != 0)
        shares, class_weights = shares[is_kept], self.options["weight"]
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


def _link(loss: Loss[...], name: str) -> Link:
    if hasattr(loss, "_spec") and name in _LINKS:
        return _LINKS[name]
    if not hasattr(loss, "_spec"):
        why = "is not a loss of cupyloss"
    elif hasattr(loss, "grad_and_hessian"):
        why = _UNSUITED.get(name, "does not compare a row's scores with one label")
    else:
        why = _UNSUITED.get(name, "has no grad_and_hessian")
    raise TypeError(f"loss must suit trees, but {name} {why}: use one of {', '.join(_LINKS)}")


def _require(is_valid: NDArray, labels: NDArray, wanted: str) -> None:
    if not is_valid.all():
        position = int(is_valid.argmin())
        raise ValueError(f"labels must be {wanted}, got {labels.flat[position]} at {position}")
