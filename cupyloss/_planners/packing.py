"""The host's side of the structs and template arguments in ``kernels_src/core``."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from math import gcd
from typing import TypeAlias

from cupyloss._dtypes import device_name
from cupyloss._layout import VECTOR_BYTES, Axis, DType, Layout, count
from cupyloss._plan import Device

Words: TypeAlias = "int | float | Sequence[Words]"
"""A geometry struct: 64-bit words, nested as its members are."""

MAX_RANK = 20
"""Of merged axes. Their strides must fit in the 4 KB that a kernel's arguments may take."""
MAX_BLOCKS = 1 << 21
"""HIP needs grid x block < 2^32. Kernels loop over whatever a grid of this size leaves."""


class Access(StrEnum):
    VECTOR = "kVector"
    PAIRED = "kPaired"
    SHIFTED = "kShifted"
    ADJACENT = "kAdjacent"
    BROADCAST = "kBroadcast"
    STRIDED = "kStrided"
    BYTEWISE = "kBytewise"


MISALIGNED = (Access.PAIRED, Access.SHIFTED, Access.ADJACENT)
"""Packs whose elements are neighbours, and take several loads all the same."""


def pack(words: Words) -> bytes:
    flat = list(_flatten(words))
    return struct.pack("".join("d" if type(w) is float else "q" for w in flat), *flat)


def _flatten(words: Words) -> Iterator[int | float]:
    if isinstance(words, int | float):
        yield words
    else:
        for part in words:
            yield from _flatten(part)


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


def operand(dtype: DType, access: Access) -> str:
    return f"Operand<{device_name(dtype)}, {access}>"


def slot_mask(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in slots)


def index_type(device: Device, *counts: int) -> str:
    return "i32" if max(counts) <= device.narrow_limit else "i64"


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
    width = gcd(most, length)
    while width > 1 and pack_access(layout, width, step, starts) != Access.VECTOR:
        width //= 2
    return width


def whole_operand(layout: Layout, width: int) -> str:
    """For packs that `widest_pack` allows."""
    return operand(layout.dtype, Access.VECTOR if width > 1 else scalar_access(layout))
