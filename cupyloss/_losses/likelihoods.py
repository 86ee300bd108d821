"""Negative log-likelihoods and deviances, for regression."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    NON_NEGATIVES,
    PREDICTIONS,
    TARGETS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import exp_remainder, is_within, times, unless_nan

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
# The exponential of a smaller number is far from overflow, and keeps its digits in float32.
_FARTHEST = 20


class _Poisson:
    def __init__(self, x: NDArray, t: NDArray, eps: float, log_input: bool, full: bool) -> None:
        self.x, self.t, self.log_input, self.full = x, t, log_input, full
        self.rate = np.exp(x) if log_input else x
        self.shifted = x if log_input else x + eps

    def _log_rate(self) -> NDArray:
        return self.x if self.log_input else np.log(self.shifted)

    def value(self) -> NDArray:
        t = self.t
        value = self.rate - times(t, self._log_rate())
        if self.full:
            value += np.where(t > 1, (t + 0.5) * np.log(t) - t + _HALF_LOG_TWO_PI, 0)
        return unless_nan(t, np.where(np.isposinf(self.rate), self.rate, value))

    def gradient(self, index: int) -> NDArray:
        t = self.t
        if index:
            stirling = np.where(t > 1, np.log(t) + 0.5 / t, 0) if self.full else 0
            return unless_nan(t, stirling - self._log_rate())
        if self.log_input:
            return self.rate - t
        return unless_nan(self.x, 1 - times(t, 1 / self.shifted))

    def hessian(self, positive: bool) -> NDArray:
        if self.log_input:
            return unless_nan(self.t, self.rate)
        return unless_nan(self.x, times(times(self.t, 1 / self.shifted), 1 / self.shifted))


def _growth(rate: float, gap: NDArray) -> NDArray:
    """``expm1(rate * gap) / rate``, or its limit."""
    if rate in (0, 1):
        return np.expm1(gap) if rate else gap
    growth: NDArray = np.expm1(rate * gap)
    growth *= 1 / rate
    return growth


class _Tweedie:
    """With a = 2 - power and b = 1 - power. ``likelihoods.hip`` has the derivation."""

    def __init__(self, x: NDArray, y: NDArray, a: float, b: float) -> None:
        self.x, self.y, self.a, self.b = x, y, a, b
        self.is_ordinary = bool(x.size) and is_within(x, -_FARTHEST, _FARTHEST)

    @cached_property
    def high(self) -> NDArray:
        if not self.a:
            return np.ones_like(self.x) if self.is_ordinary else unless_nan(self.x, 1)
        return np.exp(self.x if self.a == 1 else self.a * self.x)

    @cached_property
    def low(self) -> NDArray:
        x, y, b = self.x, self.y, self.b
        if self.is_ordinary:
            return y * np.exp(b * x) if b else y
        return unless_nan(x, np.where(y == 0, y, np.exp(np.log(y) + times(b, x))))

    def value(self) -> NDArray:
        """By the quick form ``y^a (expm1(a d) / a - expm1(b d) / b)``, wherever that is exact."""
        x, y, a, b = self.x, self.y, self.a, self.b
        is_zero = y == 0
        has_zeros = is_zero.any()
        log_y = np.log(y + is_zero if has_zeros else y)
        gap = x - log_y
        value = np.asarray(_growth(a, gap) - _growth(b, gap))
        value *= 2 * y if a == 1 else 2 * np.exp(a * log_y) if a else 2
        size = np.abs(gap)
        is_exact = (size > (1 / 256 if x.dtype == np.float64 else 1 / 8)) & (size < _FARTHEST)
        if not (a and self.is_ordinary):
            is_exact &= ~is_zero
        elif has_zeros:
            # A choice at random takes ten times as long as these products.
            if a != 1:
                value *= ~is_zero
            value += self.high * np.multiply(is_zero, 2 / a, dtype=x.dtype)
        if (rest := np.flatnonzero(~is_exact)).size:
            others = _Tweedie(x.take(rest), np.broadcast_to(y, x.shape).take(rest), a, b)
            value.put(rest, others.careful_value())
        return value

    def careful_value(self) -> NDArray:
        base, gap = self.y**self.a, self.x - np.log(self.y)
        half = np.zeros_like(gap)
        for c, far in ((self.a, self.high), (self.b, self.low)):
            if c:
                z = c * gap
                near = base * (abs(c) * gap * gap) * exp_remainder(z)
                half += np.where(np.abs(z) < 0.5, near, (far - base * (1 + z)) / abs(c))
        half = np.where(np.isinf(self.x), np.inf, unless_nan(self.x, half))
        return 2 * unless_nan(self.y, np.where(self.y == 0, self.high / self.a, half))

    def gradient(self, index: int) -> NDArray:
        if not index:
            gradient: NDArray = self.high - self.low
            gradient *= 2
            return gradient
        lead = _growth(self.b, self.x - np.log(self.y))
        return np.where(self.y == 0, -np.inf, -2 * self.y**self.b * lead)

    def hessian(self, positive: bool) -> NDArray:
        return (2 * self.a) * self.high - (2 * self.b) * self.low


class _Gaussian:
    def __init__(
        self, x: NDArray, t: NDArray, variance: NDArray, eps: float, constant: float
    ) -> None:
        self.r, self.variance, self.constant = x - t, np.maximum(variance, eps), constant
        self.slope = unless_nan(variance, times(self.r, 1 / self.variance))
        self.half_square = self.slope * (self.r / 2)

    def value(self) -> NDArray:
        rest = np.log(self.variance) / 2 + self.constant
        return self.half_square + np.where(np.isinf(self.half_square), 0, rest)

    def gradient(self, index: int) -> NDArray:
        if index == 2:
            return (0.5 - self.half_square) / self.variance
        return -self.slope if index else self.slope

    def hessian(self, positive: bool) -> NDArray:
        return unless_nan(self.r, 1 / self.variance)


@loss(
    Functor("likelihoods", "Poisson", _Poisson),
    {"predictions": PREDICTIONS, "targets": NON_NEGATIVES},
    link=Link("log", power=1, broken_by=("log_input",)),
)
def poisson_nll_loss(
    predictions: Array,
    targets: Array,
    *,
    log_input: bool = True,
    full: bool = False,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Negative log-likelihood of counts t under a Poisson rate: ``rate - t * log(rate)``.

    Parameters
    ----------
    predictions : array
        The logarithms of the rates, or without `log_input` the rates.
    targets : array
        Counts, which must not be negative. They broadcast to the shape of `predictions`.
    log_input : bool
        Whether the predictions are logarithms.
    full : bool
        Add Stirling's approximation of ``log(t!)`` where t is above 1.
    eps : float
        Without `log_input`, it is added to a rate before its logarithm is taken.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.poisson_nll_loss.value_and_grad([0.0], [3])
    (array(1.), array([-2.]))
    """
    flags = options.flag("log_input", log_input), options.flag("full", full)
    return settings(options.number("eps", eps, 0), flags=flags)


