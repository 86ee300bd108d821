"""The sparse gradient of ``x[index]``: the rows that occur, and the sum for each."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call.cache import PLANS, remember
from cupyloss._call.classes import BySize, Sizes
from cupyloss._call.getitem import checked_shape
from cupyloss._call.index import split
from cupyloss._call.library import NUMPY, Kind, Library, describe, library_of
from cupyloss._call.scatters import Scatters, raise_bad_index
from cupyloss._core.layout import DType, Layout, Shape
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SOURCE, ScatterProblem, name_of
from cupyloss._core.selection import ONE_ARRAY
from cupyloss._core.workspace import align
from cupyloss._cpu import scatter as cpu
from cupyloss._gpu import dlpack
from cupyloss._gpu.launcher import Program
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.scatter import sparse as planner

_ROWS_PER_ENTRY = 4
_ROWS, _ADDRESSES = np.dtype(np.int64), Struct("4Q")


class Arrays(NamedTuple):
    """How a library makes arrays on the GPU, and waits for its stream."""

    new: Callable[[Shape, DType], Array]
    address: Callable[[Array], int]
    mark: Callable[[], Callable[[], object]]
    """Returns a function that waits for the launches so far."""
    stream: int | None = None


class Prepared(NamedTuple):
    runtime: Runtime
    stages: list[Program]
    """There are none if there is no entry."""
    workspace_words: int
    entries: int
    table: Layout

    def run(self, arrays: Arrays, source: Array, index: Array) -> tuple[Array, Array]:
        (runtime, stages, words, entries, table), (new, address, mark, stream) = self, arrays
        # Entries that are out of range count as one more key.
        most = min(entries, table.shape[0] + 1)
        rows = new((most,), _ROWS)
        if not stages:
            return rows, new((0, *table.shape[1:]), table.dtype)
        workspace, flag = new((words,), _ROWS), runtime.flag()
        others = align(address(workspace)), address(index)

        def sums(count: int) -> Array:
            values = new((count, *table.shape[1:]), table.dtype)
            stages[1](_ADDRESSES.pack(address(source), address(values), *others), stream)
            return values

        flag.lower()
        stages[0](_ADDRESSES.pack(flag.address, address(rows), *others), stream)
        wait = mark()
        # Where a row for every entry is still far less than the table, the GPU need not idle.
        values = sums(most) if _ROWS_PER_ENTRY * entries <= table.shape[0] else None
        wait()
        if not (count := flag.word):
            raise IndexError("index is out of range")
        return rows[:count], sums(count) if values is None else values[:count]


def prepared(kinds: tuple[Kind, ...], library: Library, sizes: Sizes) -> Prepared:
    """The `sizes` are those of `Scatters`."""
    if (by_size := PLANS.get(key := (prepared, kinds, library, len(sizes[0])))) is None:
        by_size = remember(PLANS, key, BySize(partial(_prepare, kinds, library)))
    found: Prepared = by_size[sizes]
    return found


def _problem(kinds: tuple[Kind, ...], library: Library, sizes: Sizes) -> ScatterProblem:
    return Scatters((ONE_ARRAY, len(sizes[0]), False, True, False), kinds, library).problem(sizes)


def _prepare(kinds: tuple[Kind, ...], library: Library, sizes: Sizes) -> Prepared:
    problem, runtime = _problem(kinds, library, sizes), library.runtime
    assert runtime
    if not problem.entry_count:
        return Prepared(runtime, [], 0, 0, problem.target)
    with runtime.made_current(library.device):
        plan = planner.plan(problem, runtime.device(library.device))
        stages = list(map(runtime.load, plan.stages()))
    words = plan.workspace.caller_nbytes // _ROWS.itemsize + 1
    return Prepared(runtime, stages, words, problem.entry_count, problem.target)


def evaluate(grad_output: Array, shape: Any, selector: Any) -> tuple[Array, Array]:
    if _arrays.is_dask(grad_output):
        raise TypeError(
            "grad_output is a Dask array, and a sparse gradient must count its rows at once: "
            "compute it first, or call getitem_backward itself"
        )
    source, runtime = _arrays.as_array(name_of(SOURCE), grad_output)
    if runtime and source.data.device_id != runtime.current_device():
        with runtime.on_device(source.data.device_id):
            return evaluate(grad_output, shape, selector)
    pattern, indices = split(selector, runtime)
    if pattern != ONE_ARRAY:
        raise TypeError(
            "index must be one array of integers, along the first axis: for any other index, "
            "call getitem_backward itself"
        )
    index = _arrays.upload("index", indices[0], runtime)
    described = describe({SOURCE: source, FIRST_INDEX: index}, runtime)
    assert described
    kinds, sizes = described[0], (checked_shape(shape), (), *described[1])
    if runtime is None:
        problem = _problem(kinds, NUMPY, sizes)
        problem.selection.check_values(0, index)
        return cpu.sparse(problem, source, index)
    if runtime.is_capturing():
        raise TypeError("a sparse gradient waits for the count of its rows, which a graph cannot")
    library = library_of(runtime)
    try:
        return prepared(kinds, library, sizes).run(_arrays_of(runtime), source, index)
    except IndexError as error:
        raise_bad_index(error, _problem(kinds, library, sizes), [index], runtime)
    finally:
        if source is not grad_output or index is not selector:
            item = selector[0] if isinstance(selector, tuple) else selector
            dlpack.give_back(runtime, (grad_output, item), (source, index), ())


@cache
def _arrays_of(runtime: Runtime) -> Arrays:
    def mark() -> Callable[[], object]:
        (flag := runtime.flag()).mark_launched()
        return flag.is_raised

    return Arrays(runtime.array_type, attrgetter("data.ptr"), mark)
