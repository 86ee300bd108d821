"""Plan the sums of `getitem_backward` for many short rows: a block sorts and sums each bucket."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Layout,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from cupyloss._planners import scatter_clearing, scatter_sort
from cupyloss._planners.occupancy import resident_tasks, spare_shared
from cupyloss._planners.packing import Words, divisor
from cupyloss._planners.scatter_builder import MAX_SUM_BYTES, ScatterBuilder
from cupyloss._planners.scatter_segments import Segments, edge_bytes

# Past these, the sort is too small a share of the time to be worth the parts' workspace.
MAX_WIDTH, MAX_KEYS_PER_ENTRY = 128, 4
# For each multiprocessor. With more to move, two rounds of blocks pay: they even out hot buckets.
ONE_ROUND_BYTES = 2**20
# Of a group of keys. Memory takes writes of this size as fast as a stream.
GROUP_BYTES = 1024
# A block's capacity, in average buckets. A single round of blocks takes as long as its fullest, so
# it gets the first for whose parts the workspace has room.
SLACK, ONE_ROUND_SLACKS = 3, (2, 3)
# The most entries of a block, for each thread.
LIST_DEPTH = 16
# Fewer than the other sums take, since keys need registers to be worked out.
FLIGHT_WORDS = 20
MERGING_SHARES = 2

_ITEM_BYTES = 4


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
    """Return None where this regime does not pay or fit."""
    problem, device, threads = builder.problem, builder.device, builder.threads
    entries, key_count = problem.entry_count, problem.key_count
    digits = scatter_sort.most_digits(builder)
    if (
        # For so few keys, a whole sort is one pass.
        not digits < key_count <= MAX_KEYS_PER_ENTRY * entries
        or not scatter_sort.needs_radix(builder)
        or problem.width > MAX_WIDTH
        or builder.index_bytes > _ITEM_BYTES
        or any(map(builder.sides.is_crosswise, (SOURCE, TARGET)))
    ):
        return None

    tile = scatter_sort.tile_depth(builder) * threads
    tiles = ceil_div(entries, tile)
    sort_bytes = scatter_sort.counter_bytes(builder, digits) + 8 * (tiles + 1)
    list_start = round_up(max(edge_bytes(builder, MAX_SUM_BYTES), sort_bytes), VECTOR_BYTES)
    # A flag for each digit is static.
    room = (spare_shared(device, threads) - list_start - digits) // (_ITEM_BYTES * threads)
    most = min(room, LIST_DEPTH) * threads
    if most <= 0:
        return None

    row_bytes = problem.width * problem.source.dtype.itemsize
    is_large = (entries + key_count) * row_bytes > ONE_ROUND_BYTES * device.multiprocessors
    needed = max(ceil_div(key_count, digits), ceil_div(2 * entries, most))
    resident = floor_power_of_two(resident_tasks(device, threads))
    number = min(max(resident * (2 if is_large else 1), ceil_power_of_two(needed)), digits)
    share = ceil_div(key_count, number)
    group = min(ceil_power_of_two(ceil_div(GROUP_BYTES, row_bytes)), floor_power_of_two(share))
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


def plan(builder: ScatterBuilder, buckets: Buckets, *, zeroes: bool) -> None:
    sizes = buffer_sizes(builder, buckets).items()
    items, ends, touched, sums = (builder.reserve(*size) for size in sizes)
    masks = [buckets.group - 1, buckets.number - 1]
    table: Words = [
        *([mask.bit_length() for mask in masks], masks),
        *(buckets.keys, buckets.tiles, buckets.tile, divisor(buckets.capacity)),
        *(items, ends, touched),
    ]
    _sort_tiles(builder, buckets, table, ends, clears=not zeroes)
    _sum(builder, buckets, table, sums, zeroes=zeroes)
    _merge(builder, buckets, table, sums)


def _table_row_bytes(builder: ScatterBuilder) -> int:
    return scatter_sort.most_digits(builder) * builder.index_bytes


def _merged_rows(buckets: Buckets) -> int:
    """The most in a list of `BucketMerge`: a bucket with m marks has at most m + 1 parts."""
    return buckets.keys + buckets.marks + 1


def _sort_tiles(
    builder: ScatterBuilder, buckets: Buckets, table: Words, ends: int, *, clears: bool
) -> None:
    (keys, config), digits = builder.keys, scatter_sort.most_digits(builder)
    (clearing,) = scatter_clearing.share_out(builder, 1, buckets.tiles, is_needed=clears)
    builder.launch(
        clearing.describe("sort each tile by bucket"),
        ("scatter_buckets", "BucketTiles"),
        [table, keys, clearing.geometry],
        buckets.tiles + clearing.blocks,
        None,
        buckets.tile * _ITEM_BYTES + scatter_sort.counter_bytes(builder, digits),
        is_lean=True,
        **config,
        kDigits=digits,
        kDepth=buckets.tile // builder.threads,
        kClears=clearing.blocks > 0,
    )
    totals = ends + buckets.tiles * _table_row_bytes(builder)
    scatter_sort.plan_scan(builder, "scan the tiles", buckets.tiles, digits, ends, totals)


def _sum(
    builder: ScatterBuilder, buckets: Buckets, table: Words, sums: int, *, zeroes: bool
) -> None:
    segments = Segments(builder, builder.sides)
    walk = segments.walk(segments.lanes, FLIGHT_WORDS)
    builder.launch(
        "sort and sum each bucket",
        ("scatter_buckets", "BucketSums"),
        [table, walk.layout, divisor(walk.strips), buckets.marks, sums, buckets.list_start],
        (buckets.marks + buckets.number) * walk.strips,
        walk.lanes,
        buckets.list_start + round_up(buckets.capacity, builder.threads) * _ITEM_BYTES,
        is_lean=segments.is_lean(),
        **walk.config,
        kDigits=scatter_sort.most_digits(builder),
        kListDepth=LIST_DEPTH,
        kZeroes=zeroes,
        kZeroesPairs=zeroes and buckets.group > 1 and segments.row_bytes % SECTOR_BYTES != 0,
    )


def _merge(builder: ScatterBuilder, buckets: Buckets, table: Words, sums: int) -> None:
    segments = Segments(builder, builder.sides.in_buffer(SOURCE, buckets.sums, sums))
    walk = segments.walk(segments.lanes, FLIGHT_WORDS)
    builder.launch(
        "add up the parts of hot buckets",
        ("scatter_buckets", "BucketMerge"),
        [table, walk.layout, divisor(walk.strips), buckets.list_start],
        buckets.marks * MERGING_SHARES * walk.strips,
        walk.lanes,
        buckets.list_start + _merged_rows(buckets) * _ITEM_BYTES,
        is_lean=segments.is_lean(),
        **walk.config,
        kDigits=scatter_sort.most_digits(builder),
        kShares=MERGING_SHARES,
    )
