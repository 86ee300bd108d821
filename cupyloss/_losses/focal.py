"""Sigmoid focal loss. The derivation is in ``kernels_src/losses/focal.hip``."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    CLASS_LABELS,
    PREDICTIONS,
    PROBABILITIES,
    Array,
    Classes,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import Logistic, positive_part, times

# Up to this ratio, a positive's weight loses no digits as a difference from a negative's.
_MAX_IMBALANCE = 3


class _Focal(Logistic):
    def __init__(
        self, x: NDArray, t: NDArray, alpha: float, beta: float, gamma: float, *flags: int
    ) -> None:
        super().__init__(x)
        self.gamma, self.tilt = gamma, alpha - beta
        if alpha == beta:
            self.balance: NDArray | float = alpha
        elif beta <= _MAX_IMBALANCE * alpha:
            self.balance = self.tilt * t + beta
        else:
            self.balance = alpha * t + beta * (1 - t)
        # A product with x and a square do not mind its sign, so the value does not take it off.
        miss = self.upper()
        self.signed_against: NDArray = miss - t
        # In place: every further array makes a small loss slower.
        miss += t
        miss -= 1
        miss *= self.odds
        miss += self.signed_against
        miss /= self.odds + 1
        self.signed_miss = miss
        self.entropy = times(self.signed_against, x)
        self.entropy += self.tail()
        self.focus = np.square(miss) if gamma == 2 else self.floored_miss**gamma

    @cached_property
    def against(self) -> NDArray:
        """The target's share on the side that the logit speaks against."""
        against: NDArray = self.sign * self.signed_against
        return against

    @property
    def miss(self) -> NDArray:
        miss: NDArray = self.sign * self.signed_miss
        return miss

    @property
    def limits(self) -> np.finfo[Any]:
        return np.finfo(self.x.dtype)

    @cached_property
    def floored_miss(self) -> NDArray:
        floored: NDArray = self.miss.clip(self.limits.tiny, np.inf)
        return floored

    def value(self) -> NDArray:
        value: NDArray = self.balance * self.focus
        if self.tilt in (1, -1):
            return times(value, self.entropy)
        value *= self.entropy
        return value

    def _slopes(self) -> tuple[NDArray, NDArray, NDArray]:
        """The folded logit's dc, dq / q and c dq / q."""
        error = self.against * self.likely - (1 - self.against) * self.unlikely
        rate = (2 * self.against - 1) * self.likely * (self.unlikely / self.floored_miss)
        return error, rate, self.entropy.clip(-np.inf, self.limits.max) * rate

    def gradient(self, index: int) -> NDArray:
        if index == 1:
            return self._target_gradient()
        error, _, bent = self._slopes()
        gradient: NDArray = self.sign * self.balance * self.focus * (error + self.gamma * bent)
        return gradient

    def _target_gradient(self) -> NDArray:
        underflow = np.abs(self.miss) < self.limits.tiny
        focus = np.where(underflow, np.exp(-times(self.gamma, self.size)), self.focus)
        lean = self.gamma * self.balance * self.sign * (self.unlikely - self.likely)
        own_tail = self.tail()
        against, tail = self.against / self.floored_miss, own_tail / self.floored_miss
        steep = self.tilt * self.against - self.balance * self.sign + lean * against
        flat = self.tilt * own_tail + lean * np.where(underflow, 1, tail)
        gradient: NDArray = times(focus * steep, self.size) + focus * flat
        return gradient

    def hessian(self, positive: bool) -> NDArray:
        error, rate, bent = self._slopes()
        bend = 2 * rate * error + bent * ((self.gamma - 1) * rate + self.unlikely - self.likely)
        bend = positive_part(bend) if positive else bend
        curvature: NDArray = self.likely * self.unlikely + self.gamma * bend
        curvature *= self.balance * self.focus
        return curvature


class _AnyTargetFocal(_Focal):
    @cached_property
    def floored_miss(self) -> NDArray:
        miss, tiny = self.miss, self.limits.tiny
        return np.where(np.abs(miss) < tiny, tiny, miss)


def _settings(alpha: float | None, gamma: float, **more: Any) -> Settings:
    gamma, alpha = options.number("gamma", gamma, 0), options.plain(alpha)
    if alpha is None or (isinstance(alpha, int | float) and alpha == -1):
        alpha = beta = 1.0
    else:
        alpha = options.number("alpha", alpha, 0, 1, hint=", or None or -1 for no weighting")
        beta = 1 - alpha
    # A gamma that float32 would flush is as good as 0, and must not meet log(0) in a power.
    special = 2 if gamma == 2 else 0 if gamma < 1e-30 else -1
    return settings(alpha, beta, gamma, flags=(special, beta > _MAX_IMBALANCE * alpha), **more)


_FOCAL = Functor("focal", "Focal", _Focal)
ANY_TARGET_FOCAL = Functor("focal", "AnyTargetFocal", _AnyTargetFocal)
"""For targets outside [0, 1] too, under which q may be negative."""


@loss(_FOCAL, {"logits": PREDICTIONS, "targets": PROBABILITIES}, link=Link("logit"))
def sigmoid_focal_loss(
    logits: Array,
    targets: Array,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """Focal loss of logits x against binary targets t: ``A * c * q**gamma``.

    With s = sigmoid(x)::

        A = alpha * t + (1 - alpha) * (1 - t)
        c = t * softplus(-x) + (1 - t) * softplus(x)
        q = t * (1 - s) + (1 - t) * s

    Saturated and infinite logits give the limit, never NaN. The Hessian is negative for
    confident mistakes. Its positive form is at least ``A * q**gamma * s * (1 - s)``.

    Parameters
    ----------
    logits : array
        Scores before the sigmoid, of any shape.
    targets : array
        In [0, 1]: soft, integer or bool. They broadcast to the shape of `logits`. Float targets
        have a gradient.
    alpha : float or None
        The weight of positives, in [0, 1]. None or -1 gives A = 1.
    gamma : float
        How strongly easy samples are discounted, at least 0.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.sigmoid_focal_loss([2.0, 0.0, -2.0], [1, 1, 1]).round(4)
    array([0.0005, 0.0433, 0.4125])
    >>> loss, grad = cl.sigmoid_focal_loss.value_and_grad([120.0], [0], reduction="sum")
    >>> loss, grad
    (array(90.), array([0.75]))
    """
    return _settings(alpha, gamma)


@loss(
    _FOCAL,
    {"logits": PREDICTIONS, "labels": CLASS_LABELS._replace(domain=Classes(extra=1))},
    mean_by_weight=True,
)
def sparse_sigmoid_focal_loss(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    ignore_index: int | None = None,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """`sigmoid_focal_loss` against class indices, whose one-hot targets are never built.

    With C classes, the label C means background: all its targets are 0. The unreduced loss has the
    shape of `logits`, and the mean divides by the elements of the samples that are not ignored.

    Parameters
    ----------
    logits : array
        Scores before the sigmoid.
    labels : array of integers
        In [0, C], with the shape of `logits` without `axis`.
    axis : int
        The class axis.
    alpha : float or None
        The weight of positives, in [0, 1]. None or -1 weighs positives and negatives by 1.
    gamma : float
        How strongly easy samples are discounted, at least 0.
    ignore_index : int, optional
        Samples with this label have loss 0 and gradient 0, whatever their logits hold.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.sparse_sigmoid_focal_loss([[0.0, 0.0], [0.0, 0.0]], [1, 2]).round(4)
    array([[0.13  , 0.0433],
           [0.13  , 0.13  ]])
    """
    return _settings(alpha, gamma, axis=axis, ignore_index=ignore_index)
