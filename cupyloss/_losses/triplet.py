"""The triplet margin loss."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import is_within
from cupyloss._cpu.rows import Rows

# As kernels_src/core/norm.hip numbers them.
_ANY_NORM, _PLAIN_NORMS, _MILD_NORM = 0, {1.0: 1, 2.0: 2, 3.0: 3, 4.0: 4, math.inf: 5}, 6
# Much nearer to 1, float32 would round a slope's exponent to 0.
_MIN_MILD_P, _MAX_MILD_P = 1.001, 5


class _Distance:
    """A p-norm, taken relative to the row's largest entry so that no power overflows."""

    def __init__(self, rows: Rows, x: NDArray, y: NDArray, eps: float, p: float) -> None:
        self.difference, self.p = x - y, p
        self.ratio: NDArray | None = None
        self.difference += eps
        if p in (1, 2) and self._try_unscaled(rows):
            return
        size = np.abs(self.difference)
        top = np.maximum(rows.max(size), 0)
        self.ratio = np.where(size == top, 1, size / top)
        self.total = rows.sum(self.ratio**p)
        self.length = top * self.total ** (1 / p)

    def _try_unscaled(self, rows: Rows) -> bool:
        if self.p == 1:
            self.length = rows.sum(np.abs(self.difference))
            return True
        self.length = np.sqrt(rows.sum_of_squares(self.difference))
        return is_within(self.length, 1e-12, np.inf)

    def slope(self, share: NDArray) -> NDArray:
        """The gradient times `share`: exactly 0 where that is 0, even at an infinite distance."""
        if self.ratio is None and self.p == 2:
            return self.difference * (share / self.length)
        slope: NDArray = np.sign(self.difference)
        if self.ratio is not None:
            powers = np.where(self.ratio == 0, 0, self.ratio ** (self.p - 1))
            slope *= powers * self.total ** (1 / self.p - 1)
        return slope * share


class _Triplet:
    def __init__(
        self,
        rows: Rows,
        a: NDArray,
        b: NDArray,
        c: NDArray,
        margin: float,
        p: float,
        eps: float,
        kind: int,
        swap: bool,
        at_kink: int = 1,
    ) -> None:
        self.at_kink = at_kink
        self.near, self.far = _Distance(rows, a, b, eps, p), _Distance(rows, a, c, eps, p)
        self.other = _Distance(rows, b, c, eps, p) if swap else None
        far = self.far.length
        self.excess = self.near.length - (np.minimum(far, self.other.length) if self.other else far)
        self.excess += margin

    def value(self) -> NDArray:
        value: NDArray = np.maximum(self.excess, 0)
        return value

    @cached_property
    def _slopes(self) -> tuple[NDArray, NDArray, NDArray | None]:
        active = np.heaviside(self.excess, self.at_kink)
        if self.other is None:
            return self.near.slope(active), self.far.slope(active), None
        far, other = self.far.length, self.other.length
        share = active * np.where(far == other, 0.5, far < other).astype(active.dtype)
        return self.near.slope(active), self.far.slope(share), self.other.slope(active - share)

    def gradient(self, index: int) -> NDArray:
        near, far, other = self._slopes
        if index == 0:
            return near - far
        if other is None:
            return -near if index == 1 else far
        return -near - other if index == 1 else far + other


@without_hessian
@loss(
    Functor("triplet", "Triplet", _Triplet, sums=6, slopes=6),
    dict.fromkeys(("anchor", "positive", "negative"), PREDICTIONS),
)
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    axis: int = -1,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Triplet loss: ``max(0, margin + d(anchor, positive) - d(anchor, negative))``.

    The distance is ``d(x, y) = norm(x - y + eps, p)`` along `axis`, and never overflows before
    its result does. The gradient flows at the kink, ties share it equally, and a zero distance
    contributes 0. By default the gradient calls return all three gradients.

    Parameters
    ----------
    anchor, positive, negative : array
        Embeddings of one rank and one length along `axis`. The other axes broadcast, and each
        gradient is summed back to the shape of its input.
    axis : int
        The embedding axis.
    margin : float
        At least 0.
    p : float
        The order of the norm: above 0, or inf.
    eps : float
        Added to every difference.
    swap : bool
        Use ``d(positive, negative)`` where it is the smaller distance to the negative.

    Examples
    --------
    >>> import cupyloss as cl
    >>> a, p, n = [[1.0, 1.0]], [[1.0, 1.0]], [[4.0, 5.0]]
    >>> loss, (da, dp, dn) = cl.triplet_margin_loss.value_and_grad(a, p, n, margin=6, eps=0)
    >>> loss, da
    (array(1.), array([[0.6, 0.8]]))
    """
    p = options.plain(p)
    if not (isinstance(p, float) and p == math.inf):
        p = options.number("p", p, hint=" and above 0, or inf")
    if p <= 0:
        raise ValueError(f"p must be above 0, or inf, got {p!r}")
    swap = options.flag("swap", swap)
    kind = _PLAIN_NORMS.get(p, _MILD_NORM if _MIN_MILD_P <= p <= _MAX_MILD_P else _ANY_NORM)
    numbers = (options.number("margin", margin, 0), p, options.number("eps", eps))
    return settings(*numbers, flags=(kind, swap), axis=axis, has_costly_rows=p not in _PLAIN_NORMS)
