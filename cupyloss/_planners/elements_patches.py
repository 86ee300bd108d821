"""Plan an elementwise loss whose threads transpose patches in their registers."""

from __future__ import annotations

from itertools import product

from cupyloss._layout import VECTOR_BYTES, Axis, ceil_div, count, round_up
from cupyloss._planners.builder import Builder
from cupyloss._planners.occupancy import roomy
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

# Of the first input's packs, and the rows of a patch, each by preference.
PACK_BYTES, HEIGHTS = (VECTOR_BYTES, VECTOR_BYTES // 2), (4, 2)
MAX_WIDTH = 8
# What a thread reads, all of which it holds in registers.
MAX_PATCH_BYTES = 128
THREADS = 128
# What a block takes of each row of the first input, unless the rows are too few to fill it.
RUN_BYTES = 128


def plan(builder: Builder, plane: Plane, read: list[int], written: list[int]) -> str | None:
    """Return None unless some patch is whole, aligned packs of every operand."""
    layouts, itemsize = builder.layouts, builder.layouts[read[0]].dtype.itemsize
    for pack_bytes, height in product(PACK_BYTES, HEIGHTS):
        width = min(pack_bytes // itemsize, MAX_WIDTH)
        if count(plane.columns) % width or plane.rows.length % height:
            continue
        access = {slot: _access(builder, plane, slot, width, height) for slot in (*read, *written)}
        moving = sum(layouts[s].dtype.itemsize for s in read if access[s] == Access.VECTOR)
        is_packed = set(access.values()) <= {Access.VECTOR, Access.BROADCAST}
        if is_packed and width * height * moving <= MAX_PATCH_BYTES:
            _launch(builder, plane, access, width, height, RUN_BYTES // (width * itemsize))
            return "map, patches"
    return None


def _access(builder: Builder, plane: Plane, slot: int, width: int, height: int) -> Access:
    if plane.is_by_rows(slot):
        along, length, others = plane.columns[0], width, [plane.rows]
    else:
        along, length, others = plane.rows, height, plane.columns
    return pack_access_beside(builder.layouts, slot, length, along, [*others, *plane.outer])


def _share(length: int, wanted: int) -> int:
    """All of a short `length`, or else the least that covers it in as few steps as `wanted`."""
    return length if length <= 2 * wanted else ceil_div(length, ceil_div(length, wanted))


def _block(builder: Builder, across: int, down: int, wanted_lanes: int) -> tuple[int, int]:
    """How many patches a block takes each way. Either may be up to twice its share."""
    threads = min(THREADS, builder.device.max_threads // 4)
    lanes = _share(across, min(max(wanted_lanes, threads // down), threads))
    # An even number of packs keeps neighbouring blocks out of each other's sectors.
    lanes = min(round_up(lanes, 2), across)
    return lanes, _share(down, max(threads // lanes, 1))


def _launch(
    builder: Builder, plane: Plane, access: dict[int, Access], width: int, height: int, lanes: int
) -> None:
    device, columns, rows = builder.device, count(plane.columns), plane.rows.length
    across, down = columns // width, rows // height
    lanes, teams = _block(builder, across, down, lanes)
    still = (0,) * len(plane.rows.strides)
    grid = [Axis(ceil_div(across, lanes), still), Axis(ceil_div(down, teams), still), *plane.outer]
    blocks = builder.blocks(count(grid), sums=builder.sums)
    builder.launch(
        "each element, in patches",
        ("map_patches", "MapPatches"),
        builder.scalar_access(VALUE) | access,
        [
            *(space(grid), space(plane.columns), plane.rows.strides),
            *(rows, teams * height, divisor(lanes)),
        ],
        blocks,
        (round_up(lanes * teams, device.wave), 1),
        0,
        roomy(device).max_threads if builder.outputs else None,
        Index=index_type(device, count(grid), columns, rows),
        kRank=len(grid),
        kColumnRank=len(plane.columns),
        kWidth=width,
        kHeight=height,
        kByRows=slot_mask(filter(plane.is_by_rows, range(len(still)))),
    )
    builder.finish_sum(blocks)
