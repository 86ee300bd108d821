"""One pass of a loss, as a step: its values, its gradients, or both."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp

from cupyloss._api.loss import Loss
from cupyloss._call.classes import Sizes
from cupyloss._call.library import Kind, Library
from cupyloss._call.losses import collect
from cupyloss._call.numbers import numbers_of
from cupyloss._call.prepared import calls_of, workspace_nbytes
from cupyloss._core import dtypes
from cupyloss._core.layout import VECTOR_BYTES, DType, Layout, Shape
from cupyloss._core.operands import Array
from cupyloss._core.options import checking
from cupyloss._core.problem import Form, Problem
from cupyloss._core.request import one_or_all, request_for
from cupyloss._core.slots import CLASS_WEIGHT, DIVISOR
from cupyloss._core.spec import Call
from cupyloss._core.workspace import align
from cupyloss._gpu.dlpack import address_of
from cupyloss._gpu.runtime import Runtime
from cupyloss.jax._buffers import as_arrays
from cupyloss.jax._primitive import Callback, Step, Types, abstract


@dataclass(frozen=True)
class Pass(Step):
    """Its operands are the arrays of these `names`, and then any upstream gradients.

    Its results are the values, unless it `is_backward`, and then the gradients by `wrt`.
    """

    loss: Loss[...]
    names: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]
    wrt: tuple[str, ...] = ()
    is_backward: bool = False

    @property
    def name(self) -> str:
        return self.loss.__name__

    @property
    def method(self) -> str:
        return "backward" if self.is_backward else "value_and_grad" if self.wrt else "value"

    @abstractmethod
    def values(self, types: Types) -> list[tuple[Shape, DType]]:
        """Check the call, and return the shape and the dtype of each."""

    def results(self, types: Types) -> list[Any]:
        values = [] if self.is_backward else [abstract(types[0], *x) for x in self.values(types)]
        return values + [types[self.names.index(name)].update(weak_type=False) for name in self.wrt]

    def pruned(self, is_used: Sequence[bool]) -> tuple[Self, Sequence[bool]]:
        count = len(is_used) - len(self.wrt)
        wrt = tuple(compress(self.wrt, is_used[count:]))
        return replace(self, wrt=wrt), [*[True] * count, *is_used[count:]]

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(self.settings) | dict(zip(self.names, operands, strict=False))

    def upstream(self, operands: Sequence[Any]) -> Any:
        return one_or_all(operands[len(self.names) :]) if self.is_backward else None

    def on_arrays(self, operands: Sequence[Array], results: Sequence[Array], room: Array) -> None:
        """Make the call on NumPy or CuPy arrays, with `room` as its workspace."""
        given, count = self.arguments(operands), len(results) - len(self.wrt)
        given["workspace"] = room if room.size else None
        # An argmax is made as int64, which JAX may not have.
        values = one_or_all([x if dtypes.is_float(x.dtype) else None for x in results[:count]])
        if self.is_backward:
            self.loss.backward(self.upstream(operands), **given, wrt=self.wrt, out=results)
            return
        if self.wrt:
            made, _ = self.loss.value_and_grad(**given, wrt=self.wrt, out=(values, results[count:]))
        else:
            made = self.loss(**given, out=values)
        if count > 1 and values[-1] is None:
            results[count - 1][...] = made[-1]


class LossPass(Pass):
    """That of a loss which is one prepared call."""

    def values(self, types: Types) -> list[tuple[Shape, DType]]:
        problem = self._problem(types)
        return [(problem.value_shape, problem.value_dtype)] * len(problem.spec.values)

    def lower(self, types: Types, runtime: Runtime | None) -> tuple[Callback, int]:
        nbytes, count = workspace_nbytes(self._problem(types), runtime), len(types)

        def by_arrays(context: Any, buffers: Sequence[Any]) -> None:
            with as_arrays(runtime, context, buffers) as arrays:
                self.on_arrays(arrays[:count], arrays[count:-1], arrays[-1])

        call, form, slots = self._bind(types)
        if runtime is None or checking(call.check):
            return by_arrays, nbytes
        slots, types = [*slots, *form.request.results], [*types, *self.results(types)]
        numbers = numbers_of(call, None)

        @cache
        def prepare(device: int, *phases: int) -> tuple[Any, tuple[float, ...]]:
            kinds, sizes = describe(slots, types, device, phases)
            prepared = calls_of(form, kinds, Library(runtime, device, None, True)).prepared[sizes]
            return prepared.call, numbers.for_kernel(prepared.per_count)

        def launch(context: Any, buffers: Sequence[Any]) -> None:
            *addresses, workspace = map(address_of, buffers)
            with runtime.made_current(device := buffers[0].__dlpack_device__()[1]):
                call, numbers = prepare(device, *[x % VECTOR_BYTES for x in addresses])
                call.launch([*addresses, align(workspace)], numbers, context.stream)

        return launch, nbytes

    def batched(self, operands: Sequence[Any], is_mapped: Sequence[bool]) -> list[Any] | None:
        """The mapped axis becomes a leading axis of samples, and JAX sums what is reduced."""
        pairs = list(zip(operands, is_mapped, strict=True))
        types = [jax.ShapeDtypeStruct(x.shape[is_own:], x.dtype) for x, is_own in pairs]
        problem, slots, shared = self._problem(types), self._bind(types)[2], (CLASS_WEIGHT, DIVISOR)
        is_apart = any(slot in shared for slot in compress(slots, is_mapped))
        if is_apart or problem.functor.own or problem.mean_by_weight or not problem.count:
            return None
        size, settings = len(next(compress(operands, is_mapped))), dict(self.settings)
        if problem.axis is not None and "axis" in problem.spec.parameters:
            settings["axis"] = problem.axis - len(problem.shape)
        if problem.reduced:
            settings |= {"reduction": "none", "dtype": problem.real}
            settings |= {"divisor": problem.count} if problem.count > 1 else {}

        def widened(x: Any, slot: int, shape: Shape) -> Any:
            # An operand of lower rank would otherwise broadcast its mapped axis along another.
            is_upstream = slot in problem.spec.upstreams
            rank = len(problem.loss_shape if is_upstream else problem.axes(slot))
            x = jnp.broadcast_to(x, (size, *shape))
            return x.reshape(size, *[1] * (rank - len(shape)), *shape)

        wide = [
            x if slot in shared else widened(x, slot, own.shape)
            for x, slot, own in zip(operands, slots, types, strict=True)
        ]
        results = replace(self, settings=tuple(settings.items()))(*wide)
        if problem.reduced and not self.is_backward:
            results[0] = results[0].sum(range(1, results[0].ndim)).astype(problem.value_dtype)
        shapes = [problem.layouts[slot].shape for slot in problem.request.results]
        return [x.reshape(size, *shape) for x, shape in zip(results, shapes, strict=True)]

    def _bind(self, types: Types) -> tuple[Call, Form, list[int]]:
        """Return too the slot of each operand."""
        spec = self.loss._spec
        call = spec.bind((), self.arguments(types))
        request = request_for(spec, self.method, self.wrt or None)
        slots = [*spec.slots_of(self.names), *spec.upstreams * self.is_backward]
        return call, collect(request, call, self.upstream(types))[0], slots

    def _problem(self, types: Types) -> Problem:
        _, form, slots = self._bind(types)
        kinds, sizes = describe(slots, types, 0, [0] * len(slots))
        return calls_of(form, kinds, Library(None, 0, None, True)).problem(sizes)


def describe(
    slots: Sequence[int], types: Types, device: int, phases: Sequence[int]
) -> tuple[tuple[Kind, ...], Sizes]:
    """Return the kinds and the sizes of XLA's buffers, which are always contiguous."""
    members = zip(slots, types, phases, strict=True)
    kinds = tuple((slot, x.dtype, x.ndim, phase, device) for slot, x, phase in members)
    return kinds, tuple(part for x in types for part in (x.shape, strides_of(x)))


def strides_of(x: Any) -> Shape:
    """In elements."""
    return tuple(step // x.dtype.itemsize for step in Layout.dense(x.shape, x.dtype).strides)
