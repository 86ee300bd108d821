"""Plan `getitem_backward` of many narrow rows: deal them to buckets, and sum in fixed point."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.dtypes import FLOAT32, device_name
from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    Layout,
    ceil_div,
    floor_power_of_two,
    round_up,
)
from cupyloss._core.scatter import SCRATCH, SOURCE
from cupyloss._plan.launches import MAX_BLOCKS, Skeleton
from cupyloss._plan.packing import Geometry, divisor
from cupyloss._plan.scatter import assign, parts
from cupyloss._plan.scatter import buckets as sorted_buckets
from cupyloss._plan.scatter.builder import ScatterBuilder

WIDTH, ROW_BYTES = 4, 24
"""Wider rows are quicker to sum where they lie, in sorted buckets."""
DEAL_THREADS, SUM_THREADS = 512, 512
MAX_DEPTH = 24
"""A thread's entries of a tile, each of which takes a register."""
KEY_BATCH, ROW_BATCH_WORDS = 12, 20
"""What a thread that deals has in flight: indices, and registers of rows."""
COUNTERS = 4
"""For each thread that deals."""
PACK_ENTRIES, FLIGHT_BYTES = 4, 72
"""What a thread that sums loads at once, and what it has in flight."""
OWN_RUNS = 2
"""For each thread that sums, the runs in a window."""
SHARE, MAX_SHARE = 0.75, 2**17
"""A share of the entries: in average buckets, and at most. More would take bits from each term."""
CELLS_PER_SHARED = 1
LONG_RUN, LEAST_RUN = 12, 1
"""The entries of a bucket in a tile. For runs shorter than the first, a block takes all shared
memory, and no other block covers its waits. Below the second a sort is quicker."""
CELLS_PER_ENTRY = 16
"""Every cell is cleared and read in shared memory. With more, a sort of the entries is quicker."""

_KEY_BYTES, _WINDOW_RUN_BYTES = 2, 8


class Dealing(NamedTuple):
    threads: int
    depth: int
    own_counters: int
    shared: int

    @property
    def tile(self) -> int:
        return self.threads * self.depth


class Dealt(NamedTuple):
    dealing: Dealing
    tiles: int
    buckets: int
    summing_threads: int
    share: int
    parts: parts.Parts


def choose(builder: ScatterBuilder) -> Dealt | None:
    problem = builder.problem
    is_sparse = problem.key_count * problem.width > CELLS_PER_ENTRY * problem.entry_count
    if not parts.is_narrow(builder, WIDTH) or (is_sparse and not builder.is_small):
        return None
    if _row_bytes(builder) > ROW_BYTES and sorted_buckets.choose(builder):
        return None
    for is_alone, least_run in ((False, LONG_RUN), (True, LEAST_RUN)):
        dealt = _sized(builder, is_alone=is_alone)
        if dealt and (
            dealt.dealing.tile >= least_run * dealt.buckets or _is_one_round(builder, dealt)
        ):
            return dealt
    return None


def _is_one_round(builder: ScatterBuilder, dealt: Dealt) -> bool:
    return dealt.buckets <= builder.device.resident_tasks(dealt.summing_threads)


def _block(builder: ScatterBuilder, threads: int, *, is_alone: bool) -> tuple[int, int]:
    """Its threads and shared memory, with or without a second block on its multiprocessor."""
    device = builder.device
    if is_alone:
        return device.max_threads, device.shared_per_block
    threads = min(threads, device.max_threads)
    return threads, device.spare_shared(threads)


