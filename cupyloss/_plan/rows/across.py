"""Plan rows whose class axis is slow in memory, with neighbouring threads on neighbouring rows."""

from __future__ import annotations

from cupyloss._core.layout import (
    VECTOR_BYTES,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._plan import tiles
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import MISALIGNED, divisor, in_steps, space
from cupyloss._plan.rows import records
from cupyloss._plan.rows.layout import MAX_BATCHES, RowLayout, Walk

MIN_DEPTH, MAX_DEPTH = 2, 8

REGISTERS = (16, 16, 12)
"""Those that hold a thread's batch, for one input, for two, and for more."""
COLUMNS = 32
"""A thread takes so many columns each time that it concludes its rows, or reads their states."""


def most_rows(layout: RowLayout) -> int:
    """Each row of a pack takes registers for its sums or its state."""
    return 4 if len(layout.inputs) == 1 else 2


def choose(layout: RowLayout) -> int | None:
    """Return the rows of a pack, if all operands that differ between rows are fastest across."""
    axes = [layout.columns, *layout.axes]
    moving = [slot for slot in layout.streams if any(axis.strides[slot] for axis in layout.axes)]
    if (
        not layout.rows
        or layout.length < tiles.MIN_SIDE
        or layout.streams[0] not in moving
        or any(tiles.fast_axis(axes, slot) != 1 for slot in moving)
    ):
        return None
    width = min(VECTOR_BYTES // 2 // max(map(layout.itemsize, layout.streams)), most_rows(layout))
    while layout.axes[0].length % width or any(
        layout.access_across(slot, width) in MISALIGNED for slot in layout.streams
    ):
        width //= 2
    return width


def plan(layout: RowLayout, width: int) -> Walk:
    device, tuning, problem = layout.device, layout.tuning, layout.builder.problem
    if layout.outputs or problem.weighs_columns:
        device = device.with_registers()
    registers = sum(ceil_div(width * layout.itemsize(slot), 4) for slot in layout.inputs)
    depth = floor_power_of_two(layout.tuned(REGISTERS) // registers)
    # Single 16-bit elements put so little in flight that a thread which only reads takes more.
    is_tiny = width * layout.column_bytes == 2 and not (layout.outputs or problem.weighs_columns)
    depth = min(max(depth, MIN_DEPTH), MAX_DEPTH * (1 + is_tiny))

    packs = [in_steps(layout.axes[0], width), *layout.axes[1:]]
    threads = device.block(is_small=layout.length < COLUMNS * 8)
    # Each of a pack's rows needs a thread to conclude it.
    lanes = min(device.wave, threads // width, ceil_power_of_two(count(packs)))
    # Where that leaves too few blocks, each takes only a cache line of every column.
    if count(packs) // lanes * records.most_parts(problem) < device.resident_tasks(threads):
        lanes = min(lanes, tuning.line_bytes // (width * layout.itemsize(layout.streams[0])))
    # Shared memory has each wave's sums of each row, and then the rows' states.
    sums_bytes = round_up(threads // device.wave * records.sum_bytes(problem), 8)
    row_bytes = sums_bytes + records.state_bytes(problem) * bool(layout.outputs)
    lanes = min(lanes, floor_power_of_two(device.shared_per_block // (width * row_bytes)))
    sharers, groups = threads // lanes, ceil_div(count(packs), lanes)

    is_cached = lanes * width * layout.length * layout.column_bytes <= tuning.across_cached_bytes
    is_second_pass = bool(layout.outputs) and layout.may_take_two_passes and not is_cached
    if is_second_pass:
        part_columns = sharers * COLUMNS
    elif layout.outputs:
        part_columns = layout.length
    else:
        needed = ceil_div(layout.length, MAX_BATCHES * sharers * depth)
        filling = min(device.resident_tasks(threads) // groups, layout.length // (sharers * depth))
        part_columns = layout.part_columns(max(needed, filling), 1)
    pitch = layout.parts(part_columns) * sharers
    return Walk(
        Skeleton("rows/across", "RowsAcross"),
        {slot: layout.access_across(slot, width) for slot in layout.streams},
        {
            "packs": space(packs),
            "groups": divisor(groups),
            "pitch": divisor(pitch),
            "row_stride": layout.axes[0].strides,
            "pitch_step": in_steps(layout.columns, pitch).strides,
            "states_start": lanes * width * sums_bytes,
        },
        {"kWidth": width, "kDepth": depth},
        groups=groups,
        threads=(lanes, sharers),
        shared=lanes * width * row_bytes,
        part_columns=part_columns,
        max_threads=device.max_threads,
        is_second_pass=is_second_pass,
    )
