"""`getitem_backward` on Dask arrays.

The result may be too large for a worker too, so it is chunked. Along a sliced axis, a chunk of it
takes from one chunk of `grad_output`. Index arrays may point anywhere, so each of their blocks
makes a partial sum for each chunk of the result, and a tree adds these up.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from cupyloss._call import arrays as _arrays
from cupyloss._call.getitem import Call, examine
from cupyloss._call.index import split
from cupyloss._core import options
from cupyloss._core.dtypes import native
from cupyloss._core.layout import Layout
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SOURCE, ScatterProblem
from cupyloss._core.selection import Selection
from cupyloss._dask import chunks as chunking
from cupyloss._dask.chunks import FAN_IN, Chunks
from cupyloss._dask.scatter import Window, add, scatter, zeros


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
            items.append(chunking.on_host(item) if hasattr(item, "__dlpack__") else item)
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
    # Which gradient belongs to which cell depends on the counts, so they cannot stay lazy.
    index = chunking.without_empty_chunks(index)
    mask = index.map_blocks(chunking.on_host, meta=np.empty((0,) * index.ndim, bool))
    return da.flatnonzero(mask).compute_chunk_sizes()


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
    source = da.moveaxis(source, range(start, start + rank), range(rank))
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
        self.inputs: list[Any] = []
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
        columns = [tuple(len(c) for _, c in self._pieces(axis) if c) for axis in self.ranges]
        self.inputs = [chunking.conform(source, [*self.entries, *columns])]
        self.inputs += [chunking.conform(index, self.entries) for index in indices]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    def _limit_chunks(self) -> None:
        limit = dask.config.get("array.chunk-size")
        nbytes = math.prod(map(max, self.chunks)) * self.problem.real.itemsize
        self.chunks = chunking.split(self.chunks, nbytes / parse_bytes(limit))

    def _pieces(self, axis: int) -> Iterator[tuple[range, range]]:
        """Yield the cells of each chunk along `axis`, and those of them that may be selected."""
        cells = self.ranges.get(axis, range(self.shape[axis]))
        for low, high in pairwise(accumulate(self.chunks[axis], initial=0)):
            yield range(low, high), cells[bisect_left(cells, low) : bisect_left(cells, high)]

    def array(self) -> Any:
        token = tokenize(self.inputs, self.selection, self.chunks, self.problem.deterministic)
        name = f"getitem_backward-{tokenize(token, type(self.meta), self.meta.dtype)}"
        pieces = [list(self._pieces(axis)) for axis in range(len(self.shape))]
        # A chunk that nothing selects has no chunk of the source to go with it.
        sources = [list(accumulate((bool(c) for _, c in along), initial=0)) for along in pieces]
        tasks: dict[Any, Any] = {}
        for block in product(*(range(len(lengths)) for lengths in self.chunks)):
            window = Window(
                tuple(pieces[axis][i][0] for axis, i in enumerate(block)),
                {axis: pieces[axis][block[axis]][1] for axis in self.ranges},
            )
            if self.is_empty or not all(window.selected.values()):
                tasks[name, *block] = (partial(zeros, self.meta, window.shape),)
            else:
                columns = [sources[axis][block[axis]] for axis in self.ranges]
                tasks |= self._sum_tree(name, block, window, columns)
        graph = HighLevelGraph.from_collections(name, tasks, dependencies=self.inputs)
        return da.Array(graph, name, tuple(self.chunks), meta=self.meta)

    def _sum_tree(
        self, name: str, block: tuple[int, ...], window: Window, columns: Sequence[int]
    ) -> dict[Any, Any]:
        problem, tasks = self.problem, dict[Any, Any]()
        leaf = partial(scatter, self.selection, window, problem.real, problem.deterministic)
        level = [
            (leaf, *(_key(array, (*entry, *columns)) for array in self.inputs))
            for entry in product(*(range(len(lengths)) for lengths in self.entries))
        ]
        while True:
            keys = [(f"partial-{name}", *block, len(tasks) + i) for i in range(len(level))]
            tasks.update(zip(keys, level, strict=True))
            if len(keys) <= FAN_IN:
                return {**tasks, (name, *block): (partial(add, self.meta.dtype), *keys)}
            merge = partial(add, problem.real)
            level = [(merge, *keys[i : i + FAN_IN]) for i in range(0, len(keys), FAN_IN)]


def _key(array: Any, block: Sequence[int]) -> tuple[Any, ...]:
    """The key of the chunk of `array` for `block`, along whose axes it may broadcast."""
    return (array.name, *(i if n > 1 else 0 for n, i in zip(array.numblocks, block, strict=False)))
