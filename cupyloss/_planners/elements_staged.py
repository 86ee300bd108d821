"""Plan an elementwise loss that stages only the inputs that disagree with its first."""

from __future__ import annotations

from cupyloss._layout import VECTOR_BYTES, Axis, ceil_div, count, round_up
from cupyloss._planners import tiles
from cupyloss._planners.builder import BLOCK_THREADS, Builder
from cupyloss._planners.occupancy import resident_tasks, spare_shared
from cupyloss._planners.packing import (
    Access,
    divisor,
    index_type,
    pack_access_beside,
    slot_mask,
    space,
)
from cupyloss._planners.plane import Plane
from cupyloss._spec import VALUE

# Shorter rows lose more at their ends, and in the margin, than packs gain.
MIN_COLUMNS = 256
# With wider elements, memory hides what a tile of every operand costs.
MAX_ITEMSIZE = 4
MAX_WIDTH = 8
# Neighbouring threads on one row, and the columns by which it may shift: a sector of 16 bits each.
LANES, MARGIN = 4, 16
# What a thread holds while the tile arrives. More spreads the cost of setting it up, but spills.
BYTES_IN_FLIGHT, MAX_DEPTH = 96, 6
# Where tiles down the rows are evened out, they keep to a multiple of this height.
HEIGHT_STEP = 4


def plan(builder: Builder, plane: Plane, read: list[int], written: list[int]) -> str | None:
    """Return None unless the results and the first input lie along long rows."""
    layouts, (columns, *joined), rows = builder.layouts, plane.columns, plane.rows
    # Stores gain most from alignment.
    lead = (*written, read[0])[0]
    itemsize = layouts[lead].dtype.itemsize
    staged = [s for s in (*read, *written) if columns.strides[s] and not plane.is_by_rows(s)]
    if (
        joined
        or columns.length < MIN_COLUMNS
        or itemsize > MAX_ITEMSIZE
        or not set(staged) <= set(read[1:])
        or not (layouts[lead].is_aligned and columns.strides[lead] == itemsize)
    ):
        return None

    width = min(VECTOR_BYTES // itemsize, MAX_WIDTH)
    access = {
        slot: pack_access_beside(layouts, slot, width, columns, [rows, *plane.outer], lead)
        for slot in (*read, *written)
        if slot not in staged
    }
    held = sum(_held_bytes(builder, slot, access[slot], width) for slot in read if slot in access)
    depth = max(min(BYTES_IN_FLIGHT // held, MAX_DEPTH), 1)
    # A row that is shifted back ends that much further on in its last window.
    reach = Axis(columns.length + MARGIN - width, columns.strides)

    teams = min(BLOCK_THREADS, builder.device.max_threads) // LANES
    height = ceil_div(rows.length, ceil_div(rows.length, teams))
    height = min(round_up(height, HEIGHT_STEP), rows.length)
    # Where rows are few, several teams share each.
    shares = teams // height
    threads = round_up(shares * height * LANES, builder.device.wave)
    # With multiprocessors to spare, smaller tiles are done sooner.
    resident = resident_tasks(builder.device, threads) * threads * width
    for packs in range(min(ceil_div(count([columns, rows, *plane.outer]), resident), depth), 0, -1):
        windows = ceil_div(reach.length, shares * packs * LANES * width)
        share = round_up(ceil_div(reach.length, windows * shares), LANES * width)
        span = share * shares
        shape = tiles.TileShape(
            rows, columns, plane.outer, height, span + MARGIN, height, threads, LANES, spacing=width
        )
        tiling = tiles.lay_out(builder, shape, staged, [])
        if tiling.nbytes <= spare_shared(builder.device, threads):
            break
    else:
        return None

    grid = [tiles.in_steps(reach, span), tiles.in_steps(rows, height), *plane.outer]
    blocks = builder.blocks(count(grid), sums=builder.sums)
    builder.launch(
        "each element, beside a staged tile",
        ("map_staged", "MapStaged"),
        builder.scalar_access(VALUE) | access | tiling.access,
        [
            *(space(grid), rows.strides, columns.strides),
            *(rows.length, columns.length, span, share, divisor(height), tiling.words),
        ],
        blocks,
        (threads, 1),
        tiling.nbytes,
        Index=index_type(builder.device, count(grid), reach.length, rows.length),
        kRank=len(grid),
        kWidth=width,
        kDepth=depth,
        kLanes=LANES,
        kMargin=MARGIN,
        kAlignedSlot=lead,
        kStagedSlots=slot_mask(staged),
    )
    builder.finish_sum(blocks)
    return "map, staged"


def _held_bytes(builder: Builder, slot: int, access: Access, width: int) -> int:
    """The registers that a pack takes. Elements that are loaded one by one get a word each."""
    size = builder.layouts[slot].dtype.itemsize
    if access == Access.VECTOR:
        return width * size
    return max(size, 4) * (1 if access == Access.BROADCAST else width)
