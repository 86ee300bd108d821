"""`getitem_backward` on the CPU.

Duplicates are added in float64 and rounded once, but the sums of a large result would not fit in a
block. So its rows are taken in groups, and each group picks its own entries out of all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from cupyloss._core import blocks as blocking
from cupyloss._core.blocks import Block, NDArray, blocks, part
from cupyloss._core.scatter import ScatterProblem
from cupyloss._core.selection import Selection

# The blocks of sums that are open at once. Each group reads all the indices, so beyond this many
# entries to a sum, the groups grow with them: the time then stays linear, for a byte an entry.
_OPEN_BLOCKS, _ENTRIES_PER_SUM = 8, 8
# Finding the keys that occur costs about as much, per entry, as this many idle sums.
_COMPACTING = 24
# Up to this row length, one NumPy call per column beats one index per element.
_NARROW = 8
# From this row length on, one NumPy call per row beats one index per element.
_WIDE = 512


@np.errstate(all="ignore")
def run(
    problem: ScatterProblem, source: NDArray, indices: Sequence[NDArray], out: NDArray | None
) -> NDArray:
    """`indices` are integer arrays that are in range, or a single mask."""
    selection = problem.selection
    if problem.has_unique_keys and out is not None and np.may_share_memory(out, indices[0]):
        indices = [indices[0].copy()]
    if out is None:
        out = np.zeros(problem.target.shape, problem.target.dtype)
    elif not problem.accumulate:
        out[...] = 0
    if not problem.width or not problem.entry_count:
        return out

    target = _view(out, selection)
    if source.shape != selection.result_shape:
        source = np.broadcast_to(source, selection.result_shape)
    first, rank = selection.entry_axis, len(selection.entry_shape)
    source = _bring_forward(source, range(first, first + rank))
    # An integer keeps an axis of the target, and None makes one of the source.
    columns = tuple(kept.length for kept in selection.kept if kept.length > 1) or (1,)
    source = source.reshape(source.shape[: 1 + rank] + columns)
    target = target.reshape(target.shape[: 1 + sum(map(len, selection.indexed))] + columns)
    for strip in blocks(columns):
        cut: Any = (..., *strip)
        own = _Strip(problem, source[cut], target[cut], len(columns))
        if not indices:
            own.store(np.zeros(1, np.intp), own.source)
        elif problem.has_unique_keys:
            own.copy_rows(indices[0])
        else:
            own.sum_rows(indices)
    return out


def _bring_forward(array: NDArray, axes: Sequence[int]) -> NDArray:
    """View `array` as (1, `axes`..., other axes...)."""
    return array.transpose(*axes, *[i for i in range(array.ndim) if i not in axes])[None]


def _view(out: NDArray, selection: Selection) -> NDArray:
    """View `out` as (1, indexed axes..., kept axes...)."""
    cuts = [slice(first, first + 1) for first in selection.origin]
    indexed = [axis for axes in selection.indexed for axis in axes]
    for axis in indexed:
        cuts[axis] = slice(None)
    for kept_axis, length, step in selection.kept:
        if kept_axis is not None:
            stop = selection.origin[kept_axis] + length * step
            cuts[kept_axis] = slice(selection.origin[kept_axis], stop if stop >= 0 else None, step)
    return _bring_forward(out[tuple(cuts) or ...], indexed)


class _Strip:
    """At most a block of columns, which are the last `rank` axes of the source and the target."""

    def __init__(
        self, problem: ScatterProblem, source: NDArray, target: NDArray, rank: int
    ) -> None:
        self.problem, self.source, self.target = problem, source, target
        self.entries, self.cells = source.shape[:-rank], target.shape[:-rank]
        self.row_shape = target.shape[-rank:]
        self.width = prod(self.row_shape)
        self.step = max(blocking.BLOCK_ELEMENTS // self.width, 1)
        """The rows of a block."""

    def store(self, keys: NDArray | range, rows: NDArray) -> None:
        """Write or add the `rows` of distinct `keys`, and round them once."""
        for start in range(0, len(keys), self.step):
            cells = self._cells(keys[start : start + self.step])
            values = rows[start : start + self.step].reshape(-1, *self.row_shape)
            if self.problem.accumulate:
                values = np.add(values, self.target[cells], dtype=np.float64)
            self.target[cells] = values.astype(self.problem.real, copy=False)

    def _cells(self, keys: NDArray | range) -> tuple[Any, ...]:
        if len(self.cells) == 1:
            return (slice(None),)
        if len(self.cells) > 2:
            flat = np.arange(keys.start, keys.stop) if isinstance(keys, range) else keys
            return np.unravel_index(flat, self.cells)
        return 0, slice(keys.start, keys.stop) if isinstance(keys, range) else keys

    def copy_rows(self, mask: NDArray) -> None:
        seen = taken = 0
        for block in blocks(mask.shape):
            flags = part(mask, block)
            keys = np.flatnonzero(flags) + seen
            self.store(keys, self.source[0, taken : taken + len(keys)])
            seen, taken = seen + flags.size, taken + len(keys)

    def sum_rows(self, indices: Sequence[NDArray]) -> None:
        problem = self.problem
        room = max(_OPEN_BLOCKS * blocking.BLOCK_ELEMENTS, problem.entry_count // _ENTRIES_PER_SUM)
        size = max(room // self.width, 1)
        is_sparse = problem.key_count * self.width > problem.entry_count * (
            _COMPACTING + self.width // 2
        )
        for keys in (
            self._occurring(indices, room // 4) if is_sparse else [range(problem.key_count)]
        ):
            for start in range(0, len(keys), size):
                self._sum_group(indices, keys[start : start + size])

    def _keys(self, indices: Sequence[NDArray]) -> Iterator[tuple[Block, NDArray]]:
        """Join the indices into one, block by block."""
        extents, rank = self.problem.selection.extents, len(self.entries)
        spread = [index[(None,) * (rank - index.ndim) + (...,)] for index in indices]
        for block in blocks(self.entries):
            keys, *others = (
                _from_start(part(x, block), n) for x, n in zip(spread, extents, strict=True)
            )
            for index, extent in zip(others, extents[1:], strict=True):
                keys = keys * extent + index
            yield block, keys

    def _occurring(self, indices: Sequence[NDArray], most: int) -> Iterator[NDArray]:
        """Yield the keys that have an entry in rising order, at `most` so many at a time."""
        low = 0
        while True:
            found, high = np.empty(0, np.intp), self.problem.key_count
            for _, keys in self._keys(indices):
                merged = np.sort(np.concatenate([found, keys[(low <= keys) & (keys < high)]]))
                found = merged[np.diff(merged, prepend=-1) > 0][:most]
                high = found[-1] if len(found) == most else high
            yield found
            if len(found) < most:
                return
            low = found[-1] + 1

    def _sum_group(self, indices: Sequence[NDArray], group: NDArray | range) -> None:
        """`group` has all keys between its first and last that have an entry."""
        low, high = int(group[0]), int(group[-1]) + 1
        sums = np.zeros((len(group), self.width))
        # Adding must leave the other rows alone.
        is_touched = None
        if self.problem.accumulate and isinstance(group, range):
            is_touched = np.zeros(len(group), bool)
        for block, keys in self._keys(indices):
            for own, values in self._pick(part(self.source, block), keys, low, high):
                rows = own - low if isinstance(group, range) else group.searchsorted(own)
                _add(sums, rows, values.reshape(-1, self.width).astype(np.float64, copy=False))
                if is_touched is not None:
                    is_touched[rows] = True
        if is_touched is None:
            self.store(group, sums)
            return
        for start in range(0, len(group), self.step):
            rows = is_touched[start : start + self.step].nonzero()[0] + start
            self.store(rows + low, sums[rows])

    def _pick(
        self, source: NDArray, keys: NDArray, low: int, high: int
    ) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the keys in [low, high) and their rows of `source`, a block at a time."""
        if high - low == self.problem.key_count:
            for block in blocks(keys.shape, self.width):
                yield part(keys, block).ravel(), part(source, block)
            return
        places = np.flatnonzero((low <= keys) & (keys < high))
        for start in range(0, len(places), self.step):
            own = places[start : start + self.step]
            entries = (0, own) if keys.ndim == 2 else np.unravel_index(own, keys.shape)
            yield keys[entries], source[entries]


def _from_start(index: NDArray, extent: int) -> NDArray:
    index = index.astype(np.intp, copy=False)
    return index + extent * (index < 0) if index.min() < 0 else index


def _add(sums: NDArray, rows: NDArray, values: NDArray) -> None:
    """Only in one dimension does add.at take its fast loop."""
    width = sums.shape[1]
    if width <= _NARROW:
        for column in range(width):
            np.add.at(sums[:, column], rows, values[:, column])
    elif width < _WIDE:
        cells = (rows * width)[:, None] + np.arange(width)
        np.add.at(sums.reshape(-1), cells.ravel(), values.ravel())
    else:
        for row, value in zip(rows.tolist(), values, strict=True):
            sums[row] += value
