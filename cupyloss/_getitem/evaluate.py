"""Take one call of `getitem_backward` from its arguments to its result."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cupyloss import _arrays, _dtypes, _options, _shortcuts
from cupyloss._cache import PLANS, remember
from cupyloss._cpu import scatter as cpu
from cupyloss._getitem.index import Item, split
from cupyloss._getitem.problem import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem, name_of
from cupyloss._gpu_call import GpuCall, Operands
from cupyloss._launcher import Program
from cupyloss._layout import Layout, Shape
from cupyloss._planners import mask as mask_planner
from cupyloss._planners import scatter as planner
from cupyloss._runtime import RUNTIMES, Runtime
from cupyloss._spec import Array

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


Signature = tuple[Shape, tuple[Item, ...], bool, bool]
"""What shapes a call besides its arrays: shape, index pattern, accumulate and deterministic."""


def evaluate(call: Call, trail: _shortcuts.Trail | None = None) -> Array:
    """Run a call. With a `trail`, leave a shortcut for the next one like it."""
    source = call.grad_output
    runtime = RUNTIMES.get(type(source))
    if runtime is None:
        call, runtime = _locate(call)
        if runtime is None:
            return _evaluate_on_cpu(call)
        source = call.grad_output
    if source.data.device_id != runtime.current_device():
        with runtime.on_device(source.data.device_id):
            return evaluate(call)

    signature, operands = _gather(call, runtime)
    key = _arrays.device_key((runtime, signature), operands, runtime)
    problem, prepared = PLANS.get(key) or remember(key, _prepare(signature, operands, runtime))
    if _options.checking(call.check):
        for which in range(len(problem.indices)):
            problem.selection.check_values(which, runtime.download(operands[FIRST_INDEX + which]))
    elif trail:
        _shortcuts.leave(trail, prepared.run, list(operands.values()))
    return prepared.run(list(operands.values()))


@contextmanager
def examine(call: Call) -> Iterator[tuple[ScatterProblem, Runtime | None]]:
    """Check a call without running it, and make its GPU current."""
    call, runtime = _locate(call)
    with runtime.on_device(call.grad_output.data.device_id) if runtime else nullcontext():
        yield _problem(*_gather(call, runtime), runtime), runtime


def workspace_nbytes(
    problem: ScatterProblem, runtime: Runtime | None, *, least: bool = False
) -> int:
    if runtime is None:
        return 0
    device = runtime.device(runtime.current_device())
    return planner.workspace_bound(problem, device, least=least).caller_nbytes


def _locate(call: Call) -> tuple[Call, Runtime | None]:
    source = call.grad_output
    if type(source) in (int, float) and call.out is not None:
        # As in add.at(a, index, 1), a bare number takes after the array that it is added to.
        out, runtime = _arrays.as_array("out", call.out)
        source = np.asarray(source, _dtypes.floating(_dtypes.native(out.dtype)))
        with runtime.on_device(out.data.device_id) if runtime else nullcontext():
            source = runtime.upload(source) if runtime else source
    source, runtime = _arrays.as_array(_LEADER, source)
    return call._replace(grad_output=source), runtime


def _gather(call: Call, runtime: Runtime | None) -> tuple[Signature, dict[int, Array]]:
    shape = _checked_shape(call.shape)
    accumulate, deterministic = call.accumulate, call.deterministic
    if type(accumulate) is not bool or type(deterministic) is not bool:
        accumulate = _options.flag("accumulate", accumulate)
        deterministic = _options.flag("deterministic", deterministic)
    ready = runtime and runtime.array_type
    operands = {SOURCE: call.grad_output}
    if not (call.out is call.workspace is None):
        for slot, array in ((TARGET, call.out), (SCRATCH, call.workspace)):
            if type(array) is ready:
                operands[slot] = array
            elif array is not None:
                operands[slot] = _arrays.place_writable(name_of(slot), array, runtime, _LEADER)
    pattern, arrays = split(call.selector, runtime)
    for slot, array in enumerate(arrays, FIRST_INDEX):
        if array.dtype.kind == "b":
            array = _positions(array, runtime)
        if type(array) is not ready:
            array = _arrays.place("index", array, runtime, _LEADER, upload=True)
        operands[slot] = array
    return (shape, pattern, accumulate, deterministic), operands


def _checked_shape(shape: Any) -> Shape:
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


def _positions(mask: Array, runtime: Runtime | None) -> Array:
    """The flat positions at which `mask` is set. On the GPU this waits for their number."""
    if runtime is None or isinstance(mask, np.ndarray):
        return np.flatnonzero(mask)
    if not mask.size:
        return np.empty(0, np.int64)
    device_id = runtime.current_device()
    _arrays.check_same_device("index", mask, _LEADER, device_id)
    layout = Layout.of(mask, mask.data.ptr)
    key = (runtime, device_id, layout)
    tiles, count, write = PLANS.get(key) or remember(key, _prepare_mask(layout, runtime))
    counts = runtime.array_type((tiles,), np.int64)
    count(mask_planner.ARGUMENTS.pack(mask.data.ptr, counts.data.ptr, 0))
    ends = np.cumsum(runtime.download(counts))
    starts = runtime.upload(np.concatenate([[0], ends[:-1]]))
    positions = runtime.array_type((int(ends[-1]),), np.int64)
    addresses = (mask.data.ptr, starts.data.ptr, positions.data.ptr)
    write(mask_planner.ARGUMENTS.pack(*addresses))
    return positions


def _prepare_mask(layout: Layout, runtime: Runtime) -> tuple[int, Program, Program]:
    tiles, counting, writing = mask_planner.plans(layout, runtime.device(runtime.current_device()))
    return tiles, runtime.load(counting), runtime.load(writing)


def _problem(
    signature: Signature, operands: dict[int, Array], runtime: Runtime | None
) -> ScatterProblem:
    names = {slot: name_of(slot) for slot in operands}
    layouts = _arrays.layouts_of(operands, names, _LEADER, runtime)
    problem = ScatterProblem(*signature, layouts)
    if SCRATCH in layouts:
        least = workspace_nbytes(problem, runtime, least=True)
        _arrays.check_workspace(layouts[SCRATCH], workspace_nbytes(problem, runtime), least)
    return problem


def _evaluate_on_cpu(call: Call) -> Array:
    signature, operands = _gather(call, None)
    _options.checking(call.check)
    key = (*signature, *_arrays.host_key(operands))
    problem = PLANS.get(key) or remember(key, _problem(signature, operands, None))
    if problem.overlap:
        problem.overlap({slot: _arrays.host_address(array) for slot, array in operands.items()})
    indices = [array for slot, array in operands.items() if slot >= FIRST_INDEX]
    for which, index in enumerate(indices):
        problem.selection.check_values(which, index)
    return cpu.run(problem, operands[SOURCE], indices, operands.get(TARGET))


def _prepare(
    signature: Signature, operands: dict[int, Array], runtime: Runtime
) -> tuple[ScatterProblem, GpuCall]:
    problem = _problem(signature, operands, runtime)
    plan = planner.plan(problem, runtime.device(runtime.current_device()))
    described = Operands(
        slots=FIRST_INDEX + len(problem.indices),
        numbers="",
        given=tuple(operands),
        fresh={} if TARGET in operands else {TARGET: problem.target},
        workspace=SCRATCH,
        returned=TARGET,
        overlap=problem.overlap,
    )
    return problem, GpuCall(runtime, plan, described)
