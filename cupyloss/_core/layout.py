"""Integer logic on shapes and strides: broadcast, sort and merge axes. Strides are in bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
DType = np.dtype[Any]

VECTOR_BYTES = 16
"""The widest load and store of a thread."""


class Layout(NamedTuple):
    """All that a plan may know of an array."""

    shape: Shape
    strides: Shape
    dtype: DType
    phase: int = 0
    """The first element's address modulo `VECTOR_BYTES`."""

    @classmethod
    def of(cls, array: Any, address: int) -> Layout:
        return cls(array.shape, array.strides, array.dtype, address % VECTOR_BYTES)

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, like: Sequence[int] | None = None) -> Layout:
        """Lay out a new array: in C order, or with its axes ordered as the strides `like` are."""
        order = list(range(len(shape)))
        if like is not None:
            # A broadcast or one-element axis says nothing about order, so it keeps its place.
            telling = [axis for axis in order if like[axis] and shape[axis] > 1]
            ranked = sorted(telling, key=lambda axis: -abs(like[axis]))
            for place, axis in zip(telling, ranked, strict=True):
                order[place] = axis
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_c_contiguous(self) -> bool:
        return not self.size or self.strides == Layout.dense(self.shape, self.dtype).strides

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the array spans, as a half-open range about its first element."""
        if not self.size:
            return 0, 0
        spans = [(length - 1) * step for length, step in zip(self.shape, self.strides, strict=True)]
        return sum(s for s in spans if s < 0), sum(s for s in spans if s > 0) + self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether every element lies at a multiple of its own size."""
        steps = self.broadcast_strides(self.shape)
        return all(n % self.dtype.itemsize == 0 for n in (self.phase, *steps))

    @property
    def may_overlap_itself(self) -> bool:
        """False if each axis steps over all the faster ones, as in any view made by indexing."""
        span = self.dtype.itemsize
        for step, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and step < span:
                return self.size > 0
            span += step * (length - 1)
        return False

    def broadcast_strides(self, shape: Shape) -> Shape:
        """Return the strides with which this array is read as one of `shape`."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)


class Axis(NamedTuple):
    """One axis of a loop that several operands walk together."""

    length: int
    strides: tuple[int, ...]

    def with_stride(self, operand: int, stride: int) -> Axis:
        return Axis(self.length, (*self.strides[:operand], stride, *self.strides[operand + 1 :]))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        n in (1, m) for n, m in zip(reversed(shape), reversed(target), strict=False)
    )


def broadcast(shapes: Iterable[Shape]) -> Shape | None:
    """Return the common shape, or None if there is none. NumPy's own stops at 32 axes."""
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        left, right = ((1,) * (rank - len(s)) + s for s in (result, shape))
        result = tuple(m if n == 1 else n for n, m in zip(left, right, strict=True))
        if not broadcasts_to(shape, result):
            return None
    return result


def axes_of(shape: Shape, strides: Sequence[Shape]) -> list[Axis]:
    """Turn each operand's strides into each axis's strides."""
    return [Axis(length, tuple(s[i] for s in strides)) for i, length in enumerate(shape)]


def sort_axes(axes: Sequence[Axis], priority: Sequence[int]) -> list[Axis]:
    """Order `axes` fastest first, by the strides of the operands in `priority`."""

    def is_faster(a: Axis, b: Axis) -> bool:
        for operand in priority:
            left, right = abs(a.strides[operand]), abs(b.strides[operand])
            if left and right and left != right:
                return left < right
        return False

    # Broadcast axes make this a partial order, which an insertion sort tolerates.
    result: list[Axis] = []
    for axis in reversed(axes):
        if axis.length != 1:
            slower = (i for i, other in enumerate(result) if is_faster(axis, other))
            result.insert(next(slower, len(result)), axis)
    return result


def pack_axes(axes: Sequence[Axis], width: int) -> list[Axis]:
    """The same axes, with the first counted in packs of `width` elements."""
    inner, *others = axes
    return [Axis(inner.length // width, tuple(s * width for s in inner.strides)), *others]


def merge_axes(axes: Sequence[Axis], operands: int) -> list[Axis]:
    """Join neighbours (fastest first) that every operand walks as one. One axis always remains."""
    if any(axis.length == 0 for axis in axes):
        return [Axis(0, (0,) * operands)]
    result: list[Axis] = []
    for axis in axes:
        if axis.length == 1:
            continue
        if result and axis.strides == tuple(s * result[-1].length for s in result[-1].strides):
            result[-1] = Axis(result[-1].length * axis.length, result[-1].strides)
        else:
            result.append(axis)
    return result or [Axis(1, (0,) * operands)]


def count(axes: Iterable[Axis]) -> int:
    return prod(axis.length for axis in axes)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def common_power_of_two(n: int, most: int) -> int:
    """The largest that divides both. Unlike `math.gcd`, it takes a symbolic length."""
    power = most & -most
    while n % power:
        power //= 2
    return power


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1
