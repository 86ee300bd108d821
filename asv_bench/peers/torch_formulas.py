"""Each loss as a PyTorch user has it: PyTorch's own function, or else the usual formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduced(formula: Function) -> Function:
    def loss(*inputs: Any, reduction: str, **options: Any) -> Tensor:
        losses = formula(*inputs, **options)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.mean()

    return loss


def _focal(x: Tensor, t: Tensor, gamma: float = 2.0) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    q = t + torch.sigmoid(x) * (1 - 2 * t)
    return (0.75 - 0.5 * t) * cross_entropy * q**gamma


def _is_label(x: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device) == labels[..., None]


def gather(x: Tensor, labels: Tensor) -> Tensor:
    return x.gather(-1, labels[:, None])


def select(x: Tensor, labels: Tensor) -> Tensor:
    return torch.where(_is_label(x, labels), x, 0).sum(-1, keepdim=True)


@_reduced
def margin(
    pick: Function, x: Tensor, labels: Tensor, p: int = 1, weight: Tensor | None = None
) -> Tensor:
    """Multi-margin spelt out, so that it fuses."""
    wide = _wide(x)
    losses = ((torch.relu(1 - pick(wide, labels) + wide) ** p).sum(-1) - 1) / x.shape[-1]
    return (losses if weight is None else losses * weight[labels]).to(x.dtype)


def _softmax_focal(x: Tensor, labels: Tensor) -> Tensor:
    entropy = functional.cross_entropy(x, labels, reduction="none")
    return torch.expm1(-entropy) ** 2 * entropy


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _jensen_shannon(x: Tensor, y: Tensor) -> Tensor:
    student, teacher = _wide(x).log_softmax(-1), _wide(y).log_softmax(-1)
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_divergence(student, mixture) + _divergence(teacher, mixture)) / 2


def _log_prob_and_entropy(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logs = _wide(x).log_softmax(-1)
    return gather(logs, labels)[:, 0], -(logs.exp() * logs).sum(-1)


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The intersection over the union, the union, and the sides of the enclosing box."""
    (left, top, right, bottom), (x1, y1, x2, y2) = a.unbind(-1), b.unbind(-1)
    width, height = right.minimum(x2) - left.maximum(x1), bottom.minimum(y2) - top.maximum(y1)
    shared = width.relu() * height.relu()
    union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared
    hull = right.maximum(x2) - left.minimum(x1), bottom.maximum(y2) - top.minimum(y1)
    return shared / (union + 1e-7), union, *hull


def _generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    iou, union, width, height = _overlap(a, b)
    return 1 - iou + (width * height - union) / (width * height + 1e-7)


def _distance_iou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the intersection over the union."""
    iou, _, width, height = _overlap(a, b)
    shift = (a - b)[:, :2] + (a - b)[:, 2:]
    return 1 - iou + shift.square().sum(-1) / 4 / (width**2 + height**2 + 1e-7), iou


def _complete_iou(a: Tensor, b: Tensor) -> Tensor:
    loss, iou = _distance_iou(a, b)
    own, other = (((x[:, 2] - x[:, 0]) / (x[:, 3] - x[:, 1])).atan() for x in (a, b))
    aspect = (2 / math.pi * (own - other)) ** 2
    return loss + (aspect / (1 - iou + aspect + 1e-7)).detach() * aspect


def _dice(x: Tensor, labels: Tensor, axis: int) -> Tensor:
    p = _wide(x).softmax(axis).movedim(axis, -1)
    t, pixels = _is_label(p, labels), tuple(range(1, x.ndim - 1))
    return 1 - (2 * (p * t).sum(pixels) + 1e-5) / ((p + t).sum(pixels) + 1e-5)


LOSSES: dict[str, Function] = {
    "focal": _reduced(_focal),
    "bce": functional.binary_cross_entropy_with_logits,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "smoothl1": functional.smooth_l1_loss,
    "logcosh": _reduced(lambda x, t: torch.logaddexp(x - t, t - x) - math.log(2)),
    "quantile": _reduced(lambda x, t: (0.5 * (t - x)).maximum(0.5 * (x - t))),
    "poisson": functional.poisson_nll_loss,
    "tweedie": _reduced(lambda x, t: 4 * (t * (-x / 2).exp() + (x / 2).exp() - 2 * t.sqrt())),
    # PyTorch's own waits for the GPU to check the variance, and so does not compile whole.
    "gaussian": _reduced(lambda x, t, v: (v.log() + (x - t) ** 2 / v) / 2),
    "logloss": functional.binary_cross_entropy,
    "softmargin": functional.soft_margin_loss,
    "hinge": _reduced(lambda x, signs: (1 - signs * x).relu()),
    "embedding": functional.hinge_embedding_loss,
    "ranking": functional.margin_ranking_loss,
    "sparsefocal": _reduced(lambda x, labels: _focal(x, _is_label(x, labels).to(x.dtype))),
    "ce": functional.cross_entropy,
    "softce": functional.cross_entropy,
    "softfocal": _reduced(_softmax_focal),
    "nll": functional.nll_loss,
    "kl": _reduced(lambda x, y: _divergence(_wide(y).log_softmax(-1), _wide(x).log_softmax(-1))),
    "kldiv": _reduced(lambda x, t: functional.kl_div(x, t, reduction="none").sum(-1)),
    "js": _reduced(_jensen_shannon),
    "logprob": _log_prob_and_entropy,
    "margin": functional.multi_margin_loss,
    "multilabel": functional.multilabel_margin_loss,
    "cosine": functional.cosine_embedding_loss,
    "triplet": functional.triplet_margin_loss,
    "iou": _reduced(lambda a, b: 1 - _overlap(a, b)[0]),
    "diou": _reduced(lambda a, b: _distance_iou(a, b)[0]),
    "giou": _reduced(_generalized_iou),
    "ciou": _reduced(_complete_iou),
    "dice": _reduced(_dice),
    "ctc": lambda x, *rest, reduction: functional.ctc_loss(
        _wide(x).log_softmax(-1), *rest, reduction=reduction
    ),
}
