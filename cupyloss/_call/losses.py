"""Take one call of a loss on NumPy or CuPy arrays from its arguments to its results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call import shortcuts
from cupyloss._call.classes import Sizes
from cupyloss._call.library import describe, library_of
from cupyloss._call.numbers import as_number, numbers_of
from cupyloss._call.prepared import Calls, calls_of
from cupyloss._core import options
from cupyloss._core.operands import Array, Direction
from cupyloss._core.problem import Form, Problem
from cupyloss._core.request import Request, take_apart
from cupyloss._core.results import checked_dtype
from cupyloss._core.slots import DIVISOR, SAMPLE_WEIGHT, UPSTREAM, WORKSPACE
from cupyloss._core.spec import Call
from cupyloss._core.values import check_values
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import Runtime


def evaluate(
    request: Request, call: Call, grad_output: Array = None, lookup: shortcuts.Lookup | None = None
) -> Any:
    """Run a call. Given the `lookup` that found no shortcut, leave one for the next."""
    first, runtime = _arrays.as_array(request.spec.leader, call.arrays[0])
    if runtime and first.data.device_id != runtime.current_device():
        with runtime.on_device(first.data.device_id):
            return evaluate(request, call, grad_output)
    form, given = collect(request, call, grad_output)
    may_wait, numbers = options.checking(call.check), numbers_of(call, grad_output)

    as_written = lookup and not (runtime and may_wait) and _in_order(given, lookup[1])
    operands = placed = given = as_written or given
    is_plain = runtime or all(type(array) is np.ndarray for array in given.values())
    if not (is_plain and (found := _find(form, given, runtime))):
        placed = _place(request, first, given, runtime)
        operands = _upload(request, placed, runtime)
        found = _find(form, operands, runtime)
    assert found
    calls, sizes = found
    prepared = calls.prepared[sizes]
    if lookup and as_written:
        shortcuts.leave(lookup[0], calls)
    is_masked = not numbers.upstream and request.method == "backward"
    if runtime and (may_wait or operands is not given) and not is_masked:
        _check_values(calls.problems[sizes], placed, runtime, may_wait=may_wait)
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
        form, given = collect(request, call, grad_output)
        operands = _upload(request, _place(request, first, given, runtime), runtime)
        found = _find(form, operands, runtime)
        assert found
        yield found[0].problem(found[1]), runtime


def _find(
    form: Form, operands: dict[int, Array], runtime: Runtime | None
) -> tuple[Calls, Sizes] | None:
    """Return None if some operand has yet to be placed."""
    if (described := describe(operands, runtime)) is None:
        return None
    return calls_of(form, described[0], library_of(runtime)), described[1]


def _in_order(operands: dict[int, Array], arrays: list[Array]) -> dict[int, Array] | None:
    """Return the operands in the order of `arrays`, if each is one of those, and only once."""
    slot_of = {id(array): slot for slot, array in operands.items()}
    if len(slot_of) == len(operands) == len(arrays) and slot_of.keys() == set(map(id, arrays)):
        return {slot_of[id(array)]: array for array in arrays}
    return None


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


def collect(request: Request, call: Call, grad_output: Array) -> tuple[Form, dict[int, Array]]:
    """Return a call's form, and what it gave for each slot that a kernel has to read or write."""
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
    for slot, factor in ((SAMPLE_WEIGHT, weight), (DIVISOR, divisor), (UPSTREAM, grad_output)):
        if as_number(factor) is None:
            operands[slot] = factor
    if out is not None:
        take_apart(request.structure, out, operands)
    if workspace is not None:
        operands[WORKSPACE] = workspace
    variant, numbers, masks_all = *settings, as_number(weight) == 0
    dtype, has_divisor = checked_dtype(dtype), call.divisor is not None
    form = Form(request, variant, len(numbers), reduction, dtype, has_divisor, masks_all)
    return form, operands


def _place(
    request: Request, first: Array, given: dict[int, Array], runtime: Runtime | None
) -> dict[int, Array]:
    """Make arrays of what is `given`: on the side of the `first` input, or ready to upload."""
    spec, placed = request.spec, {}
    for slot, value in (given | {spec.slots[0]: first}).items():
        name = request.names[slot]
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
    return {s: _arrays.upload(request.names[s], a, runtime) for s, a in placed.items()}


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
