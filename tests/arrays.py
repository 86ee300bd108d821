"""Host arrays with chosen strides and alignment, which every backend reproduces."""

from dataclasses import dataclass
from math import prod

import ml_dtypes
import numpy as np

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
FLOATS = (F16, BF16, F32, F64)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))

POISON = 0xFF
"""Fills the gaps between elements. It reads as NaN, so a stray load spoils the result."""


@dataclass(frozen=True)
class Placement:
    """Where the elements of an array lie in memory."""

    order: tuple[int, ...] | None = None
    """The axes, slowest first. Default: C order."""
    steps: tuple[int, ...] | None = None
    """Per axis, as in a slice. Step 0 repeats the first element, as `broadcast_to` does."""
    padding: int = 0
    """Unused elements after each run along the fastest axis."""
    offset: int = 0
    """Bytes from an aligned address."""


def placement(words, rank, dtype):
    """Read a description such as ``"fortran reversed"``."""
    axes = tuple(range(rank))
    meanings = {
        "fortran": {"order": axes[::-1]},
        "channels-last": {"order": axes[:1] + axes[2:] + axes[1:2]},
        "stepped": {"steps": (1,) * (rank - 1) + (2,)},
        "reversed": {"steps": (-1,) * rank},
        "repeated": {"steps": (0,) + (1,) * (rank - 1)},
        "padded": {"padding": 8},
        "ragged": {"padding": 3},
        "offset": {"offset": dtype.itemsize},
        "twice-offset": {"offset": 2 * dtype.itemsize},
        "misaligned": {"offset": 1},
    }
    return Placement(**{k: v for word in words.split() for k, v in meanings[word].items()})


def arrange(values, layout=""):
    """Return a copy of `values` placed as `layout` says: a `Placement`, or words for one."""
    values = np.asarray(values)
    if isinstance(layout, str):
        layout = placement(layout, values.ndim, values.dtype)
    steps = layout.steps or (1,) * values.ndim
    strides, nbytes = [0] * values.ndim, values.itemsize
    for place, axis in enumerate(reversed(layout.order or range(values.ndim))):
        strides[axis] = nbytes * steps[axis]
        length = max(values.shape[axis] * abs(steps[axis]), 1)
        nbytes *= length + (layout.padding if place == 0 else 0)
    memory = np.full(nbytes + layout.offset + 16, POISON, np.uint8)
    start = -address(memory) % 16 + layout.offset - extent(values.shape, strides, 0)[0]
    result = np.ndarray(values.shape, values.dtype, memory, start, strides)
    result[...] = values[tuple(slice(None if step else 1) for step in strides)]
    return result


def address(array):
    return array.__array_interface__["data"][0]


def extent(shape, strides, itemsize):
    """Return the half-open range of bytes that an array spans, about its first element."""
    if not prod(shape):
        return 0, 0
    spans = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + itemsize


def image(array):
    """Return a copy of the bytes that `array` spans, and the offset of its first element.

    That offset has the remainder modulo 16 that the array's own address has.
    """
    low, high = extent(array.shape, array.strides, array.itemsize)
    lead = (address(array) + low) % 16
    memory = np.full(lead + high - low, POISON, np.uint8)
    np.ndarray(array.shape, array.dtype, memory, lead - low, array.strides)[...] = array
    return memory, lead - low
