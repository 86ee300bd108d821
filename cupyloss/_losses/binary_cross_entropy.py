"""Binary cross-entropy of logits."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    ELEMENT_WEIGHTS,
    PREDICTIONS,
    PROBABILITIES,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import Logistic, times


class _BinaryCrossEntropy(Logistic):
    def __init__(self, x: NDArray, t: NDArray, w: NDArray | None) -> None:
        self.logits, self.t = x, t
        # A positive of weight 0 is masked, even if its logit is NaN.
        super().__init__(x if w is None or w.all() else np.where((w == 0) & (t == 1), 0, x))
        self.w = np.ones((), x.dtype) if w is None else w
        upper = self.upper()
        positive, negative, lower = self.w * t, 1 - t, 1 - upper
        self.against = upper * negative + lower * positive
        self.along = upper * positive + lower * negative

    def value(self) -> NDArray:
        return times(self.against, self.size) + (self.against + self.along) * self.tail()

    def gradient(self, index: int) -> NDArray:
        if index == 1:
            z = self if self.logits is self.x else Logistic(self.logits)
            slope = times(np.where(z.sign < 0, self.w, -1), z.size) + (self.w - 1) * z.tail()
            return np.where(np.isnan(self.t), self.t, slope)
        return self.sign * (self.against * self.likely - self.along * self.unlikely)

    def hessian(self, positive: bool) -> NDArray:
        return (self.against + self.along) * self.likely * self.unlikely


@loss(
    Functor("binary_cross_entropy", "BinaryCrossEntropy", _BinaryCrossEntropy),
    {"logits": PREDICTIONS, "targets": PROBABILITIES, "pos_weight": ELEMENT_WEIGHTS},
    link=Link("logit"),
)
def binary_cross_entropy_with_logits(
    logits: Array,
    targets: Array,
    *,
    pos_weight: Array = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Log loss of logits x and targets t: ``w * t * softplus(-x) + (1 - t) * softplus(x)``.

    Saturated and infinite logits give the limit, never NaN.

    Parameters
    ----------
    logits : array
        Scores before the sigmoid, of any shape.
    targets : array
        In [0, 1]: soft, integer or bool. They broadcast to the shape of `logits`. Float targets
        have a gradient.
    pos_weight : array or float, optional
        The weight w of positives. It broadcasts to the shape of `logits`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> loss, grad = cl.binary_cross_entropy_with_logits.value_and_grad([0.0, 0.0], [1, 0])
    >>> loss.round(4), grad
    (np.float64(0.6931), array([-0.25,  0.25]))
    """
    return settings()
