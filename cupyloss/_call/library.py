"""All that a prepared call knows of its arrays, whichever library they are from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cupyloss._call.classes import Sizes
from cupyloss._core.dtypes import native
from cupyloss._core.layout import VECTOR_BYTES, DType, Layout
from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import Runtime

Allocation: TypeAlias = tuple[Callable[..., Array], tuple[Any, ...]]
"""A function that makes an array, and its arguments."""
Kind: TypeAlias = tuple[int, DType, int, int, int]
"""Of an array: its slot, dtype, rank, address modulo `VECTOR_BYTES`, and GPU."""


class Library(NamedTuple):
    """Whose arrays a call takes and returns, and where it runs."""

    runtime: Runtime | None
    device: int
    allocation: Callable[[Layout], Allocation] | None
    """Without it, the NumPy path makes its own results."""
    is_framework: bool = False
    """A framework counts strides in elements, keeps results apart from inputs, and expects a
    loss that drops an axis to be contiguous."""

    def layouts(
        self, kinds: Iterable[Kind], sizes: Sizes, names: Mapping[int, str], leader: str
    ) -> dict[int, Layout]:
        layouts = {}
        for kind, shape, strides in zip(kinds, sizes[::2], sizes[1::2], strict=True):
            slot, dtype, _, phase, device = kind
            if self.is_framework:
                strides = tuple(stride * dtype.itemsize for stride in strides)
            layout = Layout(tuple(shape), strides, native(dtype), phase)
            # As products of symbolic lengths, strides settle most of a planner's tests at once.
            dense = Layout.dense(layout.shape, dtype).strides
            layouts[slot] = layout._replace(strides=dense) if dense == strides else layout
            if device != self.device and layout.size:
                raise wrong_device(names[slot], device, leader, self.device)
        return layouts


NUMPY = Library(None, 0, None)


def library_of(runtime: Runtime | None) -> Library:
    """NumPy, or CuPy on the current GPU."""
    return _cupy(runtime, runtime.current_device()) if runtime else NUMPY


@cache
def _cupy(runtime: Runtime, device: int) -> Library:
    return Library(runtime, device, runtime.allocation)


def describe(
    operands: Mapping[int, Array], runtime: Runtime | None
) -> tuple[tuple[Kind, ...], Sizes] | None:
    """Return None unless all are arrays of the `runtime`, or without one NumPy's."""
    kinds: tuple[Kind, ...] = ()
    sizes: Sizes = ()
    for slot, array in operands.items():
        if runtime is None and isinstance(array, np.ndarray):
            kinds += ((slot, array.dtype, array.ndim, 0, 0),)
        elif runtime and isinstance(array, runtime.array_type):
            data = array.data
            kinds += ((slot, array.dtype, array.ndim, data.ptr % VECTOR_BYTES, data.device_id),)
        else:
            return None
        sizes += (array.shape, array.strides)
    return kinds, sizes


def wrong_device(name: str, device: int, leader: str, wanted: int) -> TypeError:
    return TypeError(
        f"{name} is on GPU {device} but {leader} is on GPU {wanted}: copy {name} to GPU {wanted}"
    )
