"""A loss on Dask arrays: one task for each block of whole rows, then trees of sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._call.losses import examine, upstreams
from cupyloss._core import options as _options
from cupyloss._core.operands import Array, Direction
from cupyloss._core.problem import Problem
from cupyloss._core.request import Request
from cupyloss._core.slots import (
    CLASS_WEIGHT,
    DIVISOR,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    VALUE,
    gradient_slot,
)
from cupyloss._core.spec import Call
from cupyloss._dask import chunks as chunking
from cupyloss._dask import means
from cupyloss._gpu import dlpack
from cupyloss._gpu.runtime import runtime_of

Loss = Callable[..., Any]


def evaluate_loss(
    loss: Loss, request: Request, call: Call, arguments: Mapping[str, Any], upstream: Array
) -> Any:
    chunking.refuse_buffers(call.out, call.workspace)
    spec = request.spec
    given = dict(zip(spec.slots, call.arrays, strict=True))
    given |= {SAMPLE_WEIGHT: call.sample_weight, DIVISOR: call.divisor}
    given |= upstreams(request, upstream)
    operands = _arrays_among(given, request)
    problem = _check(request, call, given, operands)
    grid = _Grid(problem, operands)
    arrays, operands = operands, {slot: grid.conform(slot, x) for slot, x in operands.items()}
    if runtime := runtime_of(call.arrays[0]._meta):
        # Dask has queued a copy of each array that was in memory.
        dlpack.give_back(runtime, given.values(), arrays.values())

    options = dict(arguments) | {
        request.names[s]: given[s] for s in spec.upstreams if upstream is not None
    }
    # The caller may change a 0-d array before the result is computed.
    options = {name: _options.plain(value) for name, value in options.items()}
    if problem.reduced:
        # Partial sums must not be rounded to a narrower dtype.
        options["dtype"] = problem.real
    last_divisor = None
    if problem.mean_by_weight:
        weight = operands.get(CLASS_WEIGHT)
        total = means.total_weight(operands[LABELS], weight, problem.ignore_index)
        operands[DIVISOR] = total * problem.count
    elif call.reduction == "mean" and call.divisor is None:
        options["divisor"] = problem.count
    if problem.reduced and DIVISOR in operands and not request.differentiated:
        # If the blocks waited for the divisor, their inputs would pile up in the meantime.
        last_divisor, options["divisor"] = operands.pop(DIVISOR), 1

    blocks = grid.map(loss, operands, options)
    results = {slot: grid.collect(blocks, slot) for slot in request.results}
    if last_divisor is not None:
        results[VALUE] = means.divide(results[VALUE], last_divisor)
    if problem.reduced and VALUE in results:
        results[VALUE] = results[VALUE].astype(problem.value_dtype)
    return request.assemble(results)


def _arrays_among(given: Mapping[int, Any], request: Request) -> dict[int, Array]:
    """Return the arguments that become nodes of the graph. The rest travel as plain options."""
    spec, leader = request.spec, request.spec.leader
    runtime = _arrays.as_array(leader, given[spec.slots[0]]._meta)[1]
    operands = {}
    for slot, value in given.items():
        if value is None or (
            slot not in spec.operands and isinstance(_options.plain(value), int | float)
        ):
            continue
        name, is_lazy = request.names[slot], _arrays.is_dask(value)
        operands[slot] = array = value if is_lazy else _arrays.as_array(name, value)[0]
        may_upload = slot in spec.slots_with(Direction.CONSTANT)
        if runtime is None or (array.ndim and not may_upload):
            _arrays.place(name, array._meta if is_lazy else array, runtime, leader)
    return operands


def _check(
    request: Request, call: Call, given: Mapping[int, Any], operands: Mapping[int, Array]
) -> Problem:
    """Raise now whatever the same call on whole arrays would raise for its shapes and dtypes."""
    spec = request.spec
    _options.flag("check", call.check)
    fake = {**given, **{s: chunking.stand_in(request.names[s], a) for s, a in operands.items()}}
    call = call._replace(
        arrays=tuple(fake[slot] for slot in spec.slots),
        sample_weight=fake[SAMPLE_WEIGHT],
        divisor=fake[DIVISOR],
    )
    first, *others = map(fake.get, spec.upstreams)
    upstream = (first, *others) if others and first is not None else first
    with examine(request, call, upstream) as (problem, _):
        return problem


class _Grid:
    """The blocks into which a call is cut."""

    def __init__(self, problem: Problem, operands: Mapping[int, Array]) -> None:
        self.problem, self.given = problem, operands
        self.leader = operands[problem.spec.slots[0]]
        self.axes = tuple(range(len(problem.shape)))
        streams = [slot for slot in problem.spec.streams if slot in operands]
        self.chunks = [
            chunking.leading_chunks(
                length,
                [
                    (operands[s], self._axes(s).index(axis))
                    for s in streams
                    if axis in self._axes(s)
                ],
            )
            for axis, length in enumerate(problem.shape)
        ]
        self.chunks = chunking.joined(self.chunks, problem.whole_axes)

    def _axes(self, slot: int) -> tuple[int, ...]:
        """The axes of the call to which an operand's own correspond."""
        axes = self.problem.axes(slot)
        return axes[len(axes) - self.given[slot].ndim :] if axes else ()

    def _summed_axes(self, slot: int) -> tuple[int, ...]:
        """The axes along which several blocks add to the gradient of one element of `slot`."""
        lengths = dict(zip(self._axes(slot), self.given[slot].shape, strict=True))
        return tuple(i for i in self.axes if lengths.get(i, 1) == 1 and len(self.chunks[i]) > 1)

    def conform(self, slot: int, array: Array) -> Any:
        array = chunking.conform(array, [self.chunks[axis] for axis in self._axes(slot)])
        if slot in self.problem.folded and self._summed_axes(slot):
            # A gradient has its input's dtype, and partial sums must not be rounded to 16 bits.
            return array.astype(np.float64 if array.dtype == np.float64 else self.problem.real)
        return array

    def map(self, loss: Loss, operands: Mapping[int, Any], options: dict[str, Any]) -> Any:
        """Return a Dask array whose every block is a tuple of results."""
        request, names, spec = self.problem.request, self.problem.names, self.problem.spec
        keywords = [names[slot] for slot in operands]
        options = {name: value for name, value in options.items() if name not in keywords}
        if request.method == "grad_and_hessian":
            options["positive"] = request.positive
        elif request.differentiated:
            options["wrt"] = tuple(names[slot] for slot in request.differentiated)
        pairs = [part for slot, array in operands.items() for part in (array, self._axes(slot))]
        several = [names[slot] for slot in spec.upstreams] if len(spec.values) > 1 else []
        is_weighed = self.problem.mean_by_weight
        task = partial(_run, loss, request.method, keywords, options, several, is_weighed)
        meta = chunking.meta_of(self.leader, self.problem.real, len(self.axes))
        return da.blockwise(task, self.axes, *pairs, align_arrays=False, meta=meta, token=spec.key)

    def collect(self, blocks: Any, slot: int) -> Any:
        """Return the result in `slot`, with the shape, dtype and chunks that the caller expects."""
        problem, request = self.problem, self.problem.request
        sources = {gradient_slot(source): source for source in request.differentiated}
        order = [s for s in (*problem.spec.values, *sources, HESSIAN) if s in request.results]
        source = sources.get(slot, problem.spec.slots[0])
        shape, _, dtype, _ = problem.layouts[slot]
        is_value = slot in problem.spec.values
        if not is_value:
            own, summed = self._axes(source), self._summed_axes(source)
        elif problem.reduced:
            own, summed, dtype = (), self.axes, problem.real
        else:
            own = problem.axes(slot)
            summed = tuple(i for i in self.axes if i not in own and len(self.chunks[i]) > 1)

        # Every block is given the full rank, with length 1 where the result has none.
        lengths = dict(zip(own, shape, strict=True))
        chunks = [
            c if lengths.get(i) == sum(c) else (lengths.get(i, 1),) * len(c)
            for i, c in enumerate(self.chunks)
        ]
        wide = np.dtype(np.float64) if dtype == np.float64 else problem.real
        block_dtype = wide if summed else dtype
        expand = tuple(slice(None) if axis in own else None for axis in self.axes)
        result = da.blockwise(
            partial(_pick, order.index(slot), expand, block_dtype),
            *(self.axes, blocks, self.axes),
            adjust_chunks=dict(enumerate(chunks)),
            align_arrays=False,
            meta=chunking.meta_of(self.leader, block_dtype, len(self.axes)),
            token=f"{problem.spec.name}-result",
        )
        if summed:
            result = result.sum(summed, wide, keepdims=bool(own), split_every=chunking.FAN_IN)
        if result.ndim > len(own):
            kept = self.axes if own else [axis for axis in self.axes if axis not in summed]
            result = result[tuple(slice(None) if axis in own else 0 for axis in kept)]
        result = result.astype(dtype)
        if not is_value and _arrays.is_dask(self.given[source]):
            return chunking.conform(result, self.given[source].chunks)
        return result


