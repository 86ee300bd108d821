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
# Where arithmetic bounds the speed, as with 16-bit elements, more spreads the loop's own cost.
BYTES_IN_FLIGHT, HALF_BYTES_IN_FLIGHT = 64, 96
# A kernel that only sums is small enough for twice the threads, which then need half each.
SUMMING_BYTES_IN_FLIGHT = 32
MAX_DEPTH = 4
# For each multiprocessor. Tasks are all alike, so few blocks stay even, and end in fewer sums.
# Memory alone bounds 32-bit elements, which take the others: the last if they are stored too.
SUMMING_BLOCKS, LOADING_BLOCKS, STORING_BLOCKS = 16, 8, 24
# With fewer elements in the plane of the two fast axes, a tile does not pay for its barriers.
MIN_TILE_ELEMENTS = 256
# Of a tile's first input: its bytes, and by preference those of each of its rows.
TILE_INPUT_BYTES, TILE_ROW_BYTES = 16 * 1024, 256
# Tiles for each multiprocessor, as long as they have this many elements.
MIN_TILES, SMALL_TILE_ELEMENTS = 4, 2048
TILE_BYTES = 40 * 1024
TILE_THREADS, TILE_COLUMNS_PER_LANE = 128, 32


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
    if builder.is_one_block or len(axes) > tiles.MAX_RANK:
        return None
    for slot in slots:
        fast = tiles.fast_axis(axes, slot)
        if fast and axes[0].strides[slot]:
            columns = count(axes[: 2 if _sheaf(builder, axes, fast, slots) else 1])
            if columns * axes[fast].length >= MIN_TILE_ELEMENTS:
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
    in_flight = HALF_BYTES_IN_FLIGHT if itemsize == 2 else BYTES_IN_FLIGHT
    in_flight = in_flight if written else SUMMING_BYTES_IN_FLIGHT
    depth = max(min(in_flight // (width * max(moving, 1)), MAX_DEPTH), 1)

    threads = builder.threads()
    tasks = ceil_div(size, threads * width * depth)
    most = SUMMING_BLOCKS if itemsize != 4 else STORING_BLOCKS if written else LOADING_BLOCKS
    blocks = builder.blocks(tasks, sums=builder.sums, per_multiprocessor=most)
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


def _sheaf(builder: Builder, axes: Sequence[Axis], other: int, slots: Sequence[int]) -> Axis | None:
    """Join a short first axis with the next, if all operands that run along it do so unbroken."""
    first, second, rows = axes[0], axes[1], axes[other]
    if other == 1 or first.length * builder.layouts[slots[0]].dtype.itemsize >= TILE_ROW_BYTES:
        return None
    pairs = zip(first.strides, second.strides, strict=True)
    leaps = tuple(outer - first.length * inner for inner, outer in pairs)
    is_broken = any(leaps[slot] and tiles.fast_axis([first, rows], slot) != 1 for slot in slots)
    return None if is_broken else Axis(first.length, leaps)


def _plan_tiles(
    builder: Builder, axes: list[Axis], other: int, read: list[int], written: list[int]
) -> str:
    layouts, threads = builder.layouts, builder.threads(TILE_THREADS)
    still = [s for s in read if layouts[s].is_aligned and not any(a.strides[s] for a in axes)]
    moving = [slot for slot in read if slot not in still]
    columns, rows, itemsize = axes[0], axes[other], layouts[read[0]].dtype.itemsize
    outer = [axis for i, axis in enumerate(axes) if i not in (0, other)]
    steps, unit = columns, 1
    if sheaf := _sheaf(builder, axes, other, [*read, *written]):
        steps, unit = outer.pop(0), columns.length
        columns = Axis(unit * steps.length, columns.strides)

    budget = min(TILE_BYTES, builder.device.shared_per_block)
    # With multiprocessors to spare, smaller tiles are done sooner.
    spread = floor_power_of_two(count(axes) // (MIN_TILES * builder.device.multiprocessors))
    elements = min(TILE_INPUT_BYTES // itemsize, max(spread, SMALL_TILE_ELEMENTS))
    # Where one side is short the other makes up for it.
    width = max(elements // ceil_power_of_two(rows.length), TILE_ROW_BYTES // itemsize)
    across = min(ceil_power_of_two(ceil_div(width, unit)), steps.length)
    height = floor_power_of_two(elements // (across * unit))
    while True:
        width = across * unit
        lanes = min(floor_power_of_two(width // TILE_COLUMNS_PER_LANE), threads)
        room = min(height, rows.length)
        shape = tiles.TileShape(rows, columns, outer, height, width, room, threads, lanes, sheaf)
        tiling = tiles.lay_out(builder, shape, moving, written)
        if tiling.nbytes <= budget:
            break
        if height >= width or across == 1:
            height //= 2
        else:
            across = ceil_div(across, 2)

    grid = [tiles.in_steps(steps, across), tiles.in_steps(rows, height), *outer]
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
        kLanes=lanes,
        kByRows=tiling.by_rows,
        kLeaps=sheaf is not None,
    )
    builder.finish_sum(blocks)
    return "map, tiles"
