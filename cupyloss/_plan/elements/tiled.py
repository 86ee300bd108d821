"""Plan an elementwise loss whose operands pass through tiles in shared memory."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, ceil_power_of_two, count, floor_power_of_two
from cupyloss._core.slots import VALUE
from cupyloss._plan import tiles
from cupyloss._plan.elements.layout import ElementLayout, Plane
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, in_steps, space

LANE_COLUMNS = 32


def plan(layout: ElementLayout, plane: Plane) -> None:
    builder, (columns, rows, outer) = layout.builder, plane
    device, tuning, itemsize = builder.device, builder.tuning, builder.itemsize(layout.read[0])
    still = [
        slot
        for slot in layout.read
        if builder.layouts[slot].is_aligned and not any(x.strides[slot] for x in layout.axes)
    ]
    moving = [slot for slot in layout.read if slot not in still]

    # With multiprocessors to spare, smaller tiles are done sooner.
    even_share = floor_power_of_two(
        count(layout.axes) // device.resident_tasks(tuning.block_threads)
    )
    smallest = tuning.small_block_threads * LANE_COLUMNS // 2
    elements = min(tuning.element_tile_bytes // itemsize, max(even_share, smallest))
    threads = builder.threads(max(tuning.small_block_threads, elements // LANE_COLUMNS))
    # Where one side is short the other makes up for it.
    width = max(elements // ceil_power_of_two(rows.length), 2 * tuning.line_bytes // itemsize)
    width = min(width, columns.length)
    height = floor_power_of_two(elements // width)
    while True:
        lanes = min(floor_power_of_two(width // LANE_COLUMNS), threads)
        room = min(height, rows.length)
        shape = tiles.TileShape(rows, columns, outer, height, width, room, threads, lanes)
        tiling = tiles.lay_out(builder, shape, moving, layout.written)
        if tiling.nbytes < min(3 * tuning.element_tile_bytes, device.shared_per_block):
            break
        height, width = (height // 2, width) if height >= width else (height, ceil_div(width, 2))

    grid = [in_steps(columns, width), in_steps(rows, height), *outer]
    blocks = builder.blocks(count(grid), sums=builder.sums)
    builder.launch(
        "each element, through tiles",
        Skeleton("elements/tiled", "ElementsTiled"),
        builder.scalar_access(VALUE) | tiling.access | dict.fromkeys(still, Access.BROADCAST),
        {
            "tiles": space(grid),
            "rows": rows.length,
            "columns": columns.length,
            "tile_rows": height,
            "tile_columns": width,
            "tile": tiling.geometry,
        },
        blocks,
        (lanes, threads // lanes),
        shared=tiling.nbytes,
        Index=device.index_type(count(grid)),
        kRank=len(grid),
        kLanes=lanes,
        kByRows=tiling.by_rows,
    )
    builder.finish_sum(blocks)
