"""`getitem_backward` on Dask arrays.

The result may be too large for a worker too, so it is chunked. Along a sliced axis, a chunk of it
takes from one chunk of `grad_output`. Index arrays may point anywhere, so each of their blocks
makes a partial sum for each chunk of the result, and a tree adds these up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from cupyloss._call import arrays as _arrays
from cupyloss._call.getitem import Call, examine
from cupyloss._call.index import split
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.dtypes import native
from cupyloss._core.layout import DType, Layout
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SOURCE, ScatterProblem
from cupyloss._core.selection import Selection
from cupyloss._dask import chunks as chunking
from cupyloss._dask.chunks import FAN_IN, Chunks
from cupyloss._dask.scatter import Windows, scatter, within, zeros
from cupyloss._gpu import dlpack


def evaluate_getitem(call: Call) -> Any:
    if call.out is not None or options.flag("accumulate", call.accumulate):
        raise TypeError(
            "out and accumulate do not apply to Dask arrays, whose results are lazy: "
            "write out + getitem_backward(...)"
        )
    chunking.refuse_buffers(call.out, call.workspace)
    problem, indices = _check(call)
    return _Graph(problem, call.grad_output, indices).array()


def _check(call: Call) -> tuple[ScatterProblem, list[Array]]:
    """Return the checked call and its index arrays, with masks turned into flat positions."""
    options.flag("check", call.check)
    with examine(call._replace(grad_output=0.0, selector=...)) as (trivial, _, _):
        shape, deterministic = trivial.selection.shape, trivial.deterministic
    items, lazy = [], {}
    for item in call.selector if isinstance(call.selector, tuple) else (call.selector,):
        if _arrays.is_dask(item):
            items.append(chunking.stand_in("index", item))
            lazy[id(items[-1])] = item
        else:
            is_array = hasattr(item, "__dlpack__") or dlpack.is_on_gpu(item)
            items.append(chunking.on_host(item) if is_array else item)
    pattern, arrays = split(tuple(items), None)
    indices = [_positions(lazy.get(id(array), array)) for array in arrays]

    operands = {SOURCE: chunking.stand_in("grad_output", call.grad_output)}
    operands |= {s: chunking.stand_in("index", a) for s, a in enumerate(indices, FIRST_INDEX)}
    layouts = {slot: Layout(a.shape, a.strides, native(a.dtype)) for slot, a in operands.items()}
    problem = ScatterProblem(shape, pattern, False, deterministic, layouts)
    for which, index in enumerate(indices):
        if not _arrays.is_dask(index):
            problem.selection.check_values(which, index)
    return problem, indices


def _positions(index: Array) -> Array:
    if index.dtype.kind != "b":
        return index
    if not _arrays.is_dask(index):
        return np.flatnonzero(index)
    # A block of whole rows holds a run of the flat positions.
    mask = chunking.without_empty_chunks(index if index.ndim else index[None])
    axes, row = tuple(range(mask.ndim)), math.prod(mask.shape[1:])
    rows = chunking.joined(mask.chunks, axes[1:])
    mask = chunking.conform(mask, rows)
    starts = da.from_array(np.cumsum([0, *rows[0][:-1]]) * row, 1)

    def of_blocks(task: Any, lengths: Any) -> Any:
        shared = {"align_arrays": False, "concatenate": True, "meta": np.empty(0, np.intp)}
        return da.blockwise(
            task, (0,), mask, axes, starts, (0,), adjust_chunks={0: lengths}, **shared
        )

    # Which gradient belongs to which cell depends on the counts, so they cannot stay lazy.
    return of_blocks(_block_positions, tuple(of_blocks(_block_count, 1).compute().tolist()))


def _block_positions(mask: Array, start: NDArray) -> NDArray:
    return np.flatnonzero(chunking.on_host(mask)) + start


def _block_count(mask: Array, start: NDArray) -> NDArray:
    return np.array([np.count_nonzero(chunking.on_host(mask))])


def _selected(selection: Selection) -> dict[int, range]:
    """The cells that slices and integers select, by axis."""
    indexed = {axis for axes in selection.indexed for axis in axes}
    ranges = {a: range(i, i + 1) for a, i in enumerate(selection.origin) if a not in indexed}
    for axis, length, step in selection.kept:
        if axis is not None:
            start = selection.origin[axis]
            ranges[axis] = range(start, start + length * step, step)
    return ranges


def _arrange(source: Any, selection: Selection, ranges: dict[int, range]) -> Any:
    """View `source` with the index arrays' axes first, then one ascending axis for each range."""
    source = source[(None,) * (len(selection.result_shape) - source.ndim)]
    start, rank = selection.entry_axis, len(selection.entry_shape)
    order = (*range(start, start + rank), *range(start), *range(start + rank, source.ndim))
    source = source.transpose(order) if start and rank else source
    source = source[(..., *(0 if k.axis is None else slice(None) for k in selection.kept))]
    sliced = {kept.axis for kept in selection.kept}
    steps = {axis: None if cells.step > 0 else -1 for axis, cells in ranges.items()}
    return source[(..., *(slice(None, None, steps[a]) if a in sliced else None for a in ranges))]


