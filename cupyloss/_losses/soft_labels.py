"""Softmax cross-entropy against a distribution over the classes."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import MASS
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    CLASS_WEIGHTS,
    DISTRIBUTIONS,
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times, unless_nan
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.softmax_products import SOFT_PRODUCT


class _SoftCrossEntropy:
    def __init__(
        self, rows: Rows, x: NDArray, t: NDArray, weight: NDArray | None, smoothing: float
    ) -> None:
        self.rows, self.softmax = rows, Softmax(rows, x)
        weights = 1.0 if weight is None else weight
        self.per_target = (1 - smoothing) * weights
        self.shares = self.per_target * t + smoothing / max(rows.length, 1) * weights
        self.mass = rows.sum(self.shares)

    def _surprises(self) -> NDArray:
        return self.softmax.log_total - self.softmax.shifted

    def value(self) -> NDArray:
        return unless_nan(
            self.softmax.log_total, self.rows.sum(times(self.shares, self._surprises()))
        )

    def gradient(self, index: int) -> NDArray:
        softmax = self.softmax
        if index:
            return unless_nan(self.mass, times(self.per_target, self._surprises()))
        at_top = (self.mass - self.shares) - self.mass * softmax.complements
        return np.where(softmax.is_top, at_top, self.mass * softmax.probabilities - self.shares)

    def hessian(self, positive: bool) -> NDArray:
        return self.mass * self.softmax.probabilities * self.softmax.complements


@loss(
    Functor(
        "soft_labels",
        "SoftCrossEntropy",
        _SoftCrossEntropy,
        sums=5,
        slopes=6,
        has_costly_merge=True,
    ),
    {
        "logits": PREDICTIONS,
        "targets": DISTRIBUTIONS._replace(domain=MASS),
        "weight": CLASS_WEIGHTS,
    },
    product=SOFT_PRODUCT,
)
def softmax_cross_entropy(
    logits: Array,
    targets: Array,
    *,
    axis: int = -1,
    weight: Array = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """Cross-entropy of logits x against soft labels t: ``-sum(c * log_softmax(x))``.

    With smoothing s, class weights w and C classes, ``c = w * ((1 - s) * t + s / C)``. The mean
    divides by the number of samples. A logit of -inf masks a class whose c is 0.

    Parameters
    ----------
    logits : array
        Scores before the softmax.
    targets : array
        Any numbers from 0 up, such as the probabilities of mixup, or counts. They need not sum to
        1. They broadcast to the shape of `logits`, but not along `axis`.
    axis : int
        The class axis.
    weight : array of shape (C,), optional
        A weight per class.
    label_smoothing : float
        In [0, 1].

    Examples
    --------
    >>> import cupyloss as cl
    >>> loss, grad = cl.softmax_cross_entropy.value_and_grad([[0.0, 0.0]], [[0.25, 0.75]])
    >>> loss.round(4), grad
    (array([0.6931]), array([[ 0.25, -0.25]]))
    """
    smoothing = options.number("label_smoothing", label_smoothing, 0, 1)
    return settings(smoothing, axis=axis, weighs_columns=True)
