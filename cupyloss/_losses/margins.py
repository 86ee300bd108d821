"""Losses of a score and a sign of -1 or 1."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    PREDICTIONS,
    SIGNS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import Logistic, times, unless_nan


class _SoftMargin:
    def __init__(self, x: NDArray, sign: NDArray) -> None:
        self.x, self.sign, self.z = x, sign, Logistic(sign * x)

    def value(self) -> NDArray:
        return np.maximum(-self.z.x, 0) + self.z.tail()

    def gradient(self, index: int) -> NDArray:
        miss = np.where(self.z.x < 0, self.z.likely, self.z.unlikely)
        return times(miss, -self.x) if index else -self.sign * miss

    def hessian(self, positive: bool) -> NDArray:
        return self.z.likely * self.z.unlikely


class _Ramp:
    """``max(0, margin - sign * lead)``, with `at_kink` times its slope at the kink."""

    def __init__(self, lead: NDArray, sign: NDArray, margin: float, at_kink: int) -> None:
        self.lead, self.sign = lead, sign
        self.excess = margin - sign * lead
        self.flow = np.heaviside(self.excess, at_kink)

    def value(self) -> NDArray:
        return np.maximum(self.excess, 0)

    def gradient(self, index: int) -> NDArray:
        return times(self.flow, -self.lead) if index else -self.sign * self.flow

    def hessian(self, positive: bool) -> NDArray:
        return 0 * self.flow


class _Hinge(_Ramp):
    def __init__(self, x: NDArray, sign: NDArray) -> None:
        super().__init__(x, sign, 1, at_kink=0)


class _MarginRanking(_Ramp):
    def __init__(
        self, first: NDArray, second: NDArray, sign: NDArray, margin: float, at_kink: int = 1
    ) -> None:
        super().__init__(first - second, sign, margin, at_kink)

    def gradient(self, index: int) -> NDArray:
        return self.sign * self.flow if index == 1 else super().gradient(index)


class _HingeEmbedding(_Ramp):
    """The drop-in also passes a sign of 0, which has both terms, as in PyTorch."""

    def __init__(self, x: NDArray, sign: NDArray, margin: float, at_kink: int = 1) -> None:
        super().__init__(unless_nan(sign, x), np.ones((), x.dtype), margin, at_kink)
        self.pulls, self.pushes = sign != -1, sign != 1

    def value(self) -> NDArray:
        return np.where(self.pulls, self.lead, 0) + np.where(self.pushes, super().value(), 0)

    def gradient(self, index: int) -> NDArray:
        return 0 * self.flow if index else self.pulls - self.pushes * self.flow


@loss(Functor("margins", "SoftMargin", _SoftMargin), {"scores": PREDICTIONS, "signs": SIGNS})
def soft_margin_loss(
    scores: Array, signs: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """The logistic loss of classes that are given as signs: ``log(1 + exp(-signs * scores))``.

    Parameters
    ----------
    scores : array
        Of any shape.
    signs : array or int
        -1 or 1. They broadcast to the shape of `scores`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.soft_margin_loss([0.0, 1000.0], [1, -1], reduction="none").round(4).tolist()
    [0.6931, 1000.0]
    """
    return settings()


@loss(Functor("margins", "Hinge", _Hinge), {"scores": PREDICTIONS, "signs": SIGNS})
def hinge_loss(
    scores: Array, signs: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """The loss of a support vector machine: ``max(0, 1 - signs * scores)``.

    Parameters
    ----------
    scores : array
        Of any shape.
    signs : array or int
        -1 or 1. They broadcast to the shape of `scores`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.hinge_loss([2.0, 0.5], [1, -1], reduction="none")
    array([0. , 1.5])
    """
    return settings()


@loss(
    Functor("margins", "HingeEmbedding", _HingeEmbedding),
    {"distances": PREDICTIONS, "signs": SIGNS},
)
def hinge_embedding_loss(
    distances: Array,
    signs: Array,
    *,
    margin: float = 1.0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The distance d of a pair that should be alike, and ``max(0, margin - d)`` for any other.

    Parameters
    ----------
    distances : array
        Of any shape.
    signs : array or int
        1 for a pair that should be alike, and -1 otherwise. They broadcast to the shape of
        `distances`.
    margin : float
        The distance beyond which a pair that should differ costs nothing.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.hinge_embedding_loss([0.25, 0.25], [1, -1], reduction="none")
    array([0.25, 0.75])
    """
    return settings(options.number("margin", margin))


@loss(
    Functor("margins", "MarginRanking", _MarginRanking),
    {"first": PREDICTIONS, "second": PREDICTIONS, "signs": SIGNS},
)
def margin_ranking_loss(
    first: Array,
    second: Array,
    signs: Array,
    *,
    margin: float = 0.0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The loss of a pair in the wrong order: ``max(0, margin - signs * (first - second))``.

    By default the gradient calls return the gradients of both scores.

    Parameters
    ----------
    first, second : array
        Scores of one rank, which broadcast.
    signs : array or int
        1 where `first` should be the higher, and -1 otherwise. They broadcast to the scores.
    margin : float
        The lead that costs nothing.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.margin_ranking_loss([3.0, 3.0], [1.0, 1.0], [1, -1], reduction="none")
    array([0., 2.])
    """
    return settings(options.number("margin", margin))
