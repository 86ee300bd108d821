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
from cupyloss.boosting._reweighted import Pair, Reweighted, is_least_at_labels
from cupyloss.boosting._steps import Steps
from cupyloss.boosting._task import Task

# Both libraries multiply the Poisson curvature by e to this power, as a step in a log overshoots.
POISSON_STEP = 0.7
# A curvature under this share of the expected one counts as none.
_FLAT = 0.1


def newton(
    task: Task,
    scores: NDArray,
    labels: NDArray,
    weights: NDArray | None,
    *,
    gpu: bool = False,
    threads: int = 1,
    least_leaf: float = 1,
    steps: Steps | None = None,
) -> Pair:
    """Return the gradient of each row's weighted loss, and a positive curvature.

    `least_leaf` is how many rows of average curvature the library wants in a leaf, and `steps` has
    followed the earlier rounds.
    """
    # Blocks would cut the scores, but not an option that has a number for each of them.
    is_whole = gpu or (task.link == "logit" and task.has_arrays)
    in_blocks = partial(_in_blocks, threads=threads, is_whole=is_whole)
    if task.link != "identity" or task.power == 0 or not is_least_at_labels(task, labels):
        return in_blocks(partial(_exact, task, gpu), scores, labels, weights)
    reweighted = Reweighted(task, partial(_slope, task, gpu), scores, labels, weights)
    pair = in_blocks(reweighted, scores, labels)
    return reweighted.finish(pair, scores, steps(scores) if steps else None, weights, least_leaf)


def _in_blocks(
    derivatives: Callable[..., Pair], scores: NDArray, *others: Any, threads: int, is_whole: bool
) -> Pair:
    length = max(BLOCK_ELEMENTS * len(scores) // max(scores.size, 1), 1)
    if is_whole or len(scores) <= length:
        return derivatives(scores, *others)
    gradient, curvature = np.empty_like(scores), np.empty_like(scores)

    def fill(start: int) -> None:
        rows = slice(start, start + length)
        parts = (array if array is None else array[rows] for array in (scores, *others))
        gradient[rows], curvature[rows] = derivatives(*parts)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(0, len(scores), length)))
    return gradient, curvature


def _exact(
    task: Task, gpu: bool, scores: NDArray, labels: NDArray, weights: NDArray | None
) -> Pair:
    wide = task.widened(scores)
    # The libraries halve squared errors and deviances.
    halved = {"divisor": 2} if task.facts.is_deviance or task.power == 0 else {}
    method = partial(task.loss.grad_and_hessian, positive=True, **halved)
    gradient, hessian = _call(task, gpu, method, wide, labels, weights)
    if task.power == 1:
        hessian *= math.exp(POISSON_STEP)
    elif task.power is not None and task.power > 2 - _FLAT:
        # Near the Gamma deviance, a row far below its prediction has next to no curvature, and no
        # leaf could hold a group of them. They get the expected curvature, as in Fisher's scoring.
        expected = hessian + (task.power - 1) * gradient
        np.copyto(hessian, expected, where=hessian < _FLAT * expected)
    return (gradient, hessian) if wide is scores else (gradient[:, 1], hessian[:, 1])


def _slope(task: Task, gpu: bool, scores: NDArray, labels: NDArray) -> NDArray:
    method = partial(task.loss.backward, 1, reduction="none")
    return _call(task, gpu, method, scores, labels, None)[0]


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
