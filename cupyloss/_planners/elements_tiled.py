"""Plan an elementwise loss whose operands pass through tiles in shared memory."""

from __future__ import annotations

from cupyloss._layout import Axis, ceil_div, ceil_power_of_two, count, floor_power_of_two
from cupyloss._planners import tiles
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, index_type, space
from cupyloss._planners.plane import Plane
from cupyloss._spec import VALUE

# Of a tile's first input: its bytes, and by preference those of each of its rows.
INPUT_BYTES, ROW_BYTES = 16 * 1024, 256
# Tiles for each multiprocessor, as long as they have this many elements.
MIN_TILES, SMALL_TILE_ELEMENTS = 4, 2048
TILE_BYTES = 40 * 1024
THREADS, COLUMNS_PER_LANE = 128, 32


def plan(builder: Builder, plane: Plane, read: list[int], written: list[int]) -> str:
    layouts = builder.layouts
    rows, outer, axes = plane.rows, plane.outer, [*plane.columns, plane.rows, *plane.outer]
    still = [s for s in read if layouts[s].is_aligned and not any(a.strides[s] for a in axes)]
    moving = [slot for slot in read if slot not in still]
    # A tile takes the first of two joined axes whole.
    first, steps, itemsize = plane.columns[0], plane.columns[-1], layouts[read[0]].dtype.itemsize
    columns, unit = Axis(count(plane.columns), first.strides), count(plane.columns[:-1])
    leaps = tuple(far - unit * near for near, far in zip(first.strides, steps.strides, strict=True))
    sheaf = Axis(unit, leaps) if unit > 1 else None

    budget = min(TILE_BYTES, builder.device.shared_per_block)
    # With multiprocessors to spare, smaller tiles are done sooner.
    spread = floor_power_of_two(count(axes) // (MIN_TILES * builder.device.multiprocessors))
    elements = min(INPUT_BYTES // itemsize, max(spread, SMALL_TILE_ELEMENTS))
    # Joined axes leave rows too short to keep a larger block busy.
    threads = builder.threads(THREADS if sheaf else max(THREADS, elements // COLUMNS_PER_LANE))
    # Where one side is short the other makes up for it.
    width = max(elements // ceil_power_of_two(rows.length), ROW_BYTES // itemsize)
    across = min(ceil_power_of_two(ceil_div(width, unit)), steps.length)
    height = floor_power_of_two(elements // (across * unit))
    while True:
        width = across * unit
        lanes = min(floor_power_of_two(width // COLUMNS_PER_LANE), threads)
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
