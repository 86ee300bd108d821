"""A pass of a head. It runs on CuPy's views of XLA's buffers, with CuPy's BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import jax
import numpy as np

from cupyloss._core.dtypes import FLOAT64
from cupyloss._core.layout import DType, Shape
from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import Runtime
from cupyloss._heads import planner
from cupyloss._heads.chains import ChainSpec
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import Arrays
from cupyloss._heads.spec import HeadSpec
from cupyloss.jax._buffers import Arena, as_arrays
from cupyloss.jax._passes import LossPass, Pass, strides_of
from cupyloss.jax._primitive import Callback, Types


class _StandIns(Arrays):
    """Takes arrays of one repeated zero for the contiguous ones that a GPU will have."""

    def __init__(self) -> None:
        super().__init__(None)
        self.is_host = False

    def strides(self, x: Array) -> Shape:
        return strides_of(x)


class HeadPass(Pass):
    def values(self, types: Types) -> list[tuple[Shape, DType]]:
        spec, (head, _, tail) = self.loss._spec, self._head(types)
        if not isinstance(spec, ChainSpec):
            return head.values
        shape, dtype = head.values[0]
        arrays = {spec.tail._spec.leader: jax.ShapeDtypeStruct((*shape, len(head.values)), dtype)}
        arrays |= {name: tail.pop(name) for name in self.names if name in tail}
        return LossPass(spec.tail, tuple(arrays), tuple(tail.items())).values([*arrays.values()])

    def lower(self, types: Types, runtime: Runtime | None) -> tuple[Callback, int]:
        count, scratch, nbytes = len(types), 0, 0
        if runtime:
            head, arrays, _ = self._head(types)
            _, nbytes, scratch = planner.cost(*head.widest_plan(arrays, self.wrt))
            if not head.spec.layers and head.axis < len(head.shape):
                # The logits and their gradient are copied, to have the words last.
                nbytes += 2 * arrays["logits"].nbytes

        def run(context: Any, buffers: Sequence[Any]) -> None:
            with as_arrays(runtime, context, buffers) as (*arrays, room):
                arena = Arena(runtime, room[scratch:]).allocate if runtime else None
                with runtime.cupy.cuda.using_allocator(arena) if runtime else nullcontext():
                    self.on_arrays(arrays[:count], arrays[count:], room[:scratch])

        return run, nbytes

    def _head(self, types: Types) -> tuple[Head, Named, dict[str, Any]]:
        """Return too its arrays, and the keywords of a chain's tail."""
        spec, library = cast("HeadSpec", self.loss._spec), _StandIns()
        zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in types]
        # A head whose results are given to it cannot use their room for anything else.
        given = spec.name_arguments((), self.arguments(zeros) | {"out": ()})
        tail: dict[str, Any] = {}
        if isinstance(spec, ChainSpec):
            is_float64 = given.get("dtype") is not None and given["dtype"] == FLOAT64
            own, tail = spec.parts(library, given, given, is_float64=is_float64)
            spec = cast("HeadSpec", spec.head._spec)
            given = spec.name_arguments((), own | {"out": ()})
        arrays = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
        return Head(spec, library, arrays, given), arrays, tail
