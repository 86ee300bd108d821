"""Plan an elementwise loss whose threads transpose patches in their registers."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, Axis, ceil_div, count, round_up
from cupyloss._core.slots import VALUE
from cupyloss._plan.elements.layout import ElementLayout, Plane
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, divisor, pack_access_beside, slot_mask, space

# Of the first input's packs, and the rows of a patch, each by preference.
PACK_BYTES, HEIGHTS = (VECTOR_BYTES, VECTOR_BYTES // 2), (4, 2)

PATCH_BYTES = 128
"""The most that a thread transposes in its registers."""


class Patch(NamedTuple):
    plane: Plane
    width: int
    height: int
    access: dict[int, Access]


def choose(layout: ElementLayout) -> Patch | None:
    """Return None unless some patch is whole, aligned packs of every operand."""
    builder, plane = layout.builder, layout.find_plane()
    for pack_bytes, height in product(PACK_BYTES, HEIGHTS):
        width = pack_bytes // max(builder.itemsize(layout.read[0]), 2)
        if not plane or plane.columns.length % width or plane.rows.length % height:
            continue
        access = {slot: _access(layout, plane, slot, width, height) for slot in layout.slots}
        moving = sum(builder.itemsize(s) for s in layout.read if access[s] == Access.VECTOR)
        is_packed = set(access.values()) <= {Access.VECTOR, Access.BROADCAST}
        if is_packed and width * height * moving <= PATCH_BYTES:
            return Patch(plane, width, height, access)
    return None


def plan(layout: ElementLayout, patch: Patch) -> None:
    builder, device, (plane, width, height, access) = layout.builder, layout.builder.device, patch
    across, down = plane.columns.length // width, plane.rows.length // height
    # A block takes a cache line of each row, unless the rows are too few to fill it.
    threads = min(builder.tuning.small_block_threads, device.max_threads // 4)
    line = builder.tuning.line_bytes // (width * builder.itemsize(layout.read[0]))
    # An even number of packs keeps neighbouring blocks out of each other's sectors.
    lanes = min(round_up(_share(across, min(max(line, threads // down), threads)), 2), across)
    teams = _share(down, max(threads // lanes, 1))
    still = (0,) * len(plane.rows.strides)
    grid = [Axis(ceil_div(across, lanes), still), Axis(ceil_div(down, teams), still), *plane.outer]
    blocks = builder.blocks(count(grid), sums=builder.sums)
    builder.launch(
        "each element, in patches",
        Skeleton("elements/patches", "ElementsPatches"),
        builder.scalar_access(VALUE) | access,
        {
            "tiles": space(grid),
            "row_stride": plane.rows.strides,
            "column_stride": plane.columns.strides,
            "rows": plane.rows.length,
            "columns": plane.columns.length,
            "tile_rows": teams * height,
            "lanes": divisor(lanes),
        },
        blocks,
        (round_up(lanes * teams, device.wave), 1),
        max_threads=device.with_registers().max_threads if builder.outputs else None,
        Index=device.index_type(count(grid), plane.columns.length, plane.rows.length),
        kRank=len(grid),
        kWidth=width,
        kHeight=height,
        kByRows=slot_mask(filter(plane.is_by_rows, range(len(still)))),
    )
    builder.finish_sum(blocks)


def _access(layout: ElementLayout, plane: Plane, slot: int, width: int, height: int) -> Access:
    ways = (width, plane.columns, plane.rows), (height, plane.rows, plane.columns)
    length, along, other = ways[not plane.is_by_rows(slot)]
    return pack_access_beside(layout.builder.layouts, slot, length, along, [other, *plane.outer])


def _share(length: int, wanted: int) -> int:
    """All of a `length` up to twice as long as `wanted`, or else an even share of about that."""
    return length if length <= 2 * wanted else ceil_div(length, ceil_div(length, wanted))
