"""Losses of a score and a sign of -1 or 1."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.functor import Settings, settings
from cupyloss._core.operands import (
    PREDICTIONS,
    SIGNS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._formula.formula import Formula


def _ramp(excess: Array, flows_at_kink: bool) -> Array:
    return np.where(excess < 0 if flows_at_kink else excess <= 0, 0, excess)


@Formula
def _soft_margin(scores: Array, signs: Array) -> Array:
    return np.logaddexp(0, -(signs * scores))


@Formula
def _hinge(scores: Array, signs: Array) -> Array:
    return _ramp(1 - signs * scores, flows_at_kink=False)


@Formula
def hinge_embedding(
    distances: Array, signs: Array, *, margin: float = 1.0, flows_at_kink: bool = True
) -> Array:
    """The drop-in also passes a sign of 0, which has both terms, as in PyTorch."""
    push = _ramp(margin - distances, flows_at_kink)
    # The last term brings in the NaN that stands for a bad sign.
    return np.where(signs < 0, 0, distances) + np.where(signs > 0, 0, push) + 0 * signs


@Formula
def margin_ranking(
    first: Array, second: Array, signs: Array, *, margin: float = 0.0, flows_at_kink: bool = True
) -> Array:
    return _ramp(margin - signs * (first - second), flows_at_kink)


@loss(_soft_margin.functor(), {"scores": PREDICTIONS, "signs": SIGNS})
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


@loss(_hinge.functor(), {"scores": PREDICTIONS, "signs": SIGNS})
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
    hinge_embedding.functor(),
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
    return hinge_embedding.settings({"margin": options.number("margin", margin)})


@loss(
    margin_ranking.functor(),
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
    return margin_ranking.settings({"margin": options.number("margin", margin)})
