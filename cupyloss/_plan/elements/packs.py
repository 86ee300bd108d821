"""Plan an elementwise loss in packs along the first input's fast axis. This takes any layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    common_power_of_two,
    count,
    floor_power_of_two,
    merge_axes,
)
from cupyloss._core.slots import VALUE
from cupyloss._plan.elements.layout import ElementLayout
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, pack_access, slot_mask, space

MAX_DEPTH = 4


class Packs(NamedTuple):
    width: int
    straddle: bool = False
    """Whether a pack may reach from one row into the next."""


def choose(layout: ElementLayout) -> Packs:
    axes, lead = layout.axes, layout.read[0]
    itemsize, columns = layout.builder.itemsize(lead), axes[0].length
    width = VECTOR_BYTES // max(itemsize, 2)
    if count(axes) > 1 and abs(axes[0].strides[lead]) != itemsize:
        return Packs(1)
    if len(axes) == 1 or columns % width == 0:
        return Packs(width)
    # Where rows have gaps between them, packs of half the width beat a load for each element.
    if not _is_linear(axes, lead) and 2 * common_power_of_two(columns, width) == width > 2:
        return Packs(width // 2)
    return Packs(width, straddle=True)


def plan(layout: ElementLayout, packs: Packs) -> None:
    builder, axes, width = layout.builder, layout.axes, packs.width
    slots = (*layout.slots, *layout.counters)
    scattered = [slot for slot in slots if packs.straddle and not _is_linear(axes, slot)]
    access = {s: _access(layout, width, s, is_scattered=s in scattered) for s in layout.slots}
    held = [slot for slot in layout.read if access[slot] != Access.BROADCAST or slot in scattered]
    depth = _depth(layout, width * max(sum(map(builder.itemsize, held)), 1))

    threads, (usual, loading, storing) = builder.threads(), builder.tuning.element_blocks
    most = usual if builder.itemsize(slots[0]) != 4 else storing if layout.written else loading
    tasks = ceil_div(count(axes), threads * width * depth)
    blocks = builder.blocks(tasks, sums=builder.sums, per_multiprocessor=most)
    builder.launch(
        "each element",
        Skeleton("elements/packs", "ElementsPacks"),
        builder.scalar_access(VALUE) | access | dict.fromkeys(layout.counters, Access.COUNTER),
        {"labels": builder.labels, "space": space(axes)},
        blocks,
        (threads, 1),
        Index=builder.device.index_type(count(axes)),
        kRank=len(axes),
        kWidth=width,
        kDepth=depth,
        kScatteredSlots=slot_mask(scattered),
        kSpan=min(floor_power_of_two(axes[0].length + 1), width) if scattered else width,
    )
    builder.finish_sum(blocks)


def _depth(layout: ElementLayout, pack_bytes: int) -> int:
    tuning = layout.builder.tuning
    if not layout.written:
        return min(max(tuning.reading_flight_bytes // pack_bytes, 1), MAX_DEPTH)
    if layout.builder.itemsize(layout.read[0]) != 2:
        return min(max(tuning.flight_bytes // pack_bytes, 1), MAX_DEPTH)
    # Wide weights beside 16-bit inputs should not leave a thread with a single pack.
    least = 2 if pack_bytes <= tuning.flight_bytes else 1
    return min(max(tuning.half_flight_bytes // pack_bytes, least), MAX_DEPTH)


def _is_linear(axes: Sequence[Axis], slot: int) -> bool:
    """Whether an operand's offset is a multiple of the flat position."""
    return len(merge_axes([Axis(axis.length, (axis.strides[slot],)) for axis in axes], 1)) == 1


def _access(layout: ElementLayout, width: int, slot: int, *, is_scattered: bool) -> Access:
    array, axes = layout.builder.layouts[slot], layout.axes
    step = axes[0].strides[slot]
    if is_scattered:
        # As for packs that begin at any element.
        return pack_access(array, width, step, [array.phase, array.dtype.itemsize])
    # Packs follow the flat position, so only the gaps can put them out of step.
    gaps = (axes[i].strides[slot] - count(axes[:i]) * step for i in range(1, len(axes)))
    return pack_access(array, width, step, [array.phase, *gaps])