@loss(
    Functor("likelihoods", "Tweedie", _Tweedie),
    {"log_predictions": PREDICTIONS, "targets": NON_NEGATIVES},
    link=Link("log", power="power", is_deviance=True),
)
def tweedie_loss(
    log_predictions: Array,
    targets: Array,
    *,
    power: float = 1.5,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The unit deviance of a Tweedie distribution, for amounts that are often exactly 0.

    With the mean ``m = exp(log_predictions)``, the target y and the power p, it is::

        2 * (y**(2 - p) / ((1 - p) * (2 - p)) - y * m**(1 - p) / (1 - p) + m**(2 - p) / (2 - p))

    At the ends of the range of p it is the limit: the Poisson deviance at 1, and the Gamma deviance
    at 2, under which a target of 0 has an infinite loss.

    Parameters
    ----------
    log_predictions : array
        The logarithms of the predicted means.
    targets : array
        They must not be negative, and broadcast to the shape of `log_predictions`.
    power : float
        In [1, 2]. The variance grows as this power of the mean.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.tweedie_loss([0.0, 0.0], [0.0, 4.0], reduction="none").round(4)
    array([4., 4.])
    """
    power = options.number("power", power, 1, 2)
    return settings(2 - power, 1 - power)


@loss(
    Functor("likelihoods", "Gaussian", _Gaussian),
    {"predictions": PREDICTIONS, "targets": TARGETS, "variance": NON_NEGATIVES},
)
def gaussian_nll_loss(
    predictions: Array,
    targets: Array,
    variance: Array,
    *,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Negative log-likelihood of a normal distribution: ``(log(v) + (x - t)**2 / v) / 2``.

    To learn the variance too, pass ``wrt=("predictions", "variance")`` to the gradient calls.

    Parameters
    ----------
    predictions : array
        The means x.
    targets : array
        They broadcast to the shape of `predictions`.
    variance : array or float
        It must not be negative, and broadcasts to the shape of `predictions`.
    full : bool
        Add the constant ``log(2 * pi) / 2``.
    eps : float
        A smaller variance is raised to this. It still gets the gradient at that point.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.gaussian_nll_loss.value_and_grad([3.0], [1.0], [1.0], wrt=("predictions", "variance"))
    (array(2.), (array([2.]), array([-1.5])))
    """
    constant = _HALF_LOG_TWO_PI if options.flag("full", full) else 0.0
    return settings(options.number("eps", eps, 0), constant)
