"""Take one call of a loss from its arguments to its results.

Everything that depends on layouts alone is done once, in `Problem` and `GpuCall`, and cached.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cupyloss import _arrays, _options, _shortcuts
from cupyloss._cache import PLANS, remember
from cupyloss._cpu import direct
from cupyloss._cpu import losses as cpu
from cupyloss._gpu_call import GpuCall, Operands
from cupyloss._planners import losses as planner
from cupyloss._planners.builder import numbers_format
from cupyloss._problem import Problem
from cupyloss._request import Request, take_apart
from cupyloss._runtime import RUNTIMES, Runtime
from cupyloss._spec import (
    DIVISOR,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    WORKSPACE,
    Array,
    Call,
)


class Scalars(NamedTuple):
    """The factors that were given as numbers on the host, multiplied together."""

    value: float = 1.0
    upstream: float = 1.0


_NO_SCALARS = Scalars()


def evaluate(
    request: Request, call: Call, grad_output: Array = None, trail: _shortcuts.Trail | None = None
) -> Any:
    """Run a call. With a `trail`, leave a shortcut for the next one like it."""
    arrays, settings, reduction, _, divisor, _, _, check = call
    runtime = RUNTIMES.get(type(arrays[0]))
    if runtime is None:
        call, runtime = _locate(request, call)
        if runtime is None:
            return _evaluate_on_cpu(request, call, grad_output, trail)
    device_id = call.arrays[0].data.device_id
    if device_id != runtime.current_device():
        with runtime.on_device(device_id):
            return evaluate(request, call, grad_output)

    operands, scalars = _collect(request, call, grad_output)
    head = (request, runtime, settings.variant, reduction, divisor is None)
    key = _arrays.device_key(head, operands, runtime)
    if key is None:
        operands = _place(request, operands, runtime)
        key = _arrays.device_key(head, operands, runtime)
    problem, prepared = PLANS.get(key) or remember(key, _prepare(request, call, operands, runtime))
    scale = scalars.value * _divide(1.0, problem.count)
    numbers = (scale, scale * scalars.upstream, *settings.numbers)
    if _options.checking(check):
        if LABELS in operands:
            problem.check_label_values(runtime.download(operands[LABELS]))
    elif trail:
        _shortcuts.leave(trail, prepared.run, list(operands.values()), numbers)
    return prepared.run(list(operands.values()), numbers)


@contextmanager
def examine(
    request: Request, call: Call, grad_output: Array = None
) -> Iterator[tuple[Problem, Runtime | None]]:
    """Check a call without running it, and make its GPU current."""
    call, runtime = _locate(request, call)
    with runtime.on_device(call.arrays[0].data.device_id) if runtime else nullcontext():
        operands = _collect(request, call, grad_output)[0]
        yield _problem(request, call, _place(request, operands, runtime), runtime), runtime


def _locate(request: Request, call: Call) -> tuple[Call, Runtime | None]:
    first, runtime = _arrays.as_array(next(iter(request.spec.inputs)), call.arrays[0])
    if first is not call.arrays[0]:
        call = call._replace(arrays=(first, *call.arrays[1:]))
    return call, runtime


def _collect(request: Request, call: Call, grad_output: Array) -> tuple[dict[int, Array], Scalars]:
    """Return what the call gave for each slot, and the factors that it gave as numbers."""
    arrays, _, reduction, weight, divisor, out, workspace, _ = call
    if type(reduction) is not str or reduction not in _options.REDUCTIONS:
        _options.check_reduction(reduction)
    operands = {}
    for slot, array in zip(request.spec.slots, arrays):  # noqa: B905 (strict is slow)
        if array is not None or slot not in request.spec.optional:
            operands[slot] = array
    scalars = _NO_SCALARS
    if not (weight is divisor is grad_output is None):
        weight = _number_or_operand(SAMPLE_WEIGHT, weight, operands)
        divisor = _number_or_operand(DIVISOR, divisor, operands)
        upstream = _number_or_operand(UPSTREAM, grad_output, operands)
        scalars = Scalars(_divide(weight, divisor), upstream)
    if out is not None:
        take_apart(request.structure, out, operands)
    if workspace is not None:
        operands[WORKSPACE] = workspace
    return operands, scalars


def _place(
    request: Request, operands: dict[int, Array], runtime: Runtime | None
) -> dict[int, Array]:
    """Make arrays of `operands`, all on the side of the first input."""
    spec, placed = request.spec, {}
    leader = spec.names[spec.slots[0]]
    for slot, value in operands.items():
        if slot == WORKSPACE or slot in request.results:
            placed[slot] = _arrays.place_writable(spec.names[slot], value, runtime, leader)
        elif runtime is None and type(value) is np.ndarray:
            placed[slot] = value
        else:
            upload = slot == LABELS or slot in spec.optional
            placed[slot] = _arrays.place(spec.names[slot], value, runtime, leader, upload=upload)
    return placed


def _number_or_operand(slot: int, value: Array, operands: dict[int, Array]) -> float:
    if value is None:
        return 1.0
    if type(value) is not float and type(value) not in RUNTIMES:
        value = _options.plain(value)
    if isinstance(value, float | int):
        return float(value)
    operands[slot] = value
    return 1.0


def _divide(a: float, b: float) -> float:
    """Divide as the device does, where a zero divisor is no exception."""
    return a / b if b else a * math.copysign(math.inf, b)


def _problem(
    request: Request, call: Call, operands: dict[int, Array], runtime: Runtime | None
) -> Problem:
    spec = request.spec
    layouts = _arrays.layouts_of(operands, spec.names, spec.names[spec.slots[0]], runtime)
    variant, has_divisor = call.settings.variant, call.divisor is not None
    problem = Problem(request, variant, call.reduction, has_divisor, layouts)
    if WORKSPACE in layouts:
        _arrays.check_workspace(layouts[WORKSPACE], workspace_nbytes(problem, runtime))
    return problem


def workspace_nbytes(problem: Problem, runtime: Runtime | None) -> int:
    return planner.workspace_bound(problem).caller_nbytes if runtime else 0


def _prepare(
    request: Request, call: Call, operands: dict[int, Array], runtime: Runtime
) -> tuple[Problem, GpuCall]:
    problem, options = _problem(request, call, operands, runtime), len(call.settings.numbers)
    plan = planner.plan(problem, options, runtime.device(runtime.current_device()))
    described = Operands(
        slots=request.spec.slot_count,
        numbers=numbers_format(problem, options),
        given=tuple(operands),
        fresh={slot: problem.layouts[slot] for slot in problem.fresh},
        workspace=WORKSPACE,
        returned=request.structure,
        overlap=problem.overlap,
        rereads_inputs=problem.rereads_inputs,
    )
    return problem, GpuCall(runtime, plan, described)


def _prepare_on_cpu(
    request: Request, call: Call, operands: dict[int, Array]
) -> tuple[Problem, direct.Run | None]:
    problem = _problem(request, call, operands, None)
    is_native = all(array.dtype.isnative for array in operands.values())
    return problem, direct.prepare(problem, list(operands)) if is_native else None


def _evaluate_on_cpu(
    request: Request, call: Call, grad_output: Array, trail: _shortcuts.Trail | None
) -> Any:
    operands, scalars = _collect(request, call, grad_output)
    operands = _place(request, operands, None)
    _options.checking(call.check)
    key = (
        *(request, call.settings.variant, call.reduction, call.divisor is None),
        *_arrays.host_key(operands),
    )
    problem, quick = PLANS.get(key) or remember(key, _prepare_on_cpu(request, call, operands))
    scale = _divide(scalars.value, problem.count)
    if quick and trail:
        _shortcuts.leave(trail, quick, list(operands.values()), (scale, *call.settings.numbers))
    if problem.overlap:
        addresses = {slot: _arrays.host_address(array) for slot, array in operands.items()}
        overwritten = problem.overlap(addresses)
        if problem.rereads_inputs:
            operands.update({slot: operands[slot].copy() for slot in overwritten})
    if LABELS in operands:
        problem.check_label_values(operands[LABELS])
    cpu.run(problem, operands, call.settings.numbers, scale, scalars.upstream)
    return request.assemble(operands)
