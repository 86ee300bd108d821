"""Losses of the residual alone, for regression."""

from __future__ import annotations

import math
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import PROBABILITY
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    ELEMENT_WEIGHTS,
    PREDICTIONS,
    TARGETS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times, unless_nan
from cupyloss._formula.formula import Formula
from cupyloss._formula.tracing import saturate

_INPUTS = {"predictions": PREDICTIONS, "targets": TARGETS}


@Formula
def _squared_error(predictions: Array, targets: Array) -> Array:
    return (predictions - targets) ** 2


@Formula
def _absolute_error(predictions: Array, targets: Array) -> Array:
    return abs(predictions - targets)


@Formula
def _huber(predictions: Array, targets: Array, *, delta: float = 1.0) -> Array:
    residual = predictions - targets
    slope = saturate(residual, delta)
    return slope * (residual - slope / 2)


@Formula
def _smooth_l1(predictions: Array, targets: Array, *, beta: float = 1.0) -> Array:
    residual = predictions - targets
    slope = saturate(residual * (1 / beta), 1)
    return slope * (residual - slope * (beta / 2))


class _Residual:
    """A subclass gives the value, and its slope and curvature by the residual."""

    def __init__(self, predictions: NDArray, targets: NDArray) -> None:
        self.r: NDArray = predictions - targets

    def slope(self) -> NDArray:
        raise NotImplementedError

    def curvature(self) -> NDArray | float:
        return 0

    def gradient(self, index: int) -> NDArray:
        return -self.slope() if index else self.slope()

    def hessian(self, positive: bool) -> NDArray:
        return unless_nan(self.r, self.curvature())


class _LogCosh(_Residual):
    def value(self) -> NDArray:
        size = np.abs(self.r)
        # cosh(r) is 1 + 2 sinh(r / 2)**2, which keeps its digits until it overflows.
        return np.where(size < 20, np.log1p(2 * np.sinh(size / 2) ** 2), size - math.log(2))

    def slope(self) -> NDArray:
        return np.tanh(self.r)

    def curvature(self) -> NDArray:
        return np.square(1 / np.cosh(self.r))


class _Pinball(_Residual):
    def __init__(self, x: NDArray, t: NDArray, quantiles: NDArray | None, quantile: float) -> None:
        super().__init__(x, t)
        self.quantile = quantile if quantiles is None else quantiles
        if quantiles is not None:
            self.r = unless_nan(quantiles, self.r)

    def value(self) -> NDArray:
        return times(self.slope(), self.r)

    def slope(self) -> NDArray:
        sign = np.sign(self.r)
        return sign * np.where(sign > 0, 1 - self.quantile, self.quantile).astype(sign.dtype)


@loss(_squared_error.functor(), _INPUTS, link=Link("identity", power=0))
def mse_loss(
    predictions: Array, targets: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """Squared error: ``(predictions - targets)**2``.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.mse_loss.value_and_grad([1.0, 4.0], [1.0, 2.0])
    (array(2.), array([0., 2.]))
    """
    return settings()


@loss(_absolute_error.functor(), _INPUTS, link=Link("identity", quantile=0.5))
def l1_loss(
    predictions: Array, targets: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """Absolute error: ``abs(predictions - targets)``. Its gradient at a residual of 0 is 0.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.l1_loss.value_and_grad([1.0, 4.0], [1.0, 2.0])
    (array(1.), array([0. , 0.5]))
    """
    return settings()


@loss(_huber.functor(), _INPUTS, link=Link("identity"))
def huber_loss(
    predictions: Array,
    targets: Array,
    *,
    delta: float = 1.0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Huber's loss of the residual r: ``r**2 / 2``, or beyond `delta`, a line of that slope.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.
    delta : float
        The size of a residual at which the parabola turns into a line, above 0.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.huber_loss([0.5, 3.0], [0.0, 0.0], reduction="none")
    array([0.125, 2.5  ])
    """
    return _huber.settings({"delta": options.positive("delta", delta)})


@loss(_smooth_l1.functor(), _INPUTS, link=Link("identity"))
def smooth_l1_loss(
    predictions: Array,
    targets: Array,
    *,
    beta: float = 1.0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The absolute error with a rounded tip: ``r**2 / (2 * beta)``, or ``abs(r) - beta / 2``.

    It is `huber_loss` divided by its `delta`.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.
    beta : float
        The size of a residual at which the parabola turns into a line. 0 gives `l1_loss`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.smooth_l1_loss([0.25, 3.0], [0.0, 0.0], beta=0.5, reduction="none")
    array([0.0625, 2.75  ])
    """
    beta = options.number("beta", beta, 0)
    # The reciprocal of a smaller one would overflow in float32.
    return _smooth_l1.settings({"beta": beta}) if beta > 1e-38 else _absolute_error.settings({})


@loss(Functor("residuals", "LogCosh", _LogCosh), _INPUTS, link=Link("identity"))
def log_cosh_loss(
    predictions: Array, targets: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """A smooth and robust error: ``log(cosh(predictions - targets))``.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.log_cosh_loss([1.0, -1000.0], [0.0, 0.0], reduction="none").round(4).tolist()
    [0.4338, 999.3069]
    """
    return settings()


@loss(
    Functor("residuals", "Pinball", _Pinball),
    {**_INPUTS, "quantile": ELEMENT_WEIGHTS._replace(domain=PROBABILITY)},
    link=Link("identity", quantile="quantile"),
)
def quantile_loss(
    predictions: Array,
    targets: Array,
    *,
    quantile: Array = 0.5,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The pinball loss, whose minimum lies at a quantile q of the targets.

    A prediction that is too low costs q times its error, and one that is too high 1 - q times.

    Parameters
    ----------
    predictions : array
        Of any shape.
    targets : array
        They broadcast to the shape of `predictions`.
    quantile : float or array
        In [0, 1]. An array broadcasts to the shape of `predictions`, to fit several at once.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.quantile_loss([[1.0, 3.0]], [[2.0]], quantile=[0.25, 0.75], reduction="none")
    array([[0.25, 0.25]])
    """
    if quantile is None or options.is_number(quantile):
        return settings(options.number("quantile", quantile, 0, 1, hint=", or an array"))
    return settings(0.0)
