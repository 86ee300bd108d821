"""The four losses of `torchvision.ops`, with its signatures. They do not need torchvision."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import cupyloss as cl
from cupyloss._core.options import REDUCTIONS, check_reduction
from cupyloss.torch._drop_in import are_served, result_dtype, run

__all__ = [
    "complete_box_iou_loss",
    "distance_box_iou_loss",
    "generalized_box_iou_loss",
    "sigmoid_focal_loss",
]


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """`torchvision.ops.sigmoid_focal_loss`, in one fused pass each way."""

    def formula(logits: Tensor, targets: Tensor) -> Tensor:
        miss = targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none") * miss**gamma
        balance = 1 if alpha == -1 else alpha * targets + (1 - alpha) * (1 - targets)
        return _reduce(balance * losses, reduction)

    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be in [0, 1], or -1 for no weighting, got {alpha!r}")
    if not (are_served(inputs, targets) and inputs.shape == targets.shape):
        return formula(inputs, targets)
    tensors = {"logits": inputs, "targets": targets}
    return run(
        cl.sigmoid_focal_loss,
        formula,
        tensors,
        alpha=alpha,
        gamma=gamma,
        reduction=reduction,
        dtype=result_dtype(inputs, targets),
    )


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.generalized_box_iou_loss`, in one fused pass each way."""
    return _box_loss(
        cl.generalized_box_iou_loss, _Boxes.generalized, boxes1, boxes2, reduction, eps
    )


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.distance_box_iou_loss`, in one fused pass each way."""
    return _box_loss(cl.distance_box_iou_loss, _Boxes.distance, boxes1, boxes2, reduction, eps)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.complete_box_iou_loss`, in one fused pass each way."""
    return _box_loss(cl.complete_box_iou_loss, _Boxes.complete, boxes1, boxes2, reduction, eps)


def _box_loss(
    loss: Any,
    own: Callable[[_Boxes], Tensor],
    first: Tensor,
    second: Tensor,
    reduction: str,
    eps: float,
) -> Tensor:
    # As in torchvision, the mean of no boxes is 0, and the loss has at least float32.
    reduction = (
        "sum" if reduction == "mean" and not (first.numel() and second.numel()) else reduction
    )
    dtype = torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32

    def formula(boxes: Tensor, targets: Tensor) -> Tensor:
        return _reduce(own(_Boxes(boxes.to(dtype), targets.to(dtype), eps)), reduction)

    if not are_served(first, second):
        return formula(first, second)
    is_plain = (
        first.shape == second.shape and first.is_cuda and reduction in REDUCTIONS and eps >= 0
    )
    tensors = {"boxes": first, "targets": second}
    return run(loss, formula, tensors, compiles=is_plain, eps=eps, reduction=reduction, dtype=dtype)


class _Boxes:
    def __init__(self, a: Tensor, b: Tensor, eps: float) -> None:
        self.eps, self.sides = eps, [x[..., 2:] - x[..., :2] for x in (a, b)]
        low, high = a.minimum(b), a.maximum(b)
        inner, self.hull = low[..., 2:] - high[..., :2], high[..., 2:] - low[..., :2]
        shared = _area(inner) * (inner > 0).all(-1)
        self.union = _area(self.sides[0]) + _area(self.sides[1]) - shared
        self.plain = 1 - shared / (self.union + eps)
        self.shift = ((a - b)[..., :2] + (a - b)[..., 2:]) / 2

    def generalized(self) -> Tensor:
        return self.plain + (_area(self.hull) - self.union) / (_area(self.hull) + self.eps)

    def distance(self) -> Tensor:
        return self.plain + self.shift.square().sum(-1) / (self.hull.square().sum(-1) + self.eps)

    def complete(self) -> Tensor:
        own, other = (torch.atan2(x[..., 0], x[..., 1]) for x in self.sides)
        mismatch = (2 / math.pi * (own - other)) ** 2
        with torch.no_grad():
            weight = mismatch / (self.plain + mismatch + self.eps)
        return self.distance() + weight * mismatch


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    check_reduction(reduction)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
