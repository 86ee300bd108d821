"""Textbook float64 formulas, which share no code with the operators that they check.

Each loss returns its sum and then its gradients.
"""

from __future__ import annotations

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
    p = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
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


def getitem_backward(grad_output: NDArray, shape: tuple[int, ...], index: Any) -> Results:
    result = np.zeros(shape)
    np.add.at(result, index, grad_output)
    return (result,)


def _one_hot(y: NDArray, x: NDArray) -> NDArray:
    is_label: NDArray = y[..., None] == np.arange(x.shape[-1])
    return is_label
