"""What the NumPy maths of a row loss may ask of its rows, which lie along the last axis.

The maths is written as if it saw whole rows. A row too long for a block comes in pieces instead:
the maths is then run over them again and again, and each sweep settles one more of its reductions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import Shape
from cupyloss._cpu import maths


class Rows:
    """Whole rows. Labels are in range, and they and all reductions keep the axis at length 1."""

    def __init__(self, length: int, labels: NDArray | None, label_weight: NDArray | float) -> None:
        self.length, self._labels, self._columns = length, labels, slice(None)
        self._label_index = () if labels is None else (*_row_indices(labels.shape), labels)
        self.label_weight = label_weight
        """The class weight of each row's label."""

    @property
    def columns(self) -> NDArray:
        """The index of each column."""
        return np.arange(*self._columns.indices(self.length))

    def sum(self, values: NDArray) -> NDArray:
        return maths.row_sum(values)

    def sum_of_squares(self, values: NDArray) -> NDArray:
        return maths.row_sum_of_squares(values)

    def max(self, values: NDArray) -> NDArray:
        return maths.row_max(values)

    def is_within(self, values: NDArray, low: float, high: float) -> bool:
        return maths.is_within(values, low, high)

    def at_label(self, values: NDArray) -> NDArray:
        return values[self._label_index]

    def set_at_label(self, values: NDArray, new: NDArray | float) -> None:
        values[self._label_index] = new


@lru_cache(maxsize=8)
def _row_indices(shape: Shape) -> tuple[NDArray, ...]:
    return np.indices(shape, sparse=True)[:-1]


class Softmax:
    """That of some logits times `scale`. A confident row keeps its digits."""

    def __init__(self, rows: Rows, logits: NDArray, scale: float = 1.0) -> None:
        self._rows, self.top = rows, rows.max(logits)
        self.shifted = logits - self.top
        if scale != 1:
            self.shifted *= scale
        self.terms, self.is_top = np.exp(self.shifted), self.shifted == 0
        tops = self.is_top.astype(logits.dtype)
        self.rest = rows.sum(self.terms - tops) + (rows.sum(tops) - 1)
        """The total less one top term."""
        self.log_total = np.log1p(self.rest)

    @cached_property
    def probabilities(self) -> NDArray:
        return self.terms / (1 + self.rest)

    @cached_property
    def complements(self) -> NDArray:
        """One less each probability."""
        return (self.rest + (1 - self.terms)) / (1 + self.rest)

    def balanced(self, gradient: NDArray) -> NDArray:
        """Mend a gradient by the logits, which cancels in the top column of a confident row.

        It sums to 0 along the row, so the other columns give that one with all its digits.
        """
        others = self._rows.sum(np.where(self.is_top, 0, gradient))
        return np.where(self.is_top & (self.rest < 0.5), -others, gradient)


class _Unsettled(Exception):
    """Stops the maths of a piece at the first reduction whose result is not yet known."""

    def __init__(self, share: Any, join: Callable[[Sequence[Any]], Any]) -> None:
        self.share, self.join = share, join


class Piece(Rows):
    """Some `columns` of a single row."""

    def __init__(self, whole: Rows, columns: slice, settled: Sequence[Any]) -> None:
        super().__init__(whole.length, whole._labels, whole.label_weight)
        self._columns, self._settled = columns, iter(settled)
        label = -1 if whole._labels is None else whole._labels.item()
        # It is empty unless the label is among the columns.
        self._label = slice(max(label - columns.start, 0), max(label - columns.start + 1, 0))

    def sum(self, values: NDArray) -> NDArray:
        return self._reduce(lambda: maths.row_sum(values), _add)

    def sum_of_squares(self, values: NDArray) -> NDArray:
        return self._reduce(lambda: maths.row_sum_of_squares(values), _add)

    def max(self, values: NDArray) -> NDArray:
        return self._reduce(lambda: maths.row_max(values), np.maximum.reduce)

    def is_within(self, values: NDArray, low: float, high: float) -> bool:
        return bool(self._reduce(lambda: maths.is_within(values, low, high), all))

    def at_label(self, values: NDArray) -> NDArray:
        return self._reduce(lambda: values[..., self._label].sum(-1, keepdims=True), _add)

    def set_at_label(self, values: NDArray, new: NDArray | float) -> None:
        values[..., self._label] = new

    def _reduce(self, share: Callable[[], Any], join: Callable[[Sequence[Any]], Any]) -> NDArray:
        if (result := next(self._settled, None)) is None:
            raise _Unsettled(share(), join)
        return np.array(result)


def _add(shares: Sequence[NDArray]) -> Any:
    return np.add.reduce(shares, dtype=np.float64).astype(shares[0].dtype)


def settle(cuts: Sequence[slice], run: Callable[[slice, Sequence[Any]], object]) -> list[Any]:
    """Return the results of all the reductions that ``run(columns, settled)`` makes, in order."""
    settled: list[Any] = []
    while True:
        shares = []
        for columns in cuts:
            try:
                run(columns, settled)
            except _Unsettled as stop:
                shares.append(stop.share)
                join = stop.join
            else:
                return settled
        settled.append(join(shares))
