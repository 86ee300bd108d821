"""The four losses of `torchvision.ops`, with its signatures. They do not need torchvision.

TorchScript compiles only each function's formula, but it parses the whole function. So whatever it
could not parse, such as a closure, is in a helper.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import binary_cross_entropy_with_logits

from cupyloss._core.options import REDUCTIONS
from cupyloss.torch import _lenient
from cupyloss.torch._drop_in import are_served, paired, result_dtype, run
from cupyloss.torch._formulas import reduced
from cupyloss.torch._masks import masked

__all__ = [
    "complete_box_iou_loss",
    "distance_box_iou_loss",
    "generalized_box_iou_loss",
    "sigmoid_focal_loss",
]

_is_scripting: Callable[[], bool] = torch.jit.is_scripting  # type: ignore[attr-defined]


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """`torchvision.ops.sigmoid_focal_loss`, in one fused pass each way."""
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be in [0, 1], or -1 for no weighting, got {alpha}")
    if _is_scripting():
        return _focal_formula(inputs, targets, alpha, gamma, reduction)
    return _focal_loss(inputs, targets, alpha, gamma, reduction)


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.generalized_box_iou_loss`, in one fused pass each way."""
    if _is_scripting():
        return _box_formula("generalized", boxes1, boxes2, reduction, eps)
    return _box_loss("generalized", boxes1, boxes2, reduction, eps)


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.distance_box_iou_loss`, in one fused pass each way."""
    if _is_scripting():
        return _box_formula("distance", boxes1, boxes2, reduction, eps)
    return _box_loss("distance", boxes1, boxes2, reduction, eps)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """`torchvision.ops.complete_box_iou_loss`, in one fused pass each way."""
    if _is_scripting():
        return _box_formula("complete", boxes1, boxes2, reduction, eps)
    return _box_loss("complete", boxes1, boxes2, reduction, eps)


def _focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str
) -> Tensor:
    def formula(logits: Tensor, targets: Tensor) -> Tensor:
        return masked(_focal_formula, (logits, targets), alpha, gamma, reduction)

    if not (are_served(inputs, targets) and inputs.shape == targets.shape):
        return formula(inputs, targets)
    return run(
        _lenient.sigmoid_focal_loss[reduction == "none"],
        formula,
        {"logits": inputs, "targets": targets},
        alpha=alpha,
        gamma=gamma,
        reduction=reduction,
        dtype=result_dtype(inputs, targets),
    )


def _box_loss(kind: str, first: Tensor, second: Tensor, reduction: str, eps: float) -> Tensor:
    def formula(boxes: Tensor, targets: Tensor) -> Tensor:
        return masked(partial(_box_formula, kind), (boxes, targets), reduction, eps, axes=(-1,))

    # torchvision gives its `eps` to the penalty on the aspect alone, where ours has one for all.
    if kind == "complete" and eps != 1e-7:
        return formula(first, second)
    if not (are_served(first, second) and first.numel() and second.numel()):
        return formula(first, second)
    # torchvision refuses shapes such as (N, 1, 4) and (N, 4), even in an unreduced call.
    if paired(first, second, "sum") is None:
        return formula(first, second)
    compiles = (
        is_dynamo_compiling()
        and first.is_cuda
        and first.shape == second.shape
        and first.shape[-1:] == (4,)
        and reduction in REDUCTIONS
        and eps >= 0
    )
    return run(
        _lenient.BOX_LOSSES[kind],
        formula,
        {"boxes": first, "targets": second},
        compiles=compiles,
        eps=eps,
        reduction=reduction,
        dtype=torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32,
    )


def _focal_formula(
    logits: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str
) -> Tensor:
    losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    losses = losses * (targets * (-logits).sigmoid() + (1 - targets) * logits.sigmoid()) ** gamma
    if alpha != -1:
        losses = losses * (alpha * targets + (1 - alpha) * (1 - targets))
    return reduced(losses, reduction)


def _box_formula(kind: str, first: Tensor, second: Tensor, reduction: str, eps: float) -> Tensor:
    if first.size(-1) != 4 or second.size(-1) != 4:
        raise ValueError(f"boxes must have shape (..., 4), got {first.shape} and {second.shape}")
    # As in torchvision, the loss has at least float32, and the mean of no boxes is 0.
    a, b = _widened(first), _widened(second)
    own, other = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    low, high = a.minimum(b), a.maximum(b)
    inner, hull = low[..., 2:] - high[..., :2], high[..., 2:] - low[..., :2]
    shared = _area(inner) * (inner > 0).all(-1)
    union = _area(own) + _area(other) - shared
    floor = 1e-7 if kind == "complete" else eps
    miss = 1 - shared / (union + floor)
    if kind == "generalized":
        losses = miss + (_area(hull) - union) / (_area(hull) + floor)
    else:
        shift = ((a - b)[..., :2] + (a - b)[..., 2:]) / 2
        losses = miss + shift.square().sum(-1) / (hull.square().sum(-1) + floor)
    if kind == "complete":
        mismatch = (2 / math.pi * (_angle(own) - _angle(other))) ** 2
        with torch.no_grad():
            weight = mismatch / (miss + mismatch + eps)
        losses = losses + weight * mismatch
    return reduced(losses, "sum" if reduction == "mean" and losses.numel() == 0 else reduction)


def _widened(boxes: Tensor) -> Tensor:
    return boxes.to(torch.promote_types(boxes.dtype, torch.float32))


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _angle(sides: Tensor) -> Tensor:
    """``atan(width / height)``, which is 0 for a box of no size."""
    width, height = sides.unbind(-1)
    sign = torch.where(height < 0, -1, 1)
    return torch.atan2(sign * width, sign * height)
