"""Read a NumPy index: what it selects, and in which order the axes of the result come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cupyloss._core.blocks import blocks, first_set, part
from cupyloss._core.dtypes import all_below
from cupyloss._core.layout import Shape, broadcast, ceil_div
from cupyloss._core.replay import Sized
from cupyloss._core.symbols import Symbol


class Slice(NamedTuple):
    """A slice that can be part of a key, which Python's own cannot before 3.12."""

    start: int | None
    stop: int | None
    step: int | None

    def within(self, length: int) -> tuple[int, int, int]:
        """Its first position, count and step. Python's own `slice` would fix symbolic numbers."""
        step = self.step or 1
        ends = (0, length) if step > 0 else (length - 1, -1)
        first, last = (
            end if bound is None else min(max(bound + length * (bound < 0), min(ends)), max(ends))
            for bound, end in zip((self.start, self.stop), ends, strict=True)
        )
        return first, max(ceil_div(last - first, step), 0), step


class Mask(NamedTuple):
    shape: Shape


class Marker:
    """Stands for an array of integers. An Enum would hash in Python, on every call."""


INTEGERS = Marker()
Item: TypeAlias = int | Slice | Mask | Marker | EllipsisType | None


ONE_ARRAY: tuple[Item, ...] = (INTEGERS,)


def without_numbers(pattern: tuple[Item, ...]) -> tuple[tuple[Item, ...], Shape]:
    """Take out what may change from call to call, as sizes do: integers, bounds, masks' shapes."""
    if pattern is ONE_ARRAY:
        return pattern, ()
    numbers: list[int] = []

    def take(number: int) -> int:
        numbers.append(number)
        return 0

    return _replaced(pattern, take), tuple(numbers)


def with_numbers(pattern: tuple[Item, ...], numbers: Shape) -> tuple[Item, ...]:
    remaining = iter(numbers)
    return _replaced(pattern, lambda _: next(remaining))


def _replaced(pattern: tuple[Item, ...], new: Callable[[int], int]) -> tuple[Item, ...]:
    def replaced(item: Item) -> Item:
        if isinstance(item, Slice):
            start, stop = [None if bound is None else new(bound) for bound in item[:2]]
            return Slice(start, stop, item.step)
        if isinstance(item, Mask):
            return Mask(tuple(map(new, item.shape)))
        return new(item) if isinstance(item, int) else item

    return tuple(map(replaced, pattern))


class Kept(NamedTuple):
    """An axis of the result that a slice or None makes."""

    axis: int | None
    length: int
    step: int


class Selection(Sized):
    """An index, worked out against the shape of the indexed array."""

    def __init__(self, shape: Shape, pattern: Sequence[Item], arrays: Sequence[Shape]) -> None:
        """`arrays` are the shapes of the index arrays, with masks turned into flat positions."""
        self.shape = shape
        self.origin = [0] * len(shape)
        """The first cell that the integers and slices select."""
        self.kept: list[Kept] = []
        self.indexed: list[tuple[int, ...]] = []
        """The axes that each index array addresses: one, or as many as its mask had."""

        spare = _spare_axes(shape, pattern)
        advanced: list[int] = []
        axis = self.entry_axis = 0
        for place, item in enumerate(pattern if Ellipsis in pattern else (*pattern, ...)):
            if isinstance(item, int | Symbol | Mask | Marker):
                self.entry_axis = self.entry_axis if advanced else len(self.kept)
                advanced.append(place)
            axis += self._take(item, axis, spare)
        # The index arrays' axes stand where the arrays did, or first if something parts them.
        if advanced and advanced[-1] - advanced[0] >= len(advanced):
            self.entry_axis = 0

        entry_shape = broadcast(arrays)
        if entry_shape is None:
            shapes = " and ".join(map(str, arrays))
            raise IndexError(f"index: its arrays must broadcast together, got shapes {shapes}")
        self.entry_shape = entry_shape
        lengths = [kept.length for kept in self.kept]
        lengths[self.entry_axis : self.entry_axis] = entry_shape
        self.result_shape = tuple(lengths)
        self.extents = [prod(shape[axis] for axis in axes) for axes in self.indexed]
        if prod(entry_shape) and 0 in self.extents:
            empty = self.indexed[self.extents.index(0)][0]
            raise IndexError(f"index: axis {empty} of shape {shape} is empty, so no index is valid")

    def _take(self, item: Item, axis: int, spare: int) -> int:
        """Record what `item` selects from `axis` on, and return how many axes it uses."""
        if item is None:
            self.kept.append(Kept(None, 1, 0))
            return 0
        if item is Ellipsis:
            self.kept += [Kept(i, self.shape[i], 1) for i in range(axis, axis + spare)]
            return spare
        if isinstance(item, Mask):
            own = self.shape[axis : axis + len(item.shape)]
            if item.shape != own:
                raise IndexError(
                    f"index: the boolean mask at axis {axis} of shape {self.shape} must have "
                    f"shape {own}, got {item.shape}"
                )
            self.indexed.append(tuple(range(axis, axis + len(own))))
            return len(own)
        length = self.shape[axis]
        if isinstance(item, Slice):
            if item.step == 0:
                raise ValueError("index: a slice's step must not be 0")
            first, count, step = item.within(length)
            self.origin[axis] = first if count else 0
            self.kept.append(Kept(axis, count, step if count > 1 else 1))
        elif not isinstance(item, Marker):
            if not -length <= item < length:
                raise IndexError(f"index {item} {_out_of_range(axis, length)}")
            self.origin[axis] = item % length
        else:
            self.indexed.append((axis,))
        return 1

    def check_values(self, which: int, values: np.ndarray[Any, Any]) -> None:
        """Raise `IndexError` for the first entry of index array `which` that is out of range."""
        extent = self.extents[which]
        if not prod(self.entry_shape) or all_below(values, extent):
            return
        if -extent <= int(values.min()) <= int(values.max()) < extent:
            return
        for block in blocks(values.shape):
            bad = (part(values, block) < -extent) | (part(values, block) >= extent)
            if bad.any():
                position = first_set(bad, block)
                raise IndexError(
                    f"index {int(values[position])} at position {list(position)} "
                    f"{_out_of_range(self.indexed[which][0], extent)}"
                )


def _out_of_range(axis: int, length: int) -> str:
    return (
        f"is out of range for axis {axis} of length {length}: it must be in [{-length}, {length})"
    )


def _spare_axes(shape: Shape, pattern: Sequence[Item]) -> int:
    """How many axes the ellipsis stands for."""
    if sum(item is Ellipsis for item in pattern) > 1:
        raise IndexError("index may hold one ellipsis (...), got several")
    used = sum(
        len(item.shape) if isinstance(item, Mask) else item is not None and item is not Ellipsis
        for item in pattern
    )
    if used > len(shape):
        raise IndexError(f"index addresses {used} axes, but shape {shape} has only {len(shape)}")
    return len(shape) - used
