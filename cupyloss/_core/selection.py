"""Read a NumPy index: what it selects, and in which order the axes of the result come."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cupyloss._core.blocks import blocks, first_set, part
from cupyloss._core.dtypes import all_below
from cupyloss._core.layout import Shape, broadcast


class Slice(NamedTuple):
    """A slice that can be part of a key, which Python's own cannot before 3.12."""

    start: int | None
    stop: int | None
    step: int | None


class Mask(NamedTuple):
    shape: Shape


class Marker:
    """Stands for an array of integers. An Enum would hash in Python, on every call."""


INTEGERS = Marker()
Item: TypeAlias = int | Slice | Mask | Marker | EllipsisType | None


class Kept(NamedTuple):
    """An axis of the result that a slice or None makes."""

    axis: int | None
    length: int
    step: int


class Selection:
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
            if isinstance(item, int | Mask | Marker):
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
            chosen = range(length)[slice(*item)]
            self.origin[axis] = chosen.start if chosen else 0
            self.kept.append(Kept(axis, len(chosen), chosen.step if len(chosen) > 1 else 1))
        elif isinstance(item, int):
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
