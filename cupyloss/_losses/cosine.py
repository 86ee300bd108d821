"""The cosine embedding loss."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import SIGN
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import PREDICTIONS, Array, Direction, Extent, Operand
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows


class _CosineEmbedding:
    padding = 0.0
    """One more entry of each vector, in a column where the other has 0."""

    def __init__(
        self, rows: Rows, a: NDArray, b: NDArray, sign: NDArray, margin: float, at_kink: int = 1
    ) -> None:
        self.rows, self.sign, self.at_kink = rows, sign, at_kink
        self.directions, self.inverses, self.paddings = [], [], []
        for vector in (a, b):
            # Relative to the largest entry, no square overflows or vanishes.
            top = np.maximum(rows.max(np.abs(vector)), self.padding)
            # A vector of zeros counts as having length 1, so its gradient is the other's direction.
            top = np.where(top == 0, 1, top)
            scaled, padding = vector / top, np.square(self.padding / top)
            squares = np.maximum(rows.sum_of_squares(scaled) + padding, 1)
            per_length = 1 / np.sqrt(squares)
            self.directions.append(scaled * per_length)
            self.paddings.append(padding / squares)
            self.inverses.append((per_length, top))
        self.cosine = rows.sum(self.directions[0] * self.directions[1])
        self.excess = times(-sign, self.cosine - margin)

    def value(self) -> NDArray:
        chord = self.rows.sum_of_squares(self.directions[0] - self.directions[1])
        distance = np.where(self.cosine > 0.5, (chord + sum(self.paddings)) / 2, 1 - self.cosine)
        return np.where(self.sign > 0, distance, np.maximum(self.excess, 0))

    def gradient(self, index: int) -> NDArray:
        flow = np.where(self.sign > 0, -1, -self.sign * np.heaviside(self.excess, self.at_kink))
        per_length, top = self.inverses[index]
        across = self.directions[1 - index] - self.cosine * self.directions[index]
        return across * (flow * per_length) / top


class _PaddedCosineEmbedding(_CosineEmbedding):
    padding = 1e-6


_FUNCTOR = Functor(
    "cosine", "CosineEmbedding", _CosineEmbedding, sums=6, slopes=6, has_costly_merge=True
)
PADDED_COSINE = _FUNCTOR._replace(struct="PaddedCosineEmbedding", numpy=_PaddedCosineEmbedding)
"""PyTorch's, which adds 1e-12 to each squared length."""


@without_hessian
@loss(
    _FUNCTOR,
    {
        "first": PREDICTIONS,
        "second": PREDICTIONS,
        "signs": Operand(Extent.ROW, Direction.CONSTANT, SIGN),
    },
)
def cosine_embedding_loss(
    first: Array,
    second: Array,
    signs: Array,
    *,
    axis: int = -1,
    margin: float = 0.0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Loss of the angle between two embeddings: ``1 - cos``, or ``max(0, cos - margin)``.

    The first form is for pairs that should be alike, and the second for those that should differ.
    A vector of zeros has a cosine of 0 with any other. Its gradient is that of a vector of length
    1 at a right angle, so a layer that starts at zero learns. By default the gradient calls return
    the gradients of both embeddings.

    Parameters
    ----------
    first, second : array
        Embeddings of one rank and one length along `axis`. The other axes broadcast.
    signs : array or int
        1 for a pair that should be alike, and -1 otherwise. They broadcast to the unreduced loss.
    axis : int
        The embedding axis.
    margin : float
        The cosine below which a pair that should differ costs nothing.

    Examples
    --------
    >>> import cupyloss as cl
    >>> a, b = [[3.0, 4.0], [3.0, 4.0]], [[4.0, 3.0], [4.0, 3.0]]
    >>> cl.cosine_embedding_loss(a, b, [1, -1], reduction="none").round(4)
    array([0.04, 0.96])
    """
    return settings(options.number("margin", margin), axis=axis)
