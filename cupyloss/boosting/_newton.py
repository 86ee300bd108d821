"""The gradient and the curvature that trees are fitted to, on the scale of the libraries' own."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from cupyloss._core.blocks import BLOCK_ELEMENTS, NDArray
from cupyloss._gpu.runtime import require_gpu
from cupyloss.boosting._task import Task

# Both libraries overstate the Poisson curvature by this much, as a step in a logarithm overshoots.
_POISSON_DAMPING = math.exp(0.7)
# So many rows tell the size of the residuals well enough.
_SAMPLE = 8191

Pair = tuple[NDArray, NDArray]


def newton(
    task: Task,
    scores: NDArray,
    labels: NDArray,
    weights: NDArray | None,
    *,
    gpu: bool = False,
    threads: int = 1,
) -> Pair:
    """Return the gradient of each row's weighted loss, and a positive curvature."""
    derivatives: Callable[..., Pair] = partial(_exact, task, gpu)
    if task.link == "identity" and task.name != "mse_loss":
        sample = slice(None, None, len(scores) // _SAMPLE + 1)
        derivatives = _Reweighted(task, gpu, *_rows(sample, scores, labels, weights))
    length = max(BLOCK_ELEMENTS * len(scores) // max(scores.size, 1), 1)
    may_have_rows = task.link == "sigmoid" and task.has_arrays
    if gpu or may_have_rows or len(scores) <= length:
        return derivatives(scores, labels, weights)
    gradient, curvature = np.empty_like(scores), np.empty_like(scores)

    def fill(start: int) -> None:
        rows = slice(start, start + length)
        gradient[rows], curvature[rows] = derivatives(*_rows(rows, scores, labels, weights))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(0, len(scores), length)))
    return gradient, curvature


def _exact(
    task: Task, gpu: bool, scores: NDArray, labels: NDArray, weights: NDArray | None
) -> Pair:
    wide = task.widened(scores)
    # The libraries halve squared errors and deviances.
    halved = {"divisor": 2} if task.name in ("mse_loss", "tweedie_loss") else {}
    method = partial(task.loss.grad_and_hessian, positive=True, **halved)
    gradient, hessian = _call(task, gpu, method, wide, labels, weights)
    if task.name == "poisson_nll_loss" or task.options.get("power") == 1:
        hessian *= _POISSON_DAMPING
    return (gradient, hessian) if wide is scores else (gradient[:, 1], hessian[:, 1])


class _Reweighted:
    """Iteratively reweighted least squares, for a loss that is straight far from its label.

    The curvature of a row is the slope over the distance to its label, so a leaf takes a step of
    the size of its residuals, whatever their unit. The gradient stays exact but for a factor.
    """

    def __init__(
        self, task: Task, gpu: bool, scores: NDArray, labels: NDArray, weights: NDArray | None
    ) -> None:
        self.task, self.gpu = task, gpu
        self.slope = partial(task.loss.backward, 1, reduction="none")
        shares = np.ones(len(scores)) if weights is None or not weights.any() else weights
        typical = np.apply_along_axis(_typical, 0, np.abs(scores - labels), shares)
        # Without a margin, the rows that are nearly fitted would hold every leaf still.
        quantile = np.clip(0.5 if task.quantile is None else task.quantile, 1e-3, 1 - 1e-3)
        self.margin = (typical * 2 * quantile * (1 - quantile)).astype(scores.dtype)
        # A mean of 1 lets min_child_weight and reg_lambda count rows. But XGBoost drops a split
        # whose gain is under 1e-6, so tiny residuals are given more.
        mean = np.average(self._curvature(scores, labels), 0, shares)
        self.scale = (np.maximum(1, (0.01 / typical) ** 2) / mean).astype(scores.dtype)

    def __call__(self, scores: NDArray, labels: NDArray, weights: NDArray | None) -> Pair:
        (gradient,) = _call(self.task, self.gpu, self.slope, scores, labels, weights)
        factor = self.scale if weights is None else self.scale * self.task.per_row(weights, scores)
        return gradient * self.scale, self._curvature(scores, labels) * factor

    def _curvature(self, scores: NDArray, labels: NDArray) -> NDArray:
        distance = np.abs(scores - labels) + self.margin
        if self.task.name == "quantile_loss":
            # The mean of its two slopes, as in Hunter and Lange's majorisation.
            return 0.5 / distance
        return self.slope(distance, 0, **self.task.options) / distance


def _typical(distance: NDArray, shares: NDArray) -> float:
    """Return a size that outliers do not raise, and that exact fits do not lower."""
    shares = shares * (distance > 0)
    if not shares.any():
        return 1.0
    quartile = np.quantile(distance, 0.75, weights=shares, method="inverted_cdf")
    # For normal errors this is about the median.
    return max(0.6 * float(quartile), 1e-15)


def _call(
    task: Task, gpu: bool, method: Callable[..., Any], scores: Any, labels: Any, weights: Any
) -> list[NDArray]:
    """Return the results of a method of the loss, on the host."""
    weights = task.per_row(weights, scores)
    if gpu:
        # Classes stay on the host, where the loss checks them.
        labels = labels if task.link == "softmax" else _upload(labels)
        scores, weights = _upload(scores), None if weights is None else _upload(weights)
    results = method(scores, labels, sample_weight=weights, check=gpu, **task.options)
    download = require_gpu().download if gpu else np.asarray
    return [download(r) for r in (results if isinstance(results, tuple) else [results])]


def _upload(array: NDArray) -> Any:
    # LightGBM's scores are in Fortran order, which is kept to spare the host a transpose.
    upload = require_gpu().upload
    return upload(array.T).T if np.isfortran(array) else upload(array)


def _rows(
    rows: slice, scores: NDArray, labels: NDArray, weights: NDArray | None
) -> tuple[NDArray, NDArray, NDArray | None]:
    return scores[rows], labels[rows], None if weights is None else weights[rows]
