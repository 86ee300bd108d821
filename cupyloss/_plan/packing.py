"""The host's side of the structs and template arguments in ``kernels_src/core``."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from cupyloss._core.dtypes import device_name
from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    DType,
    Layout,
    ceil_div,
    common_power_of_two,
    count,
)
from cupyloss._core.symbols import Symbol, apply, value_of

Words: TypeAlias = "int | float | Sequence[Words] | Geometry"
Geometry: TypeAlias = dict[str, Words]
"""A struct of 64-bit words, by the names of its members. The compiler checks that they agree."""

MAX_RANK = 20
"""Of merged axes. Their strides must fit in the 4 KB that a kernel's arguments may take."""


class Access(StrEnum):
    VECTOR = "kVector"
    PAIRED = "kPaired"
    SHIFTED = "kShifted"
    ADJACENT = "kAdjacent"
    BROADCAST = "kBroadcast"
    STRIDED = "kStrided"
    BYTEWISE = "kBytewise"
    COUNTER = "kCounter"


MISALIGNED = (Access.PAIRED, Access.SHIFTED, Access.ADJACENT)
"""Packs whose elements are neighbours, and take several loads all the same."""


class Struct(NamedTuple):
    data: bytes
    nbytes: int
    offsets: tuple[tuple[str, int], ...]
    """Of each member, by its name."""


def pack(geometry: Geometry, start: int = 0) -> Struct:
    """Lay out a struct from its offset `start` on."""
    flat: list[Any] = []
    members = []

    def append(words: Words, name: str) -> None:
        if isinstance(words, dict):
            for member, part in words.items():
                path = f"{name}.{member}" if name else member
                if not isinstance(part, dict):
                    members.append((path, start + 8 * len(flat)))
                append(part, path)
        elif isinstance(words, tuple | list):
            for number, part in enumerate(words):
                append(part, f"{name}[{number}]")
        else:
            flat.append(words)

    append(geometry, "")
    # Most words are the same for a whole class of sizes, so their runs are packed only once.
    formats, parts = "", list[Any]()
    for is_symbolic, run in groupby(flat, lambda word: type(word) is Symbol):
        words = list(run)
        own = "".join("d" if type(value_of(word)) is float else "q" for word in words)
        formats += own if is_symbolic else f"{8 * len(words)}s"
        parts += words if is_symbolic else [struct.pack(own, *words)]
    return Struct(apply(struct.Struct(formats).pack, *parts), 8 * len(flat), tuple(members))


def divisor(value: int) -> Words:
    """For n < 2^31, n // value is (umulhi(n, magic) + n) >> shift."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


def space(axes: Sequence[Axis]) -> Words:
    if len(axes) > MAX_RANK:
        raise ValueError(
            f"the arrays have {len(axes)} axes that cannot be merged, and the GPU takes "
            f"{MAX_RANK}: give the arrays one layout, for example with cupy.ascontiguousarray"
        )
    return count(axes), [divisor(axis.length) for axis in axes], [axis.strides for axis in axes]


def in_steps(axis: Axis, step: int) -> Axis:
    return Axis(ceil_div(axis.length, step), tuple(stride * step for stride in axis.strides))


def operand(dtype: DType, access: Access) -> str:
    return f"Operand<{device_name(dtype)}, {access}>"


def type_list(names: Iterable[str]) -> str:
    return f"List<{', '.join(names)}>"


def slot_mask(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in slots)


def scalar_access(layout: Layout) -> Access:
    return Access.STRIDED if layout.is_aligned else Access.BYTEWISE


def pack_access(layout: Layout, width: int, step: int, starts: Sequence[int]) -> Access:
    """How to reach packs of `width` elements, `step` apart, at `starts[0]` plus the others."""
    size = layout.dtype.itemsize
    if width == 1 or not layout.is_aligned or step not in (0, size):
        return scalar_access(layout)
    if step == 0:
        return Access.BROADCAST
    alignment = min(width * size, VECTOR_BYTES)
    if not any(start % alignment for start in starts):
        return Access.VECTOR
    if layout.dtype.kind in "iu" or size != 2 or any(start % 4 for start in starts[1:]):
        return Access.ADJACENT
    return Access.SHIFTED if starts[0] % 4 else Access.PAIRED


def pack_access_beside(
    layouts: Mapping[int, Layout],
    slot: int,
    width: int,
    along: Axis,
    others: Sequence[Axis],
    aligned: int | None = None,
) -> Access:
    """Where packs begin as suits the operand `aligned`, another gains only if it is in step."""

    def starts(slot: int) -> list[int]:
        return [layouts[slot].phase, *(axis.strides[slot] for axis in others)]

    offsets = starts(slot)
    if aligned is not None:
        own, lead = (layouts[s].dtype.itemsize for s in (slot, aligned))
        offsets = [a - b // lead * own for a, b in zip(offsets, starts(aligned), strict=True)]
    return pack_access(layouts[slot], width, along.strides[slot], offsets)


def widest_pack(layout: Layout, most: int, length: int, step: int, starts: Sequence[int]) -> int:
    """The most elements that are one aligned load, along an axis of `length` that they divide."""
    width = common_power_of_two(length, most)
    while width > 1 and pack_access(layout, width, step, starts) != Access.VECTOR:
        width //= 2
    return width


def whole_operand(layout: Layout, width: int) -> str:
    """For packs that `widest_pack` allows."""
    return operand(layout.dtype, Access.VECTOR if width > 1 else scalar_access(layout))