def _sized(builder: ScatterBuilder, *, is_alone: bool) -> Dealt | None:
    problem = builder.problem
    entries, keys = problem.entry_count, problem.key_count
    threads, shared = _block(builder, SUM_THREADS, is_alone=is_alone)
    most_keys = (shared - _window_bytes(threads) - VECTOR_BYTES) // parts.row_bytes(builder)
    if most_keys <= 0:
        return None
    # Whole rounds of blocks end evenly.
    resident = builder.device.resident_tasks(threads)
    wanted = max(ceil_div(keys, most_keys), ceil_div(entries, MAX_SHARE))
    bucket_keys = ceil_div(keys, round_up(wanted, resident))
    buckets = ceil_div(keys, bucket_keys)
    if not (dealing := _dealing(builder, buckets, is_alone=is_alone)):
        return None
    # A part must be worth the table that it leaves, and have a tile.
    share = min(entries * int(100 * SHARE) // (100 * buckets), MAX_SHARE)
    share = max(share, bucket_keys * problem.width // CELLS_PER_SHARED, dealing.tile)
    own_parts = parts.Parts(bucket_keys, max(entries // share, 1))
    tiles = ceil_div(entries, dealing.tile)
    return (
        Dealt(dealing, tiles, buckets, threads, share, own_parts) if tiles <= MAX_BLOCKS else None
    )


def _dealing(builder: ScatterBuilder, buckets: int, *, is_alone: bool) -> Dealing | None:
    threads, shared = _block(builder, DEAL_THREADS, is_alone=is_alone)
    own_counters = COUNTERS if buckets < COUNTERS * threads else 2 * COUNTERS
    counter_bytes, entry_bytes = 4 * own_counters * threads, _KEY_BYTES + _row_bytes(builder)
    depth = min((shared - counter_bytes) // (entry_bytes * threads), MAX_DEPTH)
    if depth <= 0 or buckets >= own_counters * threads:
        return None
    # Smaller tiles, where these would leave multiprocessors idle.
    while (
        depth > 4 and builder.problem.entry_count < depth * threads * builder.device.multiprocessors
    ):
        depth //= 2
    depth -= depth % (4 if depth > 12 else 2 if depth > 4 else 1)
    return Dealing(threads, depth, own_counters, counter_bytes + depth * threads * entry_bytes)


def _row_bytes(builder: ScatterBuilder) -> int:
    return int(builder.problem.width) * builder.problem.source.dtype.itemsize


def _pack_entries(builder: ScatterBuilder) -> int:
    term_bytes = int(builder.problem.width) * builder.problem.real.itemsize
    return min(floor_power_of_two(FLIGHT_BYTES // (_KEY_BYTES + term_bytes)), PACK_ENTRIES)


def _pieces(builder: ScatterBuilder) -> int:
    """The vectors of a pack's rows, or 1 if those are no whole vectors."""
    vectors, rest = divmod(_pack_entries(builder) * _row_bytes(builder), VECTOR_BYTES)
    return 1 if rest else vectors


def _window_bytes(threads: int) -> int:
    return OWN_RUNS * threads * _WINDOW_RUN_BYTES


def _deal_sizes(builder: ScatterBuilder, dealt: Dealt) -> dict[str, int]:
    slots = dealt.tiles * dealt.dealing.tile
    return {
        "counts of buckets": round_up(4 * dealt.buckets, VECTOR_BYTES),
        "starts of runs": dealt.tiles * (dealt.buckets + 1) * 2,
        "dealt keys": slots * _KEY_BYTES,
        "dealt rows": slots * _row_bytes(builder),
    }


def buffer_sizes(builder: ScatterBuilder, dealt: Dealt) -> dict[str, int]:
    return _deal_sizes(builder, dealt) | dealt.parts.buffer_sizes(builder)


def plan(builder: ScatterBuilder, dealt: Dealt) -> None:
    sizes = _deal_sizes(builder, dealt).items()
    counts, starts, keys, rows = (builder.reserve(*size) for size in sizes)
    deal: Geometry = {
        "buckets": dealt.buckets,
        "tiles": dealt.tiles,
        "tile": dealt.dealing.tile,
        "counts": counts,
        "starts": starts,
        "keys": keys,
        "rows": rows,
    }
    # The zero of a float is that of a count.
    zeros = Layout.dense((round_up(dealt.buckets, 4),), FLOAT32)
    whole = [Axis(zeros.size, (0, FLOAT32.itemsize))]
    assign.assign(builder, "clear the counts", whole, None, zeros, (0, counts), (SOURCE, SCRATCH))
    _deal(builder, dealt, deal)
    builder.end_check()
    parts.clear_the_rest(builder)
    _sum(builder, dealt, deal)
    dealt.parts.merge(builder)


def _batch(depth: int, most: int) -> int:
    """The largest that divides `depth`."""
    return max(n for n in range(1, max(most, 1) + 1) if depth % n == 0)


def _deal(builder: ScatterBuilder, dealt: Dealt, deal: Geometry) -> None:
    (keys, of_keys), (layout, of_rows) = builder.keys(checking=True), parts.source_rows(builder)
    threads, depth, own_counters, shared = dealt.dealing
    row_words = max(_row_bytes(builder) // 4, int(builder.problem.width // of_rows["kWidth"]))
    copies = floor_power_of_two(own_counters * threads // (dealt.buckets + 1))
    copies = min(copies, builder.device.wave)
    builder.launch(
        "deal each tile to the buckets",
        Skeleton("scatter/dealt", "DealTiles"),
        {
            "deal": deal,
            "keys": keys,
            "layout": layout,
            "bucket_keys": divisor(dealt.parts.bucket_keys),
            "counter_bits": copies.bit_length() - 1,
        },
        dealt.tiles,
        threads=threads,
        shared=shared,
        is_lean=True,
        **of_keys | of_rows,
        kDepth=depth,
        kKeyBatch=_batch(depth, KEY_BATCH),
        kRowBatch=_batch(depth, ROW_BATCH_WORDS // row_words),
        kOwnCounters=own_counters,
        kPieces=_pieces(builder),
    )


def _sum(builder: ScatterBuilder, dealt: Dealt, deal: Geometry) -> None:
    layout, config = parts.target_rows(builder, WIDTH)
    table_bytes = round_up(dealt.parts.bucket_keys * parts.row_bytes(builder), VECTOR_BYTES)
    entry_bytes = _KEY_BYTES + int(builder.problem.width) * builder.problem.real.itemsize
    builder.launch(
        "sum each bucket in fixed point",
        Skeleton("scatter/dealt", "DealtSums"),
        {
            "deal": deal,
            "layout": layout,
            "parts": dealt.parts.reserve(builder),
            "share": divisor(dealt.share),
            "window_start": table_bytes,
        },
        dealt.buckets + dealt.parts.tables,
        threads=dealt.summing_threads,
        shared=table_bytes + _window_bytes(dealt.summing_threads),
        is_lean=True,
        **config,
        Value=device_name(builder.problem.source.dtype),
        kEntries=_pack_entries(builder),
        kPieces=_pieces(builder),
        kDepth=max(FLIGHT_BYTES // (_pack_entries(builder) * entry_bytes), 1),
        kOwnRuns=OWN_RUNS,
    )
