"""Take one call of a loss from its arguments to its results.

Everything that depends on layouts alone is done once, in `Problem` and `GpuCall`, and cached.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cupyloss import _arrays, _dlpack, _options, _shortcuts
from cupyloss._cache import PLANS, remember
from cupyloss._cpu import direct
from cupyloss._cpu import losses as cpu
from cupyloss._gpu_call import GpuCall, Operands
from cupyloss._planners import losses as planner
from cupyloss._planners.builder import numbers_format
from cupyloss._problem import Problem
from cupyloss._request import Request, take_apart
from cupyloss._runtime import RUNTIMES, Runtime
from cupyloss._spec import DIVISOR, LABELS, SAMPLE_WEIGHT, UPSTREAM, WORKSPACE, Array, Call
from cupyloss._values import check_values


class Scalars(NamedTuple):
    """The factors that were given as numbers on the host, multiplied together."""

    value: float = 1.0
    upstream: float = 1.0
    masks_all: bool = False


_NO_SCALARS = Scalars()


def evaluate(
    request: Request, call: Call, grad_output: Array = None, trail: _shortcuts.Trail | None = None
) -> Any:
    """Run a call. With a `trail`, leave a shortcut for the next one like it."""
    first, runtime = _arrays.as_array(request.spec.leader, call.arrays[0])
    given, scalars = _collect(request, call, grad_output)
    if runtime is None:
        return _evaluate_on_cpu(request, call, _place(request, first, given, None), scalars, trail)
    if first.data.device_id != runtime.current_device():
        with runtime.on_device(first.data.device_id):
            return evaluate(request, call, grad_output)

    head = (runtime, *_key_head(request, call, scalars))
    operands = placed = given
    if (key := _arrays.device_key(head, given, runtime)) is None:
        placed = _place(request, first, given, runtime)
        operands = _upload(request, placed, runtime)
        key = _arrays.device_key(head, operands, runtime)
    problem, prepared = PLANS.get(key) or remember(
        key, _prepare(request, call, operands, scalars, runtime)
    )
    scale = scalars.value * _divide(1.0, problem.count)
    numbers = (scale, scale * scalars.upstream, *call.settings.numbers)
    may_wait = _options.checking(call.check)
    if may_wait or operands is not given:
        _check_values(problem, placed, runtime, may_wait=may_wait)
    elif trail:
        _shortcuts.leave(trail, prepared.run, list(operands.values()), numbers)
    results = prepared.run(list(operands.values()), numbers)
    if operands is not given:
        written = map(given.get, (*request.results, WORKSPACE))
        _dlpack.give_back(runtime, given.values(), operands.values(), written)
    return results


@contextmanager
def examine(
    request: Request, call: Call, grad_output: Array = None
) -> Iterator[tuple[Problem, Runtime | None]]:
    """Check a call without running it, and make its GPU current."""
    first, runtime = _arrays.as_array(request.spec.leader, call.arrays[0])
    with runtime.on_device(first.data.device_id) if runtime else nullcontext():
        given, scalars = _collect(request, call, grad_output)
        operands = _upload(request, _place(request, first, given, runtime), runtime)
        yield _problem(request, call, operands, scalars, runtime), runtime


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
        scalars = Scalars(_divide(weight, divisor), upstream, weight == 0)
    if out is not None:
        take_apart(request.structure, out, operands)
    if workspace is not None:
        operands[WORKSPACE] = workspace
    return operands, scalars


def _place(
    request: Request, first: Array, given: dict[int, Array], runtime: Runtime | None
) -> dict[int, Array]:
    """Make arrays of what is `given`: on the side of the `first` input, or ready to upload."""
    spec, placed = request.spec, {}
    for slot, value in (given | {spec.slots[0]: first}).items():
        name = spec.names[slot]
        if slot == WORKSPACE or slot in request.results:
            placed[slot] = _arrays.place_writable(name, value, runtime, spec.leader)
        elif runtime is None and type(value) is np.ndarray:
            placed[slot] = value
        else:
            is_small = slot == LABELS or slot in spec.optional
            placed[slot] = _arrays.place(name, value, runtime, spec.leader, may_upload=is_small)
    return placed


def _upload(
    request: Request, placed: dict[int, Array], runtime: Runtime | None
) -> dict[int, Array]:
    return {s: _arrays.upload(request.spec.names[s], a, runtime) for s, a in placed.items()}


def _check_values(
    problem: Problem, placed: dict[int, Array], runtime: Runtime, *, may_wait: bool
) -> None:
    """Check the labels and targets that are on the host, and if the call `may_wait`, all."""

    def on_host(slot: int) -> Array:
        array = placed.get(slot)
        return runtime.download(array) if isinstance(array, runtime.array_type) else array

    for slot in problem.spec.checked:
        if isinstance(placed[slot], np.ndarray) or (may_wait and not runtime.is_capturing()):
            check_values(problem, slot, on_host(slot), partial(on_host, SAMPLE_WEIGHT))


def _key_head(request: Request, call: Call, scalars: Scalars) -> tuple[object, ...]:
    """All that a `Problem` depends on, besides the layouts."""
    return request, call.settings.variant, call.reduction, call.divisor is None, scalars.masks_all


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
    request: Request,
    call: Call,
    operands: dict[int, Array],
    scalars: Scalars,
    runtime: Runtime | None,
) -> Problem:
    layouts = _arrays.layouts_of(operands, request.spec.names, request.spec.leader, runtime)
    variant, has_divisor = call.settings.variant, call.divisor is not None
    problem = Problem(request, variant, call.reduction, has_divisor, scalars.masks_all, layouts)
    if WORKSPACE in layouts:
        _arrays.check_workspace(layouts[WORKSPACE], workspace_nbytes(problem, runtime))
    return problem


def workspace_nbytes(problem: Problem, runtime: Runtime | None) -> int:
    return planner.workspace_bound(problem).caller_nbytes if runtime else 0


def _prepare(
    request: Request, call: Call, operands: dict[int, Array], scalars: Scalars, runtime: Runtime
) -> tuple[Problem, GpuCall]:
    problem = _problem(request, call, operands, scalars, runtime)
    options = len(call.settings.numbers)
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
    request: Request, call: Call, operands: dict[int, Array], scalars: Scalars
) -> tuple[Problem, direct.Run | None]:
    problem = _problem(request, call, operands, scalars, None)
    is_native = all(array.dtype.isnative for array in operands.values())
    return problem, direct.prepare(problem, list(operands)) if is_native else None


def _evaluate_on_cpu(
    request: Request,
    call: Call,
    operands: dict[int, Array],
    scalars: Scalars,
    trail: _shortcuts.Trail | None,
) -> Any:
    _options.checking(call.check)
    key = (*_key_head(request, call, scalars), *_arrays.host_key(operands))
    problem, quick = PLANS.get(key) or remember(
        key, _prepare_on_cpu(request, call, operands, scalars)
    )
    scale = _divide(scalars.value, problem.count)
    if quick and trail:
        _shortcuts.leave(trail, quick, list(operands.values()), (scale, *call.settings.numbers))
    overwritten: list[int] = []
    if problem.overlap:
        addresses = {slot: _arrays.host_address(array) for slot, array in operands.items()}
        overwritten = problem.overlap(addresses)
    cpu.run(problem, operands, overwritten, call.settings.numbers, scale, scalars.upstream)
    return request.assemble(operands)