class _Graph:
    def __init__(self, problem: ScatterProblem, source: Any, indices: Sequence[Array]) -> None:
        self.problem, self.selection = problem, problem.selection
        selection = self.selection
        self.meta = chunking.meta_of(source, problem.target.dtype, len(selection.shape))
        self.is_empty = not math.prod(selection.result_shape)
        ranges = _selected(selection)
        self.ranges = {axis: r if r.step > 0 else r[::-1] for axis, r in ranges.items()}
        self.chunks: list[Chunks] = [(length,) for length in selection.shape]
        if self.is_empty:
            self._limit_chunks()
            return

        source = chunking.without_empty_chunks(source)
        source = _arrange(source, selection, ranges)
        rank = len(selection.entry_shape)
        for place, (axis, cells) in enumerate(self.ranges.items(), rank):
            lengths = chunking.leading_chunks(len(cells), [(source, place)])
            starts = [cells[i] for i in accumulate(lengths[:-1])]
            self.chunks[axis] = tuple(b - a for a, b in pairwise([0, *starts, self.shape[axis]]))
        self._limit_chunks()

        indices = [index[(None,) * (rank - index.ndim) + (...,)] for index in indices]
        self.entries = [
            chunking.leading_chunks(length, [(array, axis) for array in (source, *indices)])
            for axis, length in enumerate(selection.entry_shape)
        ]
        columns = [
            tuple(len(within(cells, *bounds)) for bounds in self._bounds(axis))
            for axis, cells in self.ranges.items()
        ]
        self.source = chunking.conform(source, [*self.entries, *columns])
        self.indices = [chunking.conform(index, self.entries) for index in indices]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    def _limit_chunks(self) -> None:
        limit = dask.config.get("array.chunk-size")
        nbytes = math.prod(map(max, self.chunks)) * self.problem.real.itemsize
        self.chunks = chunking.split(self.chunks, nbytes / parse_bytes(limit))

    def _bounds(self, axis: int) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self.chunks[axis], initial=0)))

    def array(self) -> Any:
        problem, axes = self.problem, tuple(range(len(self.shape)))
        windows = Windows(len(axes), self.ranges)
        # A task learns which chunk of the result is its own from one pair of bounds for each axis.
        bounds = [(da.from_array(np.ravel(self._bounds(axis)), 2), (axis,)) for axis in axes]
        if self.is_empty:
            return self._map(partial(zeros, windows, self.meta), (), bounds, self.meta.dtype)
        entries = tuple(range(len(axes), len(axes) + len(self.entries)))
        inputs = [(self.source, (*entries, *self.ranges)), *((x, entries) for x in self.indices)]
        task = partial(scatter, windows, self.selection, problem.real, problem.deterministic)
        parts = self._map(task, entries, bounds + inputs, problem.real)
        if math.prod(map(len, self.entries)) > 1:
            parts = parts.sum(tuple(range(len(entries))), problem.real, split_every=FAN_IN)
        else:
            parts = parts[(0,) * len(entries)]
        return parts.astype(self.meta.dtype)

    def _map(self, task: Any, entries: Sequence[int], inputs: list[Any], dtype: DType) -> Any:
        """Return an array with a leading axis for each of `entries`, of one sum for each block."""
        axes = (*entries, *range(len(self.shape)))
        return da.blockwise(
            task,
            axes,
            *(part for pair in inputs for part in pair),
            adjust_chunks=dict.fromkeys(entries, 1) | dict(enumerate(self.chunks)),
            align_arrays=False,
            meta=np.empty_like(self.meta, dtype, shape=(0,) * len(axes)),
            token="getitem_backward",
        )
