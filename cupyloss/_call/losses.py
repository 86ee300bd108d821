"""Take one call of a loss from its arguments to its results.

Everything that depends on layouts alone is done once, in `Problem` and `GpuCall`, and cached.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call import shortcuts
from cupyloss._call.cache import PLANS, remember
from cupyloss._core import options
from cupyloss._core.buffers import check_workspace
from cupyloss._core.operands import Array, Direction
from cupyloss._core.problem import Form, Problem, problem_type
from cupyloss._core.request import Request, take_apart
from cupyloss._core.results import checked_dtype
from cupyloss._core.slots import DIVISOR, SAMPLE_WEIGHT, UPSTREAM, WORKSPACE
from cupyloss._core.spec import Call
from cupyloss._core.values import check_values
from cupyloss._cpu.losses import CpuCall
from cupyloss._gpu import dlpack
from cupyloss._gpu.call import GpuCall, Operands
from cupyloss._gpu.runtime import RUNTIMES, Runtime
from cupyloss._plan import losses as planner
from cupyloss._plan.builder import numbers_format


class Scalars(NamedTuple):
    """The factors that were given as numbers on the host, multiplied together."""

    value: float = 1.0
    upstream: float = 1.0

    def numbers(self, problem: Problem, call: Call) -> tuple[float, ...]:
        """All that follows the addresses among a kernel's arguments."""
        scale = self.value * _divide(1.0, problem.count)
        return (scale, scale * self.upstream, *call.settings.numbers)


_NO_SCALARS = Scalars()


def evaluate(
    request: Request, call: Call, grad_output: Array = None, lookup: shortcuts.Lookup | None = None
) -> Any:
    """Run a call. Given the `lookup` that found no shortcut, leave one for the next."""
    first, runtime = _arrays.as_array(request.spec.leader, call.arrays[0])
    if runtime and first.data.device_id != runtime.current_device():
        with runtime.on_device(first.data.device_id):
            return evaluate(request, call, grad_output)
    form, given, scalars = collect(request, call, grad_output)
    may_wait = options.checking(call.check)

    operands = placed = given
    if (key := _arrays.key_of((runtime, form), given, runtime)) is None:
        placed = _place(request, first, given, runtime)
        operands = _upload(request, placed, runtime)
        key = _arrays.key_of((runtime, form), operands, runtime)
    problem, prepared = PLANS.get(key) or remember(key, _prepare(form, operands, runtime))
    numbers = scalars.numbers(problem, call)
    if runtime and (may_wait or operands is not given):
        _check_values(problem, placed, runtime, may_wait=may_wait)
    elif lookup:
        shortcuts.leave(lookup, prepared.run, list(operands.values()), numbers)
    results = prepared.run(list(operands.values()), numbers)
    if runtime and operands is not given:
        written = map(given.get, (*request.results, WORKSPACE))
        dlpack.give_back(runtime, given.values(), operands.values(), written)
    return results


@contextmanager
def examine(
    request: Request, call: Call, grad_output: Array = None
) -> Iterator[tuple[Problem, Runtime | None]]:
    """Check a call without running it, and make its GPU current."""
    first, runtime = _arrays.as_array(request.spec.leader, call.arrays[0])
    with runtime.on_device(first.data.device_id) if runtime else nullcontext():
        form, given, _ = collect(request, call, grad_output)
        operands = _upload(request, _place(request, first, given, runtime), runtime)
        yield _problem(form, operands, runtime), runtime


def workspace_nbytes(problem: Problem, runtime: Runtime | None) -> int:
    return planner.workspace_bound(problem).caller_nbytes if runtime else 0


def upstreams(request: Request, grad_output: Any) -> dict[int, Array]:
    """Return the upstream gradient of each result, by slot."""
    slots = request.spec.upstreams
    if len(slots) == 1 or grad_output is None:
        return dict.fromkeys(slots, grad_output)
    if not isinstance(grad_output, tuple | list) or len(grad_output) != len(slots):
        raise TypeError(
            f"grad_output must be a tuple of {len(slots)}, with an array or a number for each "
            f"result of {request.spec.name}"
        )
    return dict(zip(slots, grad_output, strict=True))


def collect(
    request: Request, call: Call, grad_output: Array
) -> tuple[Form, dict[int, Array], Scalars]:
    """Return a call's form, what it gave for each slot, and the factors that it gave as numbers."""
    arrays, settings, reduction, weight, divisor, out, workspace, _, dtype = call
    if type(reduction) is not str or reduction not in options.REDUCTIONS:
        options.check_reduction(reduction)
    operands = {}
    for slot, array in zip(request.spec.slots, arrays):  # noqa: B905 (strict is slow)
        if array is not None or slot not in request.spec.optional:
            operands[slot] = array
    if grad_output is not None and len(request.spec.upstreams) > 1:
        # There is one scale for all results, so each number becomes an array.
        operands |= upstreams(request, grad_output)
        grad_output = None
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
    variant, numbers = settings
    dtype, has_divisor = checked_dtype(dtype), call.divisor is not None
    form = Form(request, variant, len(numbers), reduction, dtype, has_divisor, weight == 0)
    return form, operands, scalars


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
            is_small = slot in spec.slots_with(Direction.CONSTANT)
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

    for slot in problem.checked:
        if isinstance(placed[slot], np.ndarray) or (may_wait and not runtime.is_capturing()):
            check_values(problem, slot, on_host)


def _number_or_operand(slot: int, value: Array, operands: dict[int, Array]) -> float:
    if value is None:
        return 1.0
    if type(value) is not float and type(value) not in RUNTIMES:
        value = options.plain(value)
    if isinstance(value, float | int):
        return float(value)
    operands[slot] = value
    return 1.0


def _divide(a: float, b: float) -> float:
    """Divide as the device does, where a zero divisor is no exception."""
    return a / b if b else a * math.copysign(math.inf, b)


def _problem(form: Form, operands: dict[int, Array], runtime: Runtime | None) -> Problem:
    spec = form.request.spec
    layouts = _arrays.layouts_of(operands, spec.names, spec.leader, runtime)
    problem = problem_type(spec.functor)(form, layouts)
    if WORKSPACE in layouts:
        check_workspace(layouts[WORKSPACE], workspace_nbytes(problem, runtime))
    return problem


def _prepare(
    form: Form, operands: dict[int, Array], runtime: Runtime | None
) -> tuple[Problem, GpuCall | CpuCall]:
    problem = _problem(form, operands, runtime)
    if runtime is None:
        return problem, CpuCall(problem, tuple(operands))
    plan = planner.plan(problem, runtime.device(runtime.current_device()))
    described = Operands(
        slots=problem.spec.slot_count,
        numbers=numbers_format(problem),
        given=tuple(operands),
        fresh={slot: problem.layouts[slot] for slot in problem.fresh},
        workspace=WORKSPACE,
        returned=form.request.structure,
        overlap=problem.overlap,
        rereads_inputs=problem.rereads_inputs,
    )
    return problem, GpuCall(runtime, plan, described)
