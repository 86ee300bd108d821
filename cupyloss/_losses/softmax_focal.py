"""Softmax focal loss."""

from __future__ import annotations

from functools import cached_property
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hvp
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows, Softmax


class _SoftmaxFocal:
    def __init__(self, rows: Rows, x: NDArray, weight: NDArray | None, gamma: float) -> None:
        self.rows, self.softmax, self.gamma = rows, Softmax(rows, x), gamma
        self.entropy = self.softmax.log_total - rows.at_label(self.softmax.shifted)
        self.hit, self.miss = np.exp(-self.entropy), -np.expm1(-self.entropy)
        self.focus = rows.label_weight * self.miss**gamma
        self.floored_miss = np.maximum(self.miss, np.finfo(x.dtype).tiny)
        # It tends to 1 for a sure hit, and to 0 for a sure miss.
        self.rate = np.where(
            self.miss < self.floored_miss, 1, times(self.hit, self.entropy) / self.floored_miss
        )

    @cached_property
    def errors(self) -> NDArray:
        errors = self.softmax.probabilities.copy()
        self.rows.set_at_label(errors, -self.miss)
        return errors

    def value(self) -> NDArray:
        return self.focus * self.entropy

    def gradient(self, index: int) -> NDArray:
        return self.errors * (self.focus * (1 + self.gamma * self.rate))

    def hessian(self, positive: bool) -> NDArray:
        errors, plain = self.errors, self.softmax.probabilities * self.softmax.complements
        bend = times(self.hit, 2 - self.entropy + (self.gamma - 1) * self.rate)
        excess = self.gamma * (self.rate * plain + bend * errors * (errors / self.floored_miss))
        return self.focus * (plain + (np.maximum(excess, 0) if positive else excess))


@without_hvp
@loss(
    Functor("softmax_focal", "SoftmaxFocal", _SoftmaxFocal, sums=6, slopes=11),
    {"logits": PREDICTIONS, "labels": CLASS_LABELS, "weight": CLASS_WEIGHTS},
    mean_by_weight=True,
    link=Link("softmax"),
)
def softmax_focal_loss(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    gamma: float = 2.0,
    weight: Array = None,
    ignore_index: int | None = None,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """Focal loss of the label's softmax probability p: ``w[y] * (1 - p)**gamma * -log(p)``.

    With a `gamma` of 0 it is `sparse_softmax_cross_entropy`, and its mean has the same divisor. The
    Hessian can be negative. Its positive form is at least the cross-entropy's times the focus.

    Parameters
    ----------
    logits : array
        Scores before the softmax.
    labels : array of integers
        In [0, C), with the shape of `logits` without `axis`.
    axis : int
        The class axis.
    gamma : float
        How strongly easy samples are discounted, at least 0.
    weight : array of shape (C,), optional
        A weight per class. It has no part in p.
    ignore_index : int, optional
        Samples with this label have loss 0 and gradient 0, whatever their logits hold.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.softmax_focal_loss([[2.0, 0.0], [2.0, 0.0]], [0, 1]).round(4)
    array([0.0018, 1.6501])
    """
    return settings(options.number("gamma", gamma, 0), axis=axis, ignore_index=ignore_index)
