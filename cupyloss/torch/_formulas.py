"""The formulas of the drop-in that are more than one call to PyTorch. Each says why.

Each takes the arguments of PyTorch's function of the same name, in that order.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupyloss.torch._masks import (
    are_dense,
    logits_of,
    masked,
    without_uncounted,
    without_weightless,
)
from cupyloss.torch._private import is_within

_LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", got "{reduction}"')
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _named(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Either of the deprecated flags overrides `reduction`."""
    if size_average is reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def l1_loss(
    x: Tensor,
    targets: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """PyTorch's drops `weight` under the compiler, for a subclass, and with a default device."""
    if weight is None:
        return F.l1_loss(x, targets, size_average, reduce, reduction)
    if are_dense(x, weight) and weight.shape != x.shape:
        raise ValueError(f"weight must have the input's shape {x.shape}, got {weight.shape}")
    losses, how = weight * (x - targets).abs(), _named(size_average, reduce, reduction)
    return losses.sum() / weight.sum() if how == "mean" else reduced(losses, how)


def gaussian_nll_loss(
    x: Tensor, targets: Tensor, variance: Any, full: bool, eps: float, reduction: str
) -> Tensor:
    """PyTorch's branches on the variance, which `vmap` forbids once each sample has its own."""

    def unchecked(x: Tensor, targets: Tensor, variance: Tensor) -> Tensor:
        floored = variance.clone()
        with torch.no_grad():
            # The gradient passes the floor as if it were not there.
            floored.clamp_min_(eps)
        constant = math.log(math.tau) if full else 0
        return reduced(((x - targets) ** 2 / floored + floored.log() + constant) / 2, reduction)

    if not (is_within("Vmap") and are_dense(x, targets, variance)):
        return masked(F.gaussian_nll_loss, (x, targets, variance), full, eps, reduction)
    # This raises for what PyTorch refuses.
    F.gaussian_nll_loss(x.detach(), targets.detach(), variance.detach(), full, eps, reduction)
    return masked(unchecked, (x, targets, variance))


def binary_cross_entropy(x: Tensor, targets: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    """PyTorch's refuses what is no probability, even under a weight of 0."""

    def losses(x: Tensor, targets: Tensor, reduction: str) -> Tensor:
        p, t = (own.nan_to_num().clamp(0, 1) for own in (x, targets))
        values = F.binary_cross_entropy(p, t, reduction=reduction)
        return values.where((p == x) & (t == targets), math.nan)

    inputs = without_weightless(x, targets, weight, losses)
    return masked(F.binary_cross_entropy, inputs, weight, *rest)


def multilabel_soft_margin_loss(
    x: Tensor, targets: Tensor, weight: Tensor | None, *rest: Any
) -> Tensor:
    """A weight masks one element, where an upstream gradient masks a row."""

    def losses(x: Tensor, targets: Tensor, reduction: str) -> Tensor:
        rows_of_one = x[..., None], targets.expand_as(x)[..., None]
        return F.multilabel_soft_margin_loss(*rows_of_one, reduction=reduction)

    others = [own for own in (targets, weight) if own is not None]
    # PyTorch counts the class axis from the front, so with more axes the samples are not the rows.
    if not are_dense(x, *others) or any(own.ndim > x.ndim for own in others):
        return F.multilabel_soft_margin_loss(x, targets, weight, *rest)
    inputs = *without_weightless(x, targets, weight, losses), weight
    return masked(F.multilabel_soft_margin_loss, inputs, *rest, axes=(-1,))


def multilabel_margin_loss(scores: Tensor, labels: Tensor, *how: Any) -> Tensor:
    """Under the compiler, PyTorch's counts each -1 that ends a list as a label of class 0."""
    if not (
        torch.compiler.is_compiling()
        and are_dense(scores, labels)
        and scores.ndim in (1, 2)
        and scores.numel()
        and (labels.shape, labels.dtype) == (scores.shape, torch.int64)
    ):
        return F.multilabel_margin_loss(scores, labels, *how)
    is_listed = (labels < 0).cumsum(-1) == 0
    classes = labels.where(is_listed, 0)
    is_other = torch.zeros_like(classes).scatter_add(-1, classes, is_listed.long()) == 0
    terms = 1 - scores.gather(-1, classes)[..., None] + scores[..., None, :]
    counts = is_listed[..., None] & is_other[..., None, :] & (terms > 0)
    return reduced(terms.where(counts, 0).sum((-2, -1)) / scores.shape[-1], _named(*how))


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """PyTorch's gives a row of NaN a gradient of NaN, even if its label does not count."""
    rest = weight, size_average, ignore_index, reduce, reduction, label_smoothing
    if not are_dense(logits, labels):
        return F.cross_entropy(logits, labels, *rest)
    axes = (int(logits.ndim > 1),)
    if labels.shape == logits.shape:
        return masked(F.cross_entropy, (logits, labels), *rest, axes=axes)
    # Smoothing gives the other classes a share, whatever the weight of the label's own.
    logits = without_uncounted(logits, labels, None if label_smoothing else weight, ignore_index)
    return masked(F.cross_entropy, (logits,), labels, *rest, axes=axes)


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    labels: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
) -> Tensor:
    """PyTorch's is new, takes no sequences, and hides the logits, where a mask must act."""
    if _LINEAR_CROSS_ENTROPY and not _fit(hidden, linear_weight, labels, linear_bias, ignore_index):
        value: Tensor = _LINEAR_CROSS_ENTROPY(
            hidden,
            linear_weight,
            labels,
            linear_bias=linear_bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )
        return value
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = logits_of(hidden, linear_weight.flatten(0, -2), bias)
    logits = logits.reshape(*hidden.shape[:-1], *linear_weight.shape[:-1])
    if hidden.ndim > 2:
        logits = logits.movedim(-1, 1)
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, labels, weight, None, ignored, None, reduction, label_smoothing)


def _fit(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, ignore_index: int | None
) -> bool:
    """Whether these make a head. PyTorch explains the others, and takes a tracer's proxies."""
    if not isinstance(hidden, Tensor):
        return False
    if hidden.ndim > 2:
        return labels.shape == hidden.shape[:-1] or labels.ndim == hidden.ndim
    return (
        (weight.ndim == 2 or weight.ndim > hidden.ndim == 2)
        and hidden.shape[-1:] == weight.shape[-1:]
        and (bias is None or bias.shape == weight.shape[:-1])
        and (ignore_index is None or labels.shape != (*hidden.shape[:-1], *weight.shape[:-1]))
    )
