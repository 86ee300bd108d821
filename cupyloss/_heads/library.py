"""What a head needs of an array library, and how NumPy and CuPy give it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.dtypes import arithmetic
from cupyloss._core.layout import DType, Shape, round_up
from cupyloss._core.operands import Array
from cupyloss._core.workspace import align
from cupyloss._gpu.blas import gemm
from cupyloss._gpu.runtime import Runtime
from cupyloss._heads.planner import size_class
from cupyloss._heads.tuning import DEVICE_TILE, HOST_TILE, TOKEN_UNIT
from cupyloss._losses.head_steps import _masked_product


class Library(ABC):
    xp: Any
    """Its module, for the few functions that all three libraries spell alike."""
    is_host: bool

    @abstractmethod
    def dtype(self, x: Array) -> DType: ...

    @abstractmethod
    def strides(self, x: Array) -> Shape:
        """In elements."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def full(self, shape: Shape, value: float, dtype: DType) -> Array: ...

    @abstractmethod
    def arange(self, start: int, stop: int) -> Array: ...

    @abstractmethod
    def copy_finite(self, out: Array, x: Array) -> None:
        """Copy between like arrays, with 0 for each NaN and infinity."""

    @abstractmethod
    def multiply(self, out: Array, a: Array, b: Array, *, adds: bool) -> None:
        """Store or add the product of two matrices, summed in float32 or wider."""

    @abstractmethod
    def positions(self, mask: Array) -> Array | None:
        """Wait for where a flat `mask` is true, or return None if a graph is being captured."""

    @abstractmethod
    def to_host(self, x: Array) -> NDArray: ...

    @abstractmethod
    def apply(
        self,
        loss: Loss[...],
        method: str,
        arrays: Mapping[str, Array],
        options: Mapping[str, Any],
        out: Sequence[Array] = (),
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """Return the values of a loss. Its gradients, or else its one value, go to `out`."""

    def copy(self, out: Array, source: Array, factor: Array = None) -> None:
        """Broadcast and round. A `factor` is applied first, and a 0 on either side masks."""
        if factor is not None:
            arrays = {"x": source, "factor": factor}
            self.apply(_masked_product, "value", arrays, {"dtype": self.dtype(out)}, [out])
        elif out is not source:
            out[...] = source

    def project(self, out: Array, a: Array, b: Array, bias: Array) -> None:
        """Store a product plus a `bias` for each column, which may be None."""
        if bias is not None:
            self.copy(out, bias)
        self.multiply(out, a, b, adds=bias is not None)

    def padded(self, tokens: int) -> int:
        """A GPU's BLAS takes up to a millisecond to choose a kernel for each shape that is new."""
        return tokens if self.is_host else min(round_up(tokens, TOKEN_UNIT), size_class(tokens))

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """As `empty`, for the large buffers that a caller's workspace may hold."""
        return self.empty(shape, dtype)

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if self.dtype(x) == dtype else self.fresh(x, dtype)

    def fresh(self, x: Array, dtype: DType, shape: Shape | None = None) -> Array:
        """Return a contiguous copy, broadcast to `shape`."""
        self.copy(result := self.empty(x.shape if shape is None else shape, dtype), x)
        return result

    def broadcast(self, x: Array, dtype: DType, shape: Shape) -> Array:
        """The same, but an array that has that dtype and shape is not copied."""
        return self.cast(x, dtype) if x.shape == shape else self.fresh(x, dtype, shape)

    def times(self, weight: Array, value: Array) -> Array:
        """A product in which a `weight` of 0 masks."""
        return self.xp.where(weight == 0, 0, weight * value)

    def is_matrix(self, x: Array) -> bool:
        """Whether BLAS can read a 2-D array where it lies."""
        (rows, columns), (down, along) = x.shape, self.strides(x)
        return (along == 1 and down >= columns) or (down == 1 and along >= rows)

    def multiply_in_tiles(self, out: Array, a: Array, b: Array, *, adds: bool) -> None:
        """The same as `multiply`, for dtypes that BLAS takes only once they are widened."""
        real, side = arithmetic(self.dtype(a)), HOST_TILE if self.is_host else DEVICE_TILE
        rows, columns, inner = (cuts(length, side) for length in (*out.shape, len(b)))
        for down, along in product(rows, columns):
            total = self.cast(tile := out[down, along], real)
            for part in inner:
                factors = self.cast(a[down, part], real), self.cast(b[part, along], real)
                self.multiply(total, *factors, adds=adds or part.start > 0)
            if total is not tile:
                self.copy(tile, total)


def cuts(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def cut(x: Array, rows: slice) -> Array:
    """Making a view costs PyTorch a few microseconds, and most calls are of one block."""
    return x if rows.stop - rows.start == x.shape[0] else x[rows]


class Arrays(Library):
    """NumPy, or with a `runtime` CuPy."""

    def __init__(self, runtime: Runtime | None, workspace: Array = None) -> None:
        self._runtime, self.is_host = runtime, runtime is None
        self.xp = runtime.cupy if runtime else np
        self._workspace, self._used = workspace if runtime else None, 0

    def dtype(self, x: Array) -> DType:
        return x.dtype

    def strides(self, x: Array) -> Shape:
        return tuple(0 if step % x.itemsize else step // x.itemsize for step in x.strides)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.xp.empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return self.xp.full(shape, value, dtype)

    def arange(self, start: int, stop: int) -> Array:
        return self.xp.arange(start, stop)

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        if self._workspace is None or not prod(shape):
            return self.empty(shape, dtype)
        start = self._workspace.data
        offset = align(start.ptr + self._used) - start.ptr
        self._used = offset + prod(shape) * dtype.itemsize
        assert self._used <= self._workspace.size
        return self.xp.ndarray(shape, dtype, start + offset)

    def copy_finite(self, out: Array, x: Array) -> None:
        # On the bits, since NumPy's `nan_to_num` and CuPy's `where` do not know bfloat16.
        self.xp.isfinite(x, out=(bits := out.view(f"u{x.itemsize}")))
        bits *= x.view(bits.dtype)

    def multiply(self, out: Array, a: Array, b: Array, *, adds: bool) -> None:
        if self._runtime:
            gemm(self._runtime, out, a, b, adds=adds)
        elif a.itemsize == 2 or (adds and max(out.shape) > HOST_TILE):
            # NumPy's BLAS has no 16-bit types, and cannot add to its result.
            self.multiply_in_tiles(out, a, b, adds=adds)
        elif adds:
            out += a @ b
        else:
            np.matmul(a, b, out=out)

    def positions(self, mask: Array) -> Array | None:
        return self.xp.flatnonzero(mask)

    def to_host(self, x: Array) -> NDArray:
        return self._runtime.download(x) if self._runtime else x

    def apply(
        self,
        loss: Loss[...],
        method: str,
        arrays: Mapping[str, Array],
        options: Mapping[str, Any],
        out: Sequence[Array] = (),
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Array] = (),
    ) -> Sequence[Array]:
        if method == "value":
            values = loss(**arrays, **options, out=next(iter(out), None))
        else:
            upstream = tuple(upstreams) if upstreams[1:] else next(iter(upstreams), 1.0)
            if method == "backward":
                loss.backward(upstream, **arrays, **options, wrt=wrt, out=out)
                return ()
            values, _ = loss.value_and_grad(
                **arrays, **options, grad_output=upstream, wrt=wrt, out=(None, out)
            )
        return values if isinstance(values, tuple) else (values,)
