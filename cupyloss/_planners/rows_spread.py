"""Plan the launch that writes a gradient from its rows' states, if the class axis is slow."""

from __future__ import annotations

from math import gcd

from cupyloss._layout import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
)
from cupyloss._planners import tiles
from cupyloss._planners.occupancy import roomy
from cupyloss._planners.packing import Access, divisor, index_type, scalar_access, space
from cupyloss._planners.row_layout import Regime, RowLayout

THREADS = 128
# The rows of a pack, each of which takes registers for its state.
MAX_WIDTH = 4
# The registers of a batch.
BATCH_WORDS = 32
# What a thread takes for each time that it reads its states. With more, blocks drift apart.
THREAD_LAPS = 8
# A wave should cover one stretch of memory. This also leaves a thread for each peeled element.
MIN_LAP_PACKS = 32


def choose(layout: RowLayout) -> Regime:
    builder, rows = layout.builder, layout.axes[0]
    device = roomy(builder.device)
    slabs = layout.axes[1:] or [Axis(1, (0,) * len(rows.strides))]
    lead, itemsize = layout.outputs[0], layout.itemsize(layout.outputs[0])
    width = min(VECTOR_BYTES // max(map(layout.itemsize, layout.streams)), MAX_WIDTH)
    if builder.problem.weighs_columns:
        # A thread reads only the weights of a pack's first and last column.
        width = min(width, floor_power_of_two(rows.length + 1))
    alignment = SECTOR_BYTES // itemsize

    is_packed = builder.layouts[lead].is_aligned and rows.strides[lead] == itemsize
    if is_packed and layout.is_dense(lead) and not layout.is_woven:
        starts = (builder.layouts[lead].phase, *(axis.strides[lead] for axis in slabs))
        has_tail = rows.length * layout.length % width != 0
        peels = has_tail or any(start % SECTOR_BYTES for start in starts)
    else:
        peels, alignment = False, 1
        width = gcd(width, rows.length) if is_packed else 1
    least_packs = 1 if layout.is_woven else MIN_LAP_PACKS
    lap_columns = max(
        alignment // gcd(alignment, rows.length),
        ceil_power_of_two(ceil_div(least_packs * width, rows.length)),
    )
    lap_packs, laps = lap_columns * rows.length // width, ceil_div(layout.length, lap_columns)

    depth = min(floor_power_of_two(BATCH_WORDS // layout.pack_words(width)), THREAD_LAPS)
    shares = tiles.in_steps(Axis(laps, (lap_packs, 0)), THREAD_LAPS)
    # Woven slabs share sectors, so a wave takes the same column of several.
    later = [shares, Axis(count(slabs), (0, 1))]
    tasks = [Axis(lap_packs, (1, 0)), *(later[::-1] if layout.is_woven else later)]
    threads = min(THREADS, device.max_threads)
    return Regime(
        name="rows, across",
        skeleton=("rows_spread", "RowsSpread"),
        access=_access(layout, width, lead if peels else None),
        geometry=[
            *(space(tasks), space(slabs), divisor(rows.length), divisor(lap_packs)),
            *(rows.strides, tiles.in_steps(layout.columns, lap_columns).strides),
            *(lap_columns.bit_length() - 1, THREAD_LAPS, alignment),
        ],
        groups=count(tasks),
        groups_per_block=threads,
        threads=(threads, 1),
        shared=0,
        part_columns=layout.length,
        max_threads=device.max_threads,
        is_second_pass=True,
        config={
            "Index": index_type(device, count(tasks), layout.rows, rows.length * layout.length),
            "kRank": len(slabs),
            "kWidth": width,
            "kDepth": depth,
            "kAlignedSlot": lead if peels else -1,
        },
    )


def _access(layout: RowLayout, width: int, aligned: int | None) -> dict[int, Access]:
    rows, *slabs = layout.axes
    straddles = aligned is not None or rows.length % width != 0
    access = {}
    for slot in layout.streams:
        if layout.is_dense(slot):
            access[slot] = layout.pack_access(slot, width, rows, slabs, aligned)
        elif straddles:
            access[slot] = scalar_access(layout.builder.layouts[slot])
        else:
            access[slot] = layout.pack_access(slot, width, rows, [layout.columns, *slabs])
    return access
