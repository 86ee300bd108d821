"""`getitem_backward` on the CPU.

Duplicates are added in float64 and rounded once, but the sums of a large result would not fit in
memory. So its keys are taken in ranges, and each range picks its own entries out of all of them. A
range with many entries has a sum for each key, and one with few a sum for each entry.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from cupyloss._core import blocks as blocking
from cupyloss._core.blocks import Block, NDArray, blocks, part
from cupyloss._core.layout import Layout, ceil_div
from cupyloss._core.scatter import FIRST_INDEX, SOURCE, ScatterProblem
from cupyloss._core.selection import ONE_ARRAY, Selection

# The blocks of sums that are open at once. Each range reads all the indices, so beyond this many
# entries to a sum, the ranges grow with them: the time then stays linear, for a byte an entry.
_OPEN_BLOCKS, _ENTRIES_PER_SUM = 16, 8
# Finding an entry's duplicates takes as much time, and as much memory, as this many idle sums.
_KEYS_PER_ENTRY = 8
# Odd, and 2^64 over the golden ratio: the top bits of a product with it make a good hash.
_HASH = 0x9E3779B97F4A7C15
_NEGATIVE_ZERO = np.iinfo(np.int64).min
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
        own = _Strip(problem, indices, source[cut], target[cut], len(columns))
        if not indices:
            own.store(np.zeros(1, np.intp), own.source)
        elif problem.has_unique_keys:
            own.copy_rows(indices[0])
        else:
            own.sum_rows()
    return out


def sparse(problem: ScatterProblem, source: NDArray, index: NDArray) -> tuple[NDArray, NDArray]:
    """Return the distinct rows of an `index` that is in range, and their sums."""
    keys = _from_start(index, problem.key_count) if index.size else index
    rows, numbers = np.unique(keys, return_inverse=True)
    numbers = numbers.reshape(index.shape)
    given = {SOURCE: problem.source, FIRST_INDEX: Layout.of(numbers, 0)}
    shape = (len(rows), *problem.target.shape[1:])
    of_rows = ScatterProblem(shape, ONE_ARRAY, False, True, given)
    return rows.astype(np.int64, copy=False), run(of_rows, source, [numbers], None)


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
        self,
        problem: ScatterProblem,
        indices: Sequence[NDArray],
        source: NDArray,
        target: NDArray,
        rank: int,
    ) -> None:
        self.problem, self.indices, self.source, self.target = problem, indices, source, target
        self.entries, self.cells = source.shape[:-rank], target.shape[:-rank]
        self.row_shape = target.shape[-rank:]
        self.width = prod(self.row_shape)
        self.step = max(blocking.BLOCK_ELEMENTS // self.width, 1)
        """The rows of a block."""
        try:
            shape = (-1, *self.row_shape) if self.width > 1 else (-1,)
            self.flat: NDArray | None = target.reshape(shape, copy=False)
            """The target with one axis of keys, if its strides allow that."""
            self.row_shape = shape[1:]
        except ValueError:
            self.flat = None

    def store(self, keys: NDArray | range, rows: NDArray) -> None:
        """Write or add the `rows` of `keys`, and round them once. Equal keys have equal rows."""
        target, cells = self._cells(keys)
        values = rows.reshape(-1, *self.row_shape)
        if self.problem.accumulate:
            values = np.add(values, target[cells], dtype=np.float64)
        target[cells] = values.astype(self.problem.real, copy=False)

    def _cells(self, keys: NDArray | range) -> tuple[NDArray, Any]:
        """An array and an index of it. NumPy is far quicker with one index of one axis."""
        if self.flat is not None:
            return self.flat, slice(keys.start, keys.stop) if isinstance(keys, range) else keys
        flat = np.arange(keys.start, keys.stop) if isinstance(keys, range) else keys
        return self.target, np.unravel_index(flat, self.cells)

    def copy_rows(self, mask: NDArray) -> None:
        seen = taken = 0
        for block in blocks(mask.shape):
            flags = part(mask, block)
            keys = np.flatnonzero(flags) + seen
            for start in range(0, len(keys), self.step):
                own = keys[start : start + self.step]
                self.store(own, self.source[0, taken + start : taken + start + len(own)])
            seen, taken = seen + flags.size, taken + len(keys)

    def sum_rows(self) -> None:
        keys, entries = self.problem.key_count, self.problem.entry_count
        is_narrow = self.width <= _NARROW and len(self.row_shape) <= 1
        if self.target.dtype == np.float64 and self.flat is not None and is_narrow:
            for own, values in self._pick(range(keys)):
                _add(self.flat.reshape(keys, -1), own, values)
            return
        room = max(_OPEN_BLOCKS * blocking.BLOCK_ELEMENTS, entries // _ENTRIES_PER_SUM)
        span = ceil_div(keys, ceil_div(keys, max(room // self.width, 1)))
        few = min(room // self.width, keys) // _KEYS_PER_ENTRY
        if entries <= few:
            self._sum_few(range(keys))
            return
        first = waiting = 0
        for number, count in enumerate(self._counts(span)):
            wanted = range(number * span, min((number + 1) * span, keys))
            if waiting and waiting + count > few:
                self._sum_few(range(first, wanted.start))
                waiting = 0
            if count > few:
                self._sum_many(wanted)
            else:
                first, waiting = first if waiting else wanted.start, waiting + count
        if waiting:
            self._sum_few(range(first, keys))

    def _counts(self, span: int) -> list[int]:
        """The entries in each `span` of keys. Where all are likely to have many, a bound does."""
        keys, entries = self.problem.key_count, self.problem.entry_count
        spans = ceil_div(keys, span)
        if keys <= _KEYS_PER_ENTRY * entries:
            return [max(entries, keys)] * spans
        parts = (self._keys(block).ravel() // span for block in blocks(self.entries))
        counts: Any = sum(np.bincount(numbers, minlength=spans) for numbers in parts)
        return list(counts.tolist())

    def _keys(self, block: Block) -> NDArray:
        """Join the indices into one."""
        rank, keys = len(self.entries), None
        for index, extent in zip(self.indices, self.problem.selection.extents, strict=True):
            own = _from_start(part(index[(None,) * (rank - index.ndim) + (...,)], block), extent)
            keys = own if keys is None else keys * extent + own
        assert keys is not None
        return keys

    @cached_property
    def _blocks(self) -> list[tuple[Block, int, int]]:
        """Each with its least and greatest key, by which a range skips most of a sorted index."""
        bounds = ((block, self._keys(block)) for block in blocks(self.entries))
        return [(block, keys.min(), keys.max()) for block, keys in bounds]

    def _pick(self, wanted: range) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the keys in that range less its first, and their rows, a block at a time."""
        low, high = wanted.start, wanted.stop
        is_all = len(wanted) == self.problem.key_count
        cuts = [(x, low, low) for x in blocks(self.entries)] if is_all else self._blocks
        for block, least, greatest in cuts:
            if greatest < low or least >= high:
                continue
            keys, source = self._keys(block), part(self.source, block)
            keys = keys - low if low else keys
            if low <= least and greatest < high:
                for cut in blocks(keys.shape, self.width):
                    yield part(keys, cut).ravel(), part(source, cut).reshape(-1, self.width)
                continue
            # As unsigned numbers, the keys below the range lie above it.
            flat = keys.ravel()
            places = np.flatnonzero(flat.view(np.uintp) < len(wanted))
            rows = source.reshape(-1) if self.width == 1 else source[0] if keys.ndim == 2 else None
            for start in range(0, len(places), self.step):
                own = places[start : start + self.step]
                values = source[np.unravel_index(own, keys.shape)] if rows is None else rows[own]
                yield flat[own], values.reshape(-1, self.width)

    def _sum_many(self, keys: range) -> None:
        # Adding must leave the other rows alone. A sum stays -0 only if all its terms are.
        sums = np.full((len(keys), self.width), -0.0 if self.problem.accumulate else 0.0)
        for own, values in self._pick(keys):
            _add(sums, own, values)
        for start in range(0, len(keys), self.step):
            own_keys, rows = keys[start : start + self.step], sums[start : start + self.step]
            if self.problem.accumulate:
                is_touched = rows.view(np.int64) != _NEGATIVE_ZERO
                places = np.flatnonzero(is_touched.any(1) if self.width > 1 else is_touched)
                self.store(places + own_keys.start, rows.take(places, 0))
            else:
                self.store(own_keys, rows)

    def _sum_few(self, wanted: range) -> None:
        picked = list(zip(*self._pick(wanted), strict=True))
        keys, values = (np.concatenate(parts) if parts[1:] else parts[0] for parts in picked)
        keys = keys + wanted.start if wanted.start else keys
        later, leaders = _duplicates(keys)
        sums = values.astype(np.float64, order="C")
        _add(sums, leaders, sums.take(later, 0))
        if not self.problem.accumulate:
            sums += 0.0  # A sum that starts at 0 is never -0.
        flat, is_mostly_alone = self.flat, 4 * len(later) < len(keys)
        if is_mostly_alone and flat is not None and flat.ndim == 1 and flat.dtype == np.float32:
            # add.at rounds a key's only term once too, and is quicker. The other keys get -0 here.
            alone = values.astype(np.float32).reshape(-1)
            alone[later] = alone[leaders] = -0.0
            np.add.at(flat, keys, alone)
            self.store(keys[leaders], sums[leaders])
        else:
            rows = sums.reshape(-1) if self.width == 1 else sums
            rows[later] = rows[leaders]
            self.store(keys, sums)


