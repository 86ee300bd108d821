"""The multi-class hinge loss."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import positive_part
from cupyloss._cpu.rows import Rows


class _MultiMargin:
    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        margin: float,
        p: float,
        is_squared: bool,
    ) -> None:
        self.rows, self.is_squared = rows, is_squared
        self.share = rows.label_weight / rows.length
        # Scores are subtracted first: a large shared offset would swallow the margin.
        self.hinge = x - rows.at_label(x)
        self.hinge += margin
        rows.set_at_label(self.hinge, 0)
        positive_part(self.hinge)

    def value(self) -> NDArray:
        add_up = self.rows.sum_of_squares if self.is_squared else self.rows.sum
        return add_up(self.hinge) * self.share

    def gradient(self, index: int) -> NDArray:
        if self.is_squared:
            slopes, share = self.hinge.copy("K"), 2 * self.share
        else:
            # This is 0, 1 or NaN, as the sign is, at a fraction of the cost.
            slopes, share = np.ceil(self.hinge), self.share
            slopes.clip(0, 1, out=slopes)
        self.rows.set_at_label(slopes, -self.rows.sum(slopes))
        slopes *= share
        return slopes


@without_hessian
@loss(
    Functor("multi_margin", "MultiMargin", _MultiMargin, sums=2, slopes=3),
    {"scores": PREDICTIONS, "labels": CLASS_LABELS, "weight": CLASS_WEIGHTS},
)
def multi_margin_loss(
    scores: Array,
    labels: Array,
    *,
    axis: int = -1,
    p: int = 1,
    margin: float = 1.0,
    weight: Array = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Multi-class hinge loss: ``w[y] / C * sum(max(0, margin - x[y] + x[j])**p for j != y)``.

    The mean divides by the number of samples. The gradient at the kink is 0, and NaN propagates.

    Parameters
    ----------
    scores : array
        A score x for each of C classes.
    labels : array of integers
        The classes y, in [0, C), with the shape of `scores` without `axis`.
    axis : int
        The class axis.
    p : {1, 2}
        The power of the hinge.
    margin : float
        By how much the labelled class should lead every other.
    weight : array of shape (C,), optional
        A weight w per class.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.multi_margin_loss.value_and_grad([[2.0, 1.5, 0.0, 3.0]], [0])
    (array(0.625), array([[-0.5 ,  0.25,  0.  ,  0.25]]))
    """
    power = options.number("p", p, hint=", 1 or 2")
    if power not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p!r}")
    return settings(options.number("margin", margin), power, flags=(power == 2,), axis=axis)
