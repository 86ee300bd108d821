"""Plan the gradient of rows whose slow columns lie back to back, and begin inside sectors."""

from __future__ import annotations

from cupyloss._core.layout import VECTOR_BYTES, Axis, ceil_div, count, floor_power_of_two, round_up
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, divisor, in_steps, pack_access_beside, space
from cupyloss._plan.rows import across
from cupyloss._plan.rows.layout import RowLayout, Walk

PACKS = 16
"""A thread takes about so many for each time that it reads the states of its rows."""
FLIGHT_BYTES = 64
"""What a thread loads at once."""


def choose(layout: RowLayout) -> int | None:
    """Return the elements of a pack, where `across` would give the gradient a launch of its own."""
    if not any(map(layout.splits_sectors, layout.outputs)) or not (width := across.choose(layout)):
        return None
    rows, *outer = layout.axes
    if not across.plan(layout, width).is_second_pass:
        return None
    width = min(VECTOR_BYTES // max(map(layout.itemsize, layout.streams)), across.most_rows(layout))
    layouts, lead = layout.builder.layouts, layout.outputs[0]
    for slot in layout.streams:
        access = pack_access_beside(layouts, slot, width, rows, outer, lead)
        if (
            access != Access.VECTOR
            or layout.columns.strides[slot] != rows.length * rows.strides[slot]
        ):
            return None
    return width


def plan(layout: RowLayout, width: int) -> Walk:
    device, lead, (rows, *outer) = layout.device, layout.outputs[0], layout.axes
    planes = outer or [Axis(1, (0,) * len(rows.strides))]
    # So many columns are whole sectors, however many rows there are.
    alignment = layout.tuning.sector_bytes // layout.itemsize(lead)
    pitch = round_up(ceil_div(layout.length, PACKS), alignment)
    threads = device.block(is_small=True)
    groups = ceil_div(pitch * rows.length, threads * width)
    depth = floor_power_of_two(FLIGHT_BYTES // (width * layout.column_bytes))
    return Walk(
        Skeleton("rows/planes", "RowsPlanes"),
        dict.fromkeys(layout.streams, Access.VECTOR),
        {
            "planes": space(planes),
            "groups": divisor(groups),
            "rows": divisor(rows.length),
            "pitch": divisor(pitch),
            "row_stride": rows.strides,
            "pitch_step": in_steps(layout.columns, pitch).strides,
            "alignment": alignment,
        },
        {
            "kRank": len(planes),
            "kWidth": width,
            "kDepth": depth,
            "kAlignedSlot": lead,
            "Index": device.index_type(
                (layout.length + pitch) * rows.length, groups * count(planes), layout.rows
            ),
        },
        groups=groups * count(planes),
        threads=(threads, 1),
        part_columns=layout.length,
        max_threads=device.with_registers().max_threads,
        is_second_pass=True,
    )
