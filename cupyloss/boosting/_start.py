"""The best constant score, from which boosting starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss.boosting._newton import newton
from cupyloss.boosting._task import Task, row_weights

# The sigmoid of this logit is still below 1 in float32, as XGBoost's base_score must be.
_SUREST = 15.0


def initial_score(
    loss: Loss[...], labels: Any, *, sample_weight: Any = None, **options: Any
) -> Any:
    """Return the constant raw score at which the weighted sum of `loss` is least.

    Under a custom objective both libraries start from a fixed score, and spend their first rounds
    on getting here. Give it to each data set as ``base_margin`` or ``init_score``.

    Parameters
    ----------
    loss : function
        A loss of `cupyloss` that suits trees.
    labels : array
        One for each row, or a row of them for several outputs.
    sample_weight : array, optional
        One for each row.
    **options
        The options of `loss`.

    Returns
    -------
    float or array
        An array has a score for each class, output or quantile. The score is before the link: a
        logit for a classifier, and the logarithm of the mean for Poisson and Tweedie.

    Examples
    --------
    >>> import cupyloss as cl
    >>> from cupyloss.boosting import initial_score
    >>> round(initial_score(cl.binary_cross_entropy_with_logits, [0, 0, 0, 1]), 4)
    -1.0986
    """
    task, labels = Task(loss, options), np.asarray(labels, np.float64)
    weights = row_weights(sample_weight)
    if labels.ndim not in (1, 2) or (weights is not None and len(weights) != len(labels)):
        raise ValueError(
            f"labels and sample_weight need an entry for each row, got shapes {labels.shape} and "
            f"{np.shape(sample_weight)}"
        )
    return best_constant(task, task.labels(labels, labels), weights)


def best_constant(task: Task, labels: NDArray, weights: NDArray | None) -> Any:
    if not len(labels) or (weights is not None and not weights.sum() > 0):
        raise ValueError("there is nothing to learn from: no rows, or all weights are zero")
    if task.link == "softmax":
        return _class_scores(task, labels, weights)
    if task.quantile is not None:
        best = _quantiles(labels, task.quantile, weights)
    elif task.power is not None:
        best = (
            _log_mean(task, labels, weights)
            if task.link == "log"
            else np.average(labels, 0, weights)
        )
    else:
        columns = range(labels.shape[1]) if labels.ndim == 2 else [None]
        best = np.reshape([_root(task, labels, weights, c) for c in columns], labels.shape[1:])
    return best if np.ndim(best) else float(best)


def _quantiles(labels: NDArray, quantile: Any, weights: NDArray | None) -> NDArray:
    if labels.ndim == 1:
        return np.quantile(labels, quantile, weights=weights, method="inverted_cdf")
    columns, quantiles = np.broadcast_arrays(labels, quantile)
    pairs = zip(columns.T, quantiles[0], strict=True)
    return np.array([_quantiles(column, q, weights) for column, q in pairs])


def _log_mean(task: Task, labels: NDArray, weights: NDArray | None) -> NDArray:
    mean = np.average(labels, 0, weights)
    if labels.min() < 0 or not np.all(mean > 0):
        raise ValueError(f"the labels of {task.name} must be 0 or more, and not all 0")
    return np.log(mean)


def _root(task: Task, labels: NDArray, weights: NDArray | None, column: int | None) -> float:
    """Return where the summed gradient of one output changes sign."""
    low, high = labels.min(), labels.max()
    if task.link == "logit":
        low, high = -_SUREST, _SUREST
    elif task.link == "log":
        low, high = np.log(high if high > 0 else 1) + np.array([-2, 1]) * _SUREST
    if not task.has_arrays:
        labels, column = labels if column is None else labels[:, column], None
        if task.link == "logit":
            labels, positions = np.unique(labels, return_inverse=True)
            weights = np.bincount(positions, weights)
    shares = task.per_row(weights, labels)

    def slope(score: float) -> float:
        scores = np.broadcast_to(np.float64(score), labels.shape)
        gradient = task.loss.backward(
            1, scores, labels, reduction="none", sample_weight=shares, **task.options
        )
        return float((gradient if column is None else gradient[:, column]).sum())

    return _sign_change(slope, float(low), float(high))


def _sign_change(slope: Callable[[float], float], low: float, high: float) -> float:
    # Both libraries need SciPy, but cupyloss does not.
    from scipy.optimize import brentq

    if slope(low) >= 0:
        return low
    if slope(high) <= 0:
        return high
    return float(brentq(slope, low, high, xtol=(high - low) * 1e-12, maxiter=500))


def _class_scores(task: Task, labels: NDArray, weights: NDArray | None) -> NDArray:
    """Take Newton steps from the logarithms of the frequencies, with one row for each class."""
    is_kept, class_weights = labels != task.options.get("ignore_index"), task.options.get("weight")
    if labels.ndim != 1 or not is_kept.any() or labels[is_kept].min() < 0:
        raise ValueError(f"the labels of {task.name} must be one class for each row, from 0 up")
    count = 2 if class_weights is None else len(class_weights)
    shares = np.bincount(labels[is_kept], None if weights is None else weights[is_kept], count)
    shares = shares / shares.sum()
    scores = np.log(np.maximum(shares, np.exp(-_SUREST)))
    classes = np.arange(len(scores))
    for _ in range(200):
        rows = np.broadcast_to(scores, (len(scores), len(scores)))
        gradient, hessian = (part.sum(0) for part in newton(task, rows, classes, shares))
        step = np.clip(gradient / np.maximum(2 * hessian, 1e-300), -1, 1)
        scores, before = np.maximum(scores - step, scores.max() - _SUREST), scores
        if np.abs(scores - before).max() < 1e-9:
            break
    return scores - scores.mean()