def _run(
    loss: Loss,
    method: str,
    names: Sequence[str],
    options: Mapping[str, Any],
    upstream_names: Sequence[str],
    mean_by_weight: bool,
    *blocks: Array,
) -> list[Array]:
    """Return one block's values, gradients and Hessian, in this order, as far as it has them."""
    arguments = {**options, **dict(zip(names, blocks, strict=True))}
    if upstream_names and upstream_names[0] in arguments:
        arguments["grad_output"] = tuple(map(arguments.pop, upstream_names))
    # A mean over nothing is NaN, and has the zero gradient that dividing by infinity gives.
    is_mean_of_nothing = mean_by_weight and method != "value" and arguments["divisor"] == 0
    if is_mean_of_nothing:
        arguments["divisor"] = math.inf
    results = _flattened((loss if method == "value" else getattr(loss, method))(**arguments))
    if is_mean_of_nothing and method == "value_and_grad":
        results[0] = np.full_like(results[0], math.nan)
    return results


def _flattened(results: Any) -> list[Array]:
    if isinstance(results, tuple):
        return [array for part in results for array in _flattened(part)]
    return [results]


def _pick(
    position: int, expand: tuple[slice | None, ...], dtype: np.dtype[Any], results: Sequence[Array]
) -> Array:
    return results[position][(*expand, ...)].astype(dtype, copy=False)
