"""Plan an elementwise loss."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    merge_axes,
    sort_axes,
)
from cupyloss._plan import Plan
from cupyloss._planners import fold, tiles
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, index_type, pack_access, scalar_access, space
from cupyloss._spec import SAMPLE_WEIGHT, UPSTREAM, VALUE

MAX_WIDTH = 8
# What each thread has in flight. With a multiprocessor's thousand threads this covers the latency.
BYTES_IN_FLIGHT = 64
# A kernel that only sums is small enough for twice the threads, which then need half each.
SUMMING_BYTES_IN_FLIGHT = 32
MAX_DEPTH = 4
# For each multiprocessor. Tasks are all alike, so few blocks stay even, and end in fewer sums.
SUMMING_BLOCKS = 16
# Below this stride neighbouring threads share cache lines, and a tile gains nothing.
SCATTERED_STRIDE = 64
TILE_SIDE = 64
TILE_BYTES = 40 * 1024
TILE_COLUMNS_PER_LANE = 8


def plan(builder: Builder) -> Plan:
    problem = builder.problem
    read = [*builder.inputs, *(s for s in (SAMPLE_WEIGHT, UPSTREAM) if s in builder.layouts)]
    written = list(builder.outputs)
    if VALUE in problem.request.results and not problem.reduced:
        written.append(VALUE)
    slots = [read[0], *written, *read[1:]]
    axes = merge_axes(sort_axes(builder.axes(problem.shape, slots), slots), problem.spec.slot_count)

    regime = "fold"
    if written or builder.sums:
        other = _disagreeing_axis(builder, axes, slots)
        if other is None:
            regime = _plan_packs(builder, axes, read, written)
        else:
            regime = _plan_tiles(builder, axes, other, read, written)
    for slot in problem.folded:
        fold.plan_elements(builder, slot, read)
    return builder.plan(regime, axes)


def _disagreeing_axis(builder: Builder, axes: Sequence[Axis], slots: Sequence[int]) -> int | None:
    """The fast axis of an operand that the first axis would read scattered, if tiles can help."""
    if builder.is_one_block or axes[0].length < tiles.MIN_SIDE or len(axes) > tiles.MAX_RANK:
        return None
    for slot in slots:
        fast = tiles.fast_axis(axes, slot)
        is_scattered = abs(axes[0].strides[slot]) >= SCATTERED_STRIDE
        if fast and is_scattered and axes[fast].length >= tiles.MIN_SIDE:
            return fast
    return None


def _is_linear(axes: Sequence[Axis], slot: int) -> bool:
    """Whether an operand's offset is a multiple of the flat position."""
    return len(merge_axes([Axis(axis.length, (axis.strides[slot],)) for axis in axes], 1)) == 1


def _plan_packs(builder: Builder, axes: list[Axis], read: list[int], written: list[int]) -> str:
    layouts, lead, size = builder.layouts, read[0], count(axes)
    itemsize = layouts[lead].dtype.itemsize
    width = min(VECTOR_BYTES // itemsize, MAX_WIDTH)
    straddles = len(axes) > 1 and axes[0].length % width != 0
    if (size > 1 and axes[0].strides[lead] != itemsize) or (
        straddles and not _is_linear(axes, lead)
    ):
        width, straddles = 1, False

    access = builder.scalar_access(VALUE)
    for slot in (*read, *written):
        layout, outer = layouts[slot], [] if straddles else [a.strides[slot] for a in axes[1:]]
        if straddles and not _is_linear(axes, slot):
            access[slot] = scalar_access(layout)
        else:
            access[slot] = pack_access(layout, width, axes[0].strides[slot], [layout.phase, *outer])
    moving = sum(layouts[s].dtype.itemsize for s in read if access[s] != Access.BROADCAST)
    in_flight = BYTES_IN_FLIGHT if written else SUMMING_BYTES_IN_FLIGHT
    depth = max(min(in_flight // (width * max(moving, 1)), MAX_DEPTH), 1)

    threads = builder.threads()
    tasks = ceil_div(size, threads * width * depth)
    blocks = builder.blocks(tasks, sums=builder.sums, per_multiprocessor=SUMMING_BLOCKS)
    builder.launch(
        "each element",
        ("map", "Map"),
        access,
        space(axes),
        blocks,
        (threads, 1),
        Index=index_type(builder.device, size),
        kRank=len(axes),
        kWidth=width,
        kDepth=depth,
        kStraddles=straddles,
    )
    builder.finish_sum(blocks)
    return "map, straddling packs" if straddles else "map, packs" if width > 1 else "map, scalars"


def _plan_tiles(
    builder: Builder, axes: list[Axis], other: int, read: list[int], written: list[int]
) -> str:
    columns, rows = axes[0], axes[other]
    outer = [axis for i, axis in enumerate(axes) if i not in (0, other)]
    layouts, threads = builder.layouts, builder.threads()
    still = [s for s in read if layouts[s].is_aligned and not any(a.strides[s] for a in axes)]
    moving = [slot for slot in read if slot not in still]
    budget = min(TILE_BYTES, builder.device.shared_per_block)
    # Where one side is short the other makes up for it.
    width = min(TILE_SIDE**2 // min(ceil_power_of_two(rows.length), TILE_SIDE), columns.length)
    height = floor_power_of_two(TILE_SIDE**2 // width)
    while True:
        lanes = min(floor_power_of_two(width // TILE_COLUMNS_PER_LANE), threads)
        shape = tiles.TileShape(
            rows, columns, outer, height, width, min(height, rows.length), lanes
        )
        tiling = tiles.lay_out(builder, shape, moving, written)
        if tiling.nbytes <= budget:
            break
        height, width = (height // 2, width) if height >= width else (height, ceil_div(width, 2))

    grid = [tiles.in_steps(columns, width), tiles.in_steps(rows, height), *outer]
    blocks = builder.blocks(count(grid), sums=builder.sums)
    builder.launch(
        "each element, through tiles",
        ("map_tiled", "MapTiled"),
        builder.scalar_access(VALUE) | tiling.access | dict.fromkeys(still, Access.BROADCAST),
        [space(grid), rows.length, columns.length, height, width, tiling.words],
        blocks,
        (lanes, threads // lanes),
        tiling.nbytes,
        Index=index_type(builder.device, count(grid)),
        kRank=len(grid),
        kColumnsAdjacent=False,
    )
    builder.finish_sum(blocks)
    return "map, tiles"
