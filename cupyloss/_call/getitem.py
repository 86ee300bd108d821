"""Take one call of `getitem_backward` from its arguments to its result."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call.classes import Sizes
from cupyloss._call.index import split
from cupyloss._call.library import describe, library_of
from cupyloss._call.mask import positions
from cupyloss._call.scatters import Scatters, raise_bad_index, scatters_of
from cupyloss._core import dtypes, options
from cupyloss._core.buffers import check_writable
from cupyloss._core.layout import Shape
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem, name_of
from cupyloss._core.selection import ONE_ARRAY, Item, without_numbers
from cupyloss._cpu import scatter as cpu
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import RUNTIMES, Runtime

_LEADER = name_of(SOURCE)


class Call(NamedTuple):
    grad_output: Array
    shape: Any
    selector: Any
    out: Array
    accumulate: bool
    deterministic: bool
    workspace: Array
    check: bool


def evaluate(call: Call) -> Array:
    source, runtime = _locate(call)
    if runtime is None:
        return _evaluate_on_cpu(call, source)
    if source.data.device_id != runtime.current_device():
        with runtime.on_device(source.data.device_id):
            return evaluate(call)

    own, index, out = type(source), call.selector, call.out
    is_plain = type(call.grad_output) is type(index) is own and index.dtype.kind != "b"
    if is_plain and call.workspace is None and (out is None or type(out) is own):
        operands = {SOURCE: source} if out is None else {SOURCE: source, TARGET: out}
        operands[FIRST_INDEX] = index
        waits = options.checking(call.check) and not runtime.is_capturing()
        scatters, sizes = _find(call, operands, ONE_ARRAY, runtime, waits=waits)
        return _run(scatters, sizes, list(operands.values()), runtime)

    operands, pattern, indices = _gather(call, source, runtime)
    waits = _put_indices(call, operands, indices, runtime) and not runtime.is_capturing()
    scatters, sizes = _find(call, operands, pattern, runtime, waits=waits)
    for which, index in enumerate(indices):
        if isinstance(index, np.ndarray) and index.dtype.kind != "b":
            scatters.problems[sizes].selection.check_values(which, index)
    try:
        return _run(scatters, sizes, list(operands.values()), runtime)
    finally:
        items = call.selector if isinstance(call.selector, tuple) else (call.selector,)
        written = (call.out, call.workspace)
        arguments, views = (call.grad_output, *written, *items), (*operands.values(), *indices)
        dlpack.give_back(runtime, arguments, views, written)


@contextmanager
def examine(call: Call) -> Iterator[tuple[ScatterProblem, Runtime | None, bool]]:
    """Check a call without running it, and make its GPU current. Say too if it would wait."""
    source, runtime = _locate(call)
    with runtime.on_device(source.data.device_id) if runtime else nullcontext():
        operands, pattern, indices = _gather(call, source, runtime)
        waits = _put_indices(call, operands, indices, runtime)
        scatters, sizes = _find(call, operands, pattern, runtime)
        problem = scatters.problem(sizes)
        yield problem, runtime, waits and problem.entry_count > 0


def _run(scatters: Scatters, sizes: Sizes, arrays: list[Array], runtime: Runtime) -> Array:
    """The index arrays come last."""
    call, result = scatters.prepared[sizes]
    try:
        return call.run([*arrays, result[0](*result[1])] if result else arrays)
    except IndexError as error:
        indices = arrays[len(arrays) + FIRST_INDEX - call.slots.count :]
        raise_bad_index(error, scatters.problems[sizes], indices, runtime)


def _locate(call: Call) -> tuple[Array, Runtime | None]:
    """Return `grad_output` as an array, and the runtime of its GPU."""
    source = call.grad_output
    if runtime := RUNTIMES.get(type(source)):
        return source, runtime
    if type(source) in (int, float) and call.out is not None:
        # As in add.at(a, index, 1), a bare number takes after the array that it is added to.
        out, runtime = _arrays.as_array("out", call.out)
        source = np.asarray(source, dtypes.floating(dtypes.native(out.dtype)))
        with runtime.on_device(out.data.device_id) if runtime else nullcontext():
            source = _arrays.upload(_LEADER, source, runtime)
    return _arrays.as_array(_LEADER, source)


def _gather(
    call: Call, source: Array, runtime: Runtime | None
) -> tuple[dict[int, Array], tuple[Item, ...], list[Array]]:
    """The index arrays come last and apart, as they may be masks, or still on the host."""
    operands = {SOURCE: source}
    for slot, array in ((TARGET, call.out), (SCRATCH, call.workspace)):
        if array is not None:
            operands[slot] = _arrays.place_writable(name_of(slot), array, runtime, _LEADER)
            if runtime is None:
                check_writable(name_of(slot), operands[slot])
    return operands, *split(call.selector, runtime)


def _put_indices(
    call: Call, operands: dict[int, Array], indices: Sequence[Array], runtime: Runtime | None
) -> bool:
    """Give each index array its slot, on the side of the call. Return whether the GPU checks them.

    A mask becomes its positions, none of which can be wrong.
    """
    is_on_gpu = False
    for slot, index in enumerate(indices, FIRST_INDEX):
        if index.dtype.kind == "b":
            index = positions(index, runtime)
        elif type(index) is not np.ndarray:
            is_on_gpu = True
        operands[slot] = _arrays.upload("index", index, runtime)
    return options.checking(call.check) and is_on_gpu


def _find(
    call: Call,
    operands: dict[int, Array],
    pattern: tuple[Item, ...],
    runtime: Runtime | None,
    *,
    waits: bool = False,
) -> tuple[Scatters, Sizes]:
    shape, accumulate, deterministic = (
        checked_shape(call.shape),
        call.accumulate,
        call.deterministic,
    )
    if type(accumulate) is not bool or type(deterministic) is not bool:
        accumulate = options.flag("accumulate", accumulate)
        deterministic = options.flag("deterministic", deterministic)
    (pattern, numbers), described = without_numbers(pattern), describe(operands, runtime)
    assert described
    form = (pattern, len(shape), accumulate, deterministic, waits)
    return scatters_of(form, described[0], library_of(runtime)), (shape, numbers, *described[1])


def checked_shape(shape: Any) -> Shape:
    if type(shape) is tuple:
        for length in shape:
            if type(length) is not int or length < 0:
                break
        else:
            return shape
    try:
        lengths = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        got = "an array: pass its .shape" if hasattr(shape, "shape") else repr(shape)
        raise TypeError(f"shape must be a tuple of integers, got {got}") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"shape must have no negative lengths, got {lengths}")
    return lengths


def _evaluate_on_cpu(call: Call, source: Array) -> Array:
    operands, pattern, indices = _gather(call, source, None)
    if len(indices) == 1 and indices[0].dtype.kind == "b":
        # A lone mask is read in blocks, so only the number of its positions is needed here.
        _put_indices(call, operands, [np.broadcast_to(0, int(np.count_nonzero(indices[0])))], None)
    else:
        _put_indices(call, operands, indices, None)
        indices = [array for slot, array in operands.items() if slot >= FIRST_INDEX]
    scatters, sizes = _find(call, operands, pattern, None)
    problem = scatters.problems[sizes]
    if problem.overlap:
        problem.overlap.on_host(operands)
    if not problem.has_unique_keys:
        for which, index in enumerate(indices):
            problem.selection.check_values(which, index)
    return cpu.run(problem, source, indices, operands.get(TARGET))
