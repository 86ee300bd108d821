"""Plan the sums of `getitem_backward` for many short rows: a block sorts and sums each bucket."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Layout,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from cupyloss._core.scatter import SOURCE, TARGET
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import (
    Geometry,
    divisor,
)
from cupyloss._plan.scatter import assign, sort
from cupyloss._plan.scatter.builder import MAX_SUM_BYTES, ScatterBuilder
from cupyloss._plan.scatter.segments import Segments, edge_bytes

# A block's capacity, in average buckets. A single round of blocks takes as long as its fullest, so
# it gets the first for whose parts the workspace has room.
SLACK, ONE_ROUND_SLACKS = 3, (2, 3)
# The most entries of a block, for each thread.
LIST_DEPTH = 16
# Working out keys takes these from the registers of the rows in flight.
KEY_REGISTERS = 4
MERGING_SHARES = 2

_ITEM_BYTES = 4

WIDTH = 128
"""With wider rows, the sort is too small a share of the time for buckets to pay."""
KEYS_PER_ENTRY = 4
"""With more keys, writing the target takes most of the time, and buckets do not pay."""
ROUND_BYTES = 2**20
"""For each multiprocessor. With more to move, two rounds of blocks even out hot buckets."""


class Buckets(NamedTuple):
    """It depends on sizes alone, so that the workspace does too."""

    number: int
    keys: int
    """Of a bucket, in whole groups."""
    group: int
    capacity: int
    marks: int
    tile: int
    tiles: int
    sums: Layout
    """The rows of all parts."""
    list_start: int


def choose(builder: ScatterBuilder) -> Buckets | None:
    """Return None where this strategy does not pay or fit."""
    problem, device, threads = builder.problem, builder.device, builder.threads
    entries, key_count = problem.entry_count, problem.key_count
    digits, tuning = sort.most_digits(builder), builder.tuning
    if (
        # For so few keys, a whole sort is one pass.
        not digits < key_count <= KEYS_PER_ENTRY * entries
        or not sort.needs_radix(builder)
        or problem.width > WIDTH
        or builder.index_bytes > _ITEM_BYTES
        or any(builder.is_crosswise(builder.sides, side) for side in (SOURCE, TARGET))
    ):
        return None

    tile = sort.tile_depth(builder) * threads
    tiles = ceil_div(entries, tile)
    sort_bytes = sort.counter_bytes(builder, digits) + 8 * (tiles + 1)
    list_start = round_up(max(edge_bytes(builder, MAX_SUM_BYTES), sort_bytes), VECTOR_BYTES)
    # A flag for each digit is static.
    room = (device.spare_shared(threads) - list_start - digits) // (_ITEM_BYTES * threads)
    most = min(room, LIST_DEPTH) * threads
    if most <= 0:
        return None

    row_bytes = problem.width * problem.source.dtype.itemsize
    is_large = (entries + key_count) * row_bytes > ROUND_BYTES * device.multiprocessors
    needed = max(ceil_div(key_count, digits), ceil_div(2 * entries, most))
    resident = floor_power_of_two(device.resident_tasks(threads))
    number = min(max(resident * (2 if is_large else 1), ceil_power_of_two(needed)), digits)
    share = ceil_div(key_count, number)
    group = min(
        ceil_power_of_two(ceil_div(tuning.streamed_write_bytes, row_bytes)),
        floor_power_of_two(share),
    )
    keys = round_up(share, group)
    for slack in ONE_ROUND_SLACKS if number <= resident else (SLACK,):
        # A part of a few entries is not worth a block.
        capacity = min(max(slack * entries // number, threads // 4), most)
        marks = ceil_div(entries, capacity)
        sums = Layout.dense((2 * marks * keys, problem.width), problem.real)
        buckets = Buckets(number, keys, group, capacity, marks, tile, tiles, sums, list_start)
        if (
            max(keys, marks) <= digits
            and _merged_rows(buckets) <= most
            and sum(buffer_sizes(builder, buckets).values()) <= builder.allowance
        ):
            return buckets
    return None


def buffer_sizes(builder: ScatterBuilder, buckets: Buckets) -> dict[str, int]:
    return {
        "entries by bucket": buckets.tiles * buckets.tile * _ITEM_BYTES,
        "ends of buckets": (buckets.tiles + 1) * _table_row_bytes(builder),
        "touched rows of parts": buckets.sums.shape[0],
        "sums of parts": buckets.sums.nbytes,
    }


def plan(builder: ScatterBuilder, buckets: Buckets) -> None:
    sizes = buffer_sizes(builder, buckets).items()
    items, ends, touched, sums = (builder.reserve(*size) for size in sizes)
    table: Geometry = {
        "group_bits": buckets.group.bit_length() - 1,
        "bucket_bits": buckets.number.bit_length() - 1,
        "group_mask": buckets.group - 1,
        "bucket_mask": buckets.number - 1,
        "bucket_keys": buckets.keys,
        "tiles": buckets.tiles,
        "tile": buckets.tile,
        "capacity": divisor(buckets.capacity),
        "items": items,
        "ends": ends,
        "touched": touched,
    }
    _sort_tiles(builder, buckets, table, ends)
    # No row has to be searched for, so zeroing them pays for twice as many.
    if not (zeroes := Segments(builder, builder.sides).zeroes_rows(2)):
        assign.clear(builder)
    _sum(builder, buckets, table, sums, zeroes=zeroes)
    _merge(builder, buckets, table, sums)


def _table_row_bytes(builder: ScatterBuilder) -> int:
    return sort.most_digits(builder) * builder.index_bytes


def _merged_rows(buckets: Buckets) -> int:
    """The most in a list of `BucketMerge`: a bucket with m marks has at most m + 1 parts."""
    return buckets.keys + buckets.marks + 1


def _sort_tiles(builder: ScatterBuilder, buckets: Buckets, table: Geometry, ends: int) -> None:
    (keys, config), digits = builder.keys(checking=True), sort.most_digits(builder)
    builder.launch(
        "sort each tile by bucket",
        Skeleton("scatter/buckets", "BucketTiles"),
        {"table": table, "keys": keys},
        buckets.tiles,
        shared=buckets.tile * _ITEM_BYTES + sort.counter_bytes(builder, digits),
        is_lean=True,
        **config,
        kDigits=digits,
        kDepth=buckets.tile // builder.threads,
    )
    builder.end_check()
    totals = ends + buckets.tiles * _table_row_bytes(builder)
    sort.plan_scan(builder, "scan the tiles", buckets.tiles, digits, ends, totals)


def _sum(
    builder: ScatterBuilder, buckets: Buckets, table: Geometry, sums: int, *, zeroes: bool
) -> None:
    segments = Segments(builder, builder.sides)
    walk = segments.walk(segments.lanes, KEY_REGISTERS)
    builder.launch(
        "sort and sum each bucket",
        Skeleton("scatter/buckets", "BucketSums"),
        {
            "table": table,
            **walk.geometry,
            "marks": buckets.marks,
            "sums": sums,
            "list_start": buckets.list_start,
        },
        (buckets.marks + buckets.number) * walk.strips,
        lanes=walk.lanes,
        shared=buckets.list_start + round_up(buckets.capacity, builder.threads) * _ITEM_BYTES,
        is_lean=segments.is_lean(),
        **walk.config,
        kDigits=sort.most_digits(builder),
        kListDepth=LIST_DEPTH,
        kZeroes=zeroes,
        kZeroesPairs=zeroes
        and buckets.group > 1
        and segments.row_bytes % builder.tuning.sector_bytes != 0,
    )


def _merge(builder: ScatterBuilder, buckets: Buckets, table: Geometry, sums: int) -> None:
    segments = Segments(builder, builder.sides.in_buffer(SOURCE, buckets.sums, sums))
    walk = segments.walk(segments.lanes, KEY_REGISTERS)
    builder.launch(
        "add up the parts of hot buckets",
        Skeleton("scatter/buckets", "BucketMerge"),
        {"table": table, **walk.geometry, "list_start": buckets.list_start},
        buckets.marks * MERGING_SHARES * walk.strips,
        lanes=walk.lanes,
        shared=buckets.list_start + _merged_rows(buckets) * _ITEM_BYTES,
        is_lean=segments.is_lean(),
        **walk.config,
        kDigits=sort.most_digits(builder),
        kShares=MERGING_SHARES,
    )
