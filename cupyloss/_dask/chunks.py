"""Choose chunks, and bring arrays into them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

import dask
import dask.array as da
import numpy as np

from cupyloss._call.arrays import as_array, is_dask
from cupyloss._core.blocks import NDArray
from cupyloss._core.operands import Array

Chunks: TypeAlias = tuple[int, ...]
"""The lengths of the chunks along one axis."""

FAN_IN = 4
"""How many partial sums one task adds. Each may be as large as a chunk."""


def stand_in(name: str, array: Array) -> NDArray:
    """Return a host array with this shape and dtype and no memory, to check a call with."""
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has chunks of unknown size, shape {array.shape}: "
            f"call {name}.compute_chunk_sizes() first"
        )
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def refuse_buffers(out: object, workspace: object) -> None:
    for name, value in (("out", out), ("workspace", workspace)):
        if value is not None:
            raise TypeError(f"{name} must be None with Dask arrays, whose results are lazy")


def on_host(array: Array) -> NDArray:
    array, runtime = as_array("a chunk", array)
    host: NDArray = runtime.download(array) if runtime else array
    return host


def leading_chunks(length: int, candidates: Iterable[tuple[Array, int]]) -> Chunks:
    """Return the chunks of the first (Dask array, axis) that has `length`, less empty ones."""
    for array, axis in candidates:
        if is_dask(array) and array.shape[axis] == length:
            return tuple(filter(None, array.chunks[axis])) or (0,)
    return (length,)


def split(chunks: Sequence[Chunks], factor: float, keep: Container[int] = ()) -> list[Chunks]:
    """Cut blocks to 1 / `factor` of their size: leading axes first, and never those to `keep`."""
    result = list(chunks)
    for axis, lengths in enumerate(chunks):
        if factor > 1 and axis not in keep and (longest := max(lengths)):
            step = max(int(longest / factor), 1)
            result[axis] = tuple(min(step, n - i) for n in lengths for i in range(0, n, step))
            factor *= step / longest
    return result


def joined(chunks: Sequence[Chunks], axes: Sequence[int]) -> list[Chunks]:
    """Make each of `axes` one chunk, and cut the other axes so that a block keeps its size."""
    result = list(chunks)
    for axis in (axis for axis in axes if len(chunks[axis]) > 1):
        length = sum(chunks[axis])
        result = split(result, length / max(chunks[axis]), keep=axes)
        result[axis] = (length,)
    return result


def conform(array: Array, chunks: Sequence[Chunks]) -> Any:
    """Return `array` as a Dask array in `chunks`, except along the axes where it broadcasts."""
    own = tuple(c if sum(c) == n else (n,) for c, n in zip(chunks, array.shape, strict=True))
    if not is_dask(array):
        # The caller may change the array later, and with query planning Dask makes no copy.
        return da.from_array(array.copy() if _is_planning() else array, own, asarray=False)
    if not array.size:
        # Dask does not rechunk every empty array.
        return empty(array, array.dtype, own)
    # Query planning may choose a peer-to-peer rechunk, which it cannot yet carry out.
    return array.rechunk(own, method="tasks" if _is_planning() else None)


def _is_planning() -> bool:
    return bool(dask.config.get("array.query-planning", None))


def without_empty_chunks(array: Any) -> Any:
    """Dask can neither flatten an array that has them, nor slice it backwards."""
    return conform(array, [tuple(filter(None, lengths)) or (0,) for lengths in array.chunks])


def empty(like: Any, dtype: np.dtype[Any], chunks: Sequence[Chunks]) -> Any:
    """Return a Dask array of no elements, whose chunks are of the kind of those of `like`."""
    meta = meta_of(like, dtype, len(chunks))
    nothing = np.empty_like(meta, shape=tuple(map(sum, chunks)))
    return da.from_array(nothing, tuple(chunks), asarray=False, meta=meta)


def meta_of(like: Any, dtype: np.dtype[Any], rank: int) -> Array:
    return np.empty_like(like._meta, dtype, order="C", shape=(0,) * rank)
