"""Textbook float64 formulas, which share no code with the operators that they check.

Each loss returns its sum and then its gradients.
"""

from __future__ import annotations

from itertools import groupby, product
from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray

Results = tuple[NDArray, ...]


def binary_cross_entropy_with_logits(x: NDArray, t: NDArray) -> Results:
    s = 1 / (1 + np.exp(-x))
    return -np.sum(t * np.log(s) + (1 - t) * np.log(1 - s)), s - t


def sigmoid_focal_loss(x: NDArray, t: NDArray, alpha: float = 0.25, gamma: float = 2) -> Results:
    s = 1 / (1 + np.exp(-x))
    entropy = -t * np.log(s) - (1 - t) * np.log(1 - s)
    miss = t * (1 - s) + (1 - t) * s
    factor = (alpha * t + (1 - alpha) * (1 - t)) * miss**gamma
    slope = s - t + gamma * entropy * (1 - 2 * t) * s * (1 - s) / miss
    return np.sum(factor * entropy), factor * slope


def sparse_softmax_cross_entropy(
    x: NDArray, y: NDArray, axis: int = -1, label_smoothing: float = 0
) -> Results:
    x = np.moveaxis(x, axis, -1)
    target = (1 - label_smoothing) * _one_hot(y, x) + label_smoothing / x.shape[-1]
    p = _softmax(x, -1)
    return -np.sum(target * np.log(p)), np.moveaxis(p - target, -1, axis)


def multi_margin_loss(x: NDArray, y: NDArray, p: int = 1) -> Results:
    own = _one_hot(y, x)
    hinge = np.maximum(1 - x[own][:, None] + x, 0) * ~own
    slope = p * hinge ** (p - 1) * (hinge > 0)
    gradient = slope - own * slope.sum(-1, keepdims=True)
    return np.sum(hinge**p) / x.shape[-1], gradient / x.shape[-1]


def triplet_margin_loss(anchor: NDArray, positive: NDArray, negative: NDArray) -> Results:
    to_near, to_far = anchor - positive + 1e-6, anchor - negative + 1e-6
    near, far = (np.linalg.norm(step, axis=-1, keepdims=True) for step in (to_near, to_far))
    excess = 1 + near - far
    pull, push = (excess >= 0) * to_near / near, (excess >= 0) * to_far / far
    return np.maximum(excess, 0).sum(), pull - push, -pull, push


def huber_loss(x: NDArray, t: NDArray) -> Results:
    slope = np.clip(x - t, -1, 1)
    return np.sum(slope * (x - t - slope / 2)), slope


def poisson_nll_loss(x: NDArray, t: NDArray) -> Results:
    return np.sum(np.exp(x) - t * x), np.exp(x) - t


def softmax_kl_div(x: NDArray, y: NDArray) -> Results:
    p, q = _softmax(x, -1), _softmax(y, -1)
    return np.sum(q * np.log(q / p)), p - q


def box_iou_loss(a: NDArray, b: NDArray) -> Results:
    """For boxes that overlap."""
    sides, others = a[:, 2:] - a[:, :2], b[:, 2:] - b[:, :2]
    shared = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
    overlap = shared.prod(1, keepdims=True)
    union = sides.prod(1, keepdims=True) + others.prod(1, keepdims=True) - overlap + 1e-7
    by_area = np.hstack([-sides[:, ::-1], sides[:, ::-1]])
    by_overlap = np.hstack([-shared[:, ::-1] * (a > b)[:, :2], shared[:, ::-1] * (a < b)[:, 2:]])
    slope = (overlap * (by_area - by_overlap) - by_overlap * union) / union**2
    return np.sum(1 - overlap / union), slope


def dice_loss(x: NDArray, y: NDArray, axis: int) -> Results:
    p, t = _softmax(x, axis), np.moveaxis(_one_hot(y, np.moveaxis(x, axis, -1)), -1, axis)
    above, below = (terms.sum((2, 3), keepdims=True) + 1e-5 for terms in (2 * p * t, p + t))
    by_p = (above - 2 * t * below) / below**2
    return np.sum(1 - above / below), p * (by_p - np.sum(p * by_p, axis, keepdims=True))


def ctc_loss(x: NDArray, labels: NDArray, *lengths: NDArray) -> Results:
    """By walking every path. The samples come first."""
    p, total, visits = _softmax(x, -1), np.zeros(len(x)), np.zeros(x.shape)
    frames = np.arange(x.shape[1])
    for path in product(range(x.shape[2]), repeat=len(frames)):
        if len(spelt := [c for c, _ in groupby(path) if c]) == labels.shape[1]:
            chance = p[:, frames, path].prod(1) * (labels == spelt).all(1)
            total += chance
            visits[:, frames, path] += chance[:, None]
    return -np.log(total).sum(), p - visits / total[:, None, None]


def getitem_backward(grad_output: NDArray, shape: tuple[int, ...], index: Any) -> Results:
    result = np.zeros(shape)
    np.add.at(result, index, grad_output)
    return (result,)


def _softmax(x: NDArray, axis: int) -> NDArray:
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _one_hot(y: NDArray, x: NDArray) -> NDArray:
    is_label: NDArray = y[..., None] == np.arange(x.shape[-1])
    return is_label
