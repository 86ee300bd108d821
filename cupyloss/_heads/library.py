"""What a head needs of an array library, and how NumPy and CuPy give it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import BLOCK_ELEMENTS, NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._core.operands import Array
from cupyloss._core.workspace import align
from cupyloss._gpu.blas import gemm
from cupyloss._gpu.runtime import Runtime

_HOST_TILE = 256
# The NumPy maths of a row loss holds no more blocks than this at once.
_HOST_BLOCKS = 24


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
    def copy(self, out: Array, source: Array, scale: Array = None) -> None:
        """Broadcast, multiply by a 0-d `scale` if there is one, and round once."""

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
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """Return the values of a row loss. The inputs in `wrt` become their gradients."""

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """As `empty`, for the large buffers that a caller's workspace may hold."""
        return self.empty(shape, dtype)

    def cast(self, x: Array, dtype: DType) -> Array:
        if self.dtype(x) == dtype:
            return x
        self.copy(result := self.empty(tuple(x.shape), dtype), x)
        return result

    def is_matrix(self, x: Array) -> bool:
        """Whether BLAS can read a 2-D array where it lies."""
        (rows, columns), (down, along) = x.shape, self.strides(x)
        return (along == 1 and down >= columns) or (down == 1 and along >= rows)


def host_overhead(tokens: int, words: int, width: int) -> int:
    """How many numbers the CPU's temporaries hold, for a block of logits."""
    tiles = sum(
        min(a, _HOST_TILE) * min(b, _HOST_TILE) for a, b in combinations((tokens, words, width), 2)
    )
    return max(_HOST_BLOCKS * min(tokens * words, 2 * BLOCK_ELEMENTS), 3 * tiles) + 2**13


def multiply_on_host(out: NDArray, a: NDArray, b: NDArray, *, adds: bool) -> None:
    """NumPy's BLAS has no 16-bit types and cannot add to its result, so those go tile by tile."""
    if not adds and out.dtype == a.dtype and a.itemsize > 2:
        np.matmul(a, b, out=out)
        return
    real = np.float64 if a.itemsize == 8 else np.float32
    rows, columns, inner = (
        [slice(i, i + _HOST_TILE) for i in range(0, n, _HOST_TILE)] for n in (*out.shape, len(b))
    )
    for down, along in product(rows, columns):
        total = out[down, along].astype(real) if adds else np.zeros(out[down, along].shape, real)
        for part in inner if a.itemsize == 2 else [slice(None)]:
            total += a[down, part].astype(real, copy=False) @ b[part, along].astype(
                real, copy=False
            )
        out[down, along] = total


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

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        if self._workspace is None or not prod(shape):
            return self.empty(shape, dtype)
        start = self._workspace.data
        offset = align(start.ptr + self._used) - start.ptr
        self._used = offset + prod(shape) * dtype.itemsize
        assert self._used <= self._workspace.size
        return self.xp.ndarray(shape, dtype, start + offset)

    def copy(self, out: Array, source: Array, scale: Array = None) -> None:
        if scale is None:
            out[...] = source
        else:
            self.xp.multiply(source, scale, out=out, casting="unsafe")

    def multiply(self, out: Array, a: Array, b: Array, *, adds: bool) -> None:
        if self._runtime:
            gemm(self._runtime, out, a, b, adds=adds)
        else:
            multiply_on_host(out, a, b, adds=adds)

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
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Array] = (),
    ) -> Sequence[Array]:
        if method == "value":
            values = loss(**arrays, **options)
        else:
            upstream = tuple(upstreams) if upstreams[1:] else next(iter(upstreams), 1.0)
            out = tuple(arrays[name] for name in wrt)
            if method == "backward":
                loss.backward(upstream, **arrays, **options, wrt=wrt, out=out)
                return ()
            values, _ = loss.value_and_grad(
                **arrays, **options, grad_output=upstream, wrt=wrt, out=(None, out)
            )
        return values if isinstance(values, tuple) else (values,)
