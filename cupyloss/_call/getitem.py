"""Take one call of `getitem_backward` from its arguments to its result."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call import shortcuts
from cupyloss._call.cache import PLANS, remember
from cupyloss._call.index import split
from cupyloss._call.mask import positions
from cupyloss._core import dtypes, options
from cupyloss._core.buffers import check_workspace, check_writable
from cupyloss._core.layout import Shape
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem, name_of
from cupyloss._core.selection import Item
from cupyloss._cpu import scatter as cpu
from cupyloss._gpu import dlpack
from cupyloss._gpu.call import GpuCall, Operands
from cupyloss._gpu.index_check import CheckedCall
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.scatter import strategies as planner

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


def evaluate(call: Call, lookup: shortcuts.Lookup | None = None) -> Array:
    """Run a call. Given the `lookup` that found no shortcut, leave one for the next."""
    source, runtime = _locate(call)
    if runtime is None:
        return _evaluate_on_cpu(call, source)
    if source.data.device_id != runtime.current_device():
        with runtime.on_device(source.data.device_id):
            return evaluate(call)

    signature, operands, indices = _gather(call, source, runtime)
    operands |= _upload(indices, runtime)
    key = _arrays.key_of((runtime, signature), operands, runtime)
    problem, plain, checked = PLANS.get(key) or remember(
        key, _prepare(signature, operands, runtime)
    )
    for which, index in enumerate(indices):
        if isinstance(index, np.ndarray) and index.dtype.kind != "b":
            problem.selection.check_values(which, index)
    run = checked.run if _waits(call, problem, indices) else plain.run
    # What the environment alone asks for must not outlast it.
    if lookup and not options.checking():
        shortcuts.leave(lookup, run, list(operands.values()))
    try:
        return run(list(operands.values()))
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
        signature, operands, indices = _gather(call, source, runtime)
        problem = _problem(signature, operands | _upload(indices, runtime), runtime)
        yield problem, runtime, _waits(call, problem, indices)


def _waits(call: Call, problem: ScatterProblem, indices: Sequence[Array]) -> bool:
    """Whether the call checks an index that is on the GPU. A mask holds none that is wrong."""
    is_asked = options.checking(call.check)
    on_gpu = (not isinstance(x, np.ndarray) and x.dtype.kind != "b" for x in indices)
    return is_asked and problem.entry_count > 0 and any(on_gpu)


def workspace_nbytes(
    problem: ScatterProblem, runtime: Runtime | None, *, least: bool = False
) -> int:
    if runtime is None:
        return 0
    device = runtime.device(runtime.current_device())
    return planner.workspace_bound(problem, device, least=least).caller_nbytes


def _locate(call: Call) -> tuple[Array, Runtime | None]:
    """Return `grad_output` as an array, and the runtime of its GPU."""
    source = call.grad_output
    if type(source) in (int, float) and call.out is not None:
        # As in add.at(a, index, 1), a bare number takes after the array that it is added to.
        out, runtime = _arrays.as_array("out", call.out)
        source = np.asarray(source, dtypes.floating(dtypes.native(out.dtype)))
        with runtime.on_device(out.data.device_id) if runtime else nullcontext():
            source = _arrays.upload(_LEADER, source, runtime)
    return _arrays.as_array(_LEADER, source)


def _gather(
    call: Call, source: Array, runtime: Runtime | None
) -> tuple[Signature, dict[int, Array], list[Array]]:
    """The index arrays come last and apart, as they may be masks, or still on the host."""
    shape = _checked_shape(call.shape)
    accumulate, deterministic = call.accumulate, call.deterministic
    if type(accumulate) is not bool or type(deterministic) is not bool:
        accumulate = options.flag("accumulate", accumulate)
        deterministic = options.flag("deterministic", deterministic)
    operands = {SOURCE: source}
    for slot, array in ((TARGET, call.out), (SCRATCH, call.workspace)):
        if array is not None:
            operands[slot] = _arrays.place_writable(name_of(slot), array, runtime, _LEADER)
            if runtime is None:
                check_writable(name_of(slot), operands[slot])
    pattern, indices = split(call.selector, runtime)
    return (shape, pattern, accumulate, deterministic), operands, indices


def _upload(indices: Sequence[Array], runtime: Runtime | None) -> dict[int, Array]:
    """Return the index arrays by slot, on the side of the call, with positions for each mask."""
    integers = (positions(x, runtime) if x.dtype.kind == "b" else x for x in indices)
    return {s: _arrays.upload("index", x, runtime) for s, x in enumerate(integers, FIRST_INDEX)}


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


def _problem(
    signature: Signature, operands: dict[int, Array], runtime: Runtime | None
) -> ScatterProblem:
    names = {slot: name_of(slot) for slot in operands}
    layouts = _arrays.layouts_of(operands, names, _LEADER, runtime)
    problem = ScatterProblem(*signature, layouts)
    if SCRATCH in layouts:
        least = workspace_nbytes(problem, runtime, least=True)
        check_workspace(layouts[SCRATCH], workspace_nbytes(problem, runtime), least)
    return problem


def _evaluate_on_cpu(call: Call, source: Array) -> Array:
    signature, operands, indices = _gather(call, source, None)
    options.checking(call.check)
    if len(indices) == 1 and indices[0].dtype.kind == "b":
        # A lone mask is read in blocks, so only the number of its positions is needed here.
        operands[FIRST_INDEX] = np.broadcast_to(0, int(np.count_nonzero(indices[0])))
    else:
        operands |= _upload(indices, None)
        indices = [array for slot, array in operands.items() if slot >= FIRST_INDEX]
    key = _arrays.key_of(signature, operands, None)
    problem = PLANS.get(key) or remember(key, _problem(signature, operands, None))
    if problem.overlap:
        problem.overlap.on_host(operands)
    if not problem.has_unique_keys:
        for which, index in enumerate(indices):
            problem.selection.check_values(which, index)
    return cpu.run(problem, source, indices, operands.get(TARGET))


def _prepare(
    signature: Signature, operands: dict[int, Array], runtime: Runtime
) -> tuple[ScatterProblem, GpuCall, CheckedCall]:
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
    plain = GpuCall(runtime, plan, described)
    return problem, plain, CheckedCall(runtime, problem, plain.run)