def _duplicates(keys: NDArray) -> tuple[NDArray, NDArray]:
    """One entry leads all of its key. Return the places of the others, and those of their leaders.

    Each entry writes its place to a hash table, and reads back the one that stayed there. Entries
    that lose to another key try again, with another hash. A sort takes several times as long.
    """
    bits = min(len(keys).bit_length() + 4, blocking.BLOCK_ELEMENTS.bit_length() + 2)
    table = np.empty(1 << bits, np.min_scalar_type(len(keys)))
    places, own, found = np.arange(len(keys), dtype=table.dtype), keys.view(np.uintp), []
    while len(places):
        own = own * np.uint64(_HASH)
        slots = (own >> np.uint64(64 - bits)).view(np.intp)
        table[slots] = places
        winners = table.take(slots)
        lost = (winners != places).nonzero()[0]
        places, own, winners = places[lost], own[lost], winners[lost]
        is_alike = keys.take(places) == keys.take(winners)
        found.append((places[is_alike], winners[is_alike]))
        places, own = places[~is_alike], own[~is_alike]
    later, leaders = (np.concatenate(parts, dtype=np.intp) for parts in zip(*found, strict=True))
    return later, leaders


def _from_start(index: NDArray, extent: int) -> NDArray:
    index = index.astype(np.intp, copy=False)
    return index + extent * (index < 0) if index.min() < 0 else index


def _add(sums: NDArray, rows: NDArray, values: NDArray) -> None:
    """Only in one dimension does add.at take its fast loop."""
    width, values = sums.shape[1], values.astype(np.float64, copy=False)
    if width <= _NARROW:
        for column in range(width):
            np.add.at(sums[:, column], rows, values[:, column])
    elif width < _WIDE:
        cells = (rows * width)[:, None] + np.arange(width)
        np.add.at(sums.reshape(-1), cells.ravel(), values.ravel())
    else:
        for row, value in zip(rows.tolist(), values, strict=True):
            sums[row] += value
