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
MIN_DEPTH, MAX_DEPTH = 4, 24
"""A thread's entries of a tile, each of which takes a register."""
KEY_BATCH, ROW_BATCH_WORDS = 12, 20
"""What a thread that deals has in flight: indices, and registers of rows."""
COUNTERS = 4
"""For each thread that deals."""
PACK_ENTRIES, PACK_BYTES = 4, 48
"""The most that a thread that sums loads at once. Longer packs stick out further past a run."""
FLIGHT_BYTES = 72
"""What that thread has in flight."""
OWN_RUNS = 2
"""For each thread that sums, the runs in a window."""
SHARE_PERCENT, MAX_SHARE = 75, 2**17
"""A share of the entries, by an average bucket and at most. More would cost each term bits."""
LONG_RUN, LEAST_RUN = 12, 1
"""The entries of a bucket in a tile. For runs shorter than the first, a block takes the shared
memory of two, and no other block covers its waits. Below the second a sort is quicker."""
MAX_SHARED = 194 * 1024
"""Hopper's shared memory is taken from its L1 cache. With more, that holds too few loads."""
CELLS_PER_ENTRY = 16
"""Every cell is cleared and read in shared memory. With more, a sort of the entries is quicker."""

_KEY_BYTES, _COUNTER_BYTES, _WINDOW_RUN_BYTES = 2, 4, 8


class Dealt(NamedTuple):
    threads: int
    depth: int
    own_counters: int
    tiles: int
    buckets: int
    share: int
    parts: parts.Parts

    @property
    def tile(self) -> int:
        return self.threads * self.depth

    @property
    def run(self) -> int:
        """The average entries of a bucket in a tile."""
        return self.tile // self.buckets


def choose(builder: ScatterBuilder) -> Dealt | None:
    problem = builder.problem
    is_sparse = problem.key_count * problem.width > CELLS_PER_ENTRY * problem.entry_count
    if not parts.is_narrow(builder, WIDTH) or (is_sparse and not builder.is_small):
        return None
    if _row_bytes(builder) > ROW_BYTES and sorted_buckets.choose(builder):
        return None
    device = builder.device
    threads = min(parts.THREADS, device.max_threads)
    paired = _sized(builder, threads, device.spare_shared(threads))
    if paired and (paired.run >= LONG_RUN or paired.buckets <= device.resident_tasks(threads)):
        return paired
    alone = _sized(builder, device.max_threads, min(device.shared_per_block, MAX_SHARED))
    return alone if alone and alone.run >= LEAST_RUN else None


def _sized(builder: ScatterBuilder, threads: int, shared: int) -> Dealt | None:
    """For blocks of so many threads and bytes of shared memory."""
    problem, device = builder.problem, builder.device
    entries, keys = problem.entry_count, problem.key_count
    most_keys = (shared - _window_bytes(threads) - VECTOR_BYTES) // parts.key_bytes(builder)
    if most_keys <= 0:
        return None
    # Whole rounds of blocks end evenly.
    wanted = max(ceil_div(keys, most_keys), ceil_div(entries, MAX_SHARE))
    bucket_keys = ceil_div(keys, round_up(wanted, device.resident_tasks(threads)))
    buckets = ceil_div(keys, bucket_keys)

    own_counters = COUNTERS if buckets < COUNTERS * threads else 2 * COUNTERS
    depth = _depth(builder, threads, shared - own_counters * threads * _COUNTER_BYTES)
    if depth <= 0 or buckets >= own_counters * threads or entries > MAX_BLOCKS * depth * threads:
        return None

    # A part must be worth the table that it leaves, and have a tile.
    share = min(entries * SHARE_PERCENT // (100 * buckets), MAX_SHARE)
    share = max(share, bucket_keys * problem.width, depth * threads)
    own_parts = parts.Parts(bucket_keys, max(entries // share, 1))
    tiles = ceil_div(entries, depth * threads)
    return Dealt(threads, depth, own_counters, tiles, buckets, share, own_parts)


def _depth(builder: ScatterBuilder, threads: int, room: int) -> int:
    """A thread's entries of a tile that fits `room` bytes."""
    depth = min(room // ((_KEY_BYTES + _row_bytes(builder)) * threads), MAX_DEPTH)
    # Every multiprocessor should get a tile.
    spread = builder.problem.entry_count // (threads * builder.device.multiprocessors)
    while depth > max(spread, MIN_DEPTH):
        depth //= 2
    # Batches must divide it.
    return depth - depth % (4 if depth > KEY_BATCH else 2 if depth > MIN_DEPTH else 1)


def _row_bytes(builder: ScatterBuilder) -> int:
    return int(builder.problem.width) * builder.problem.source.dtype.itemsize


def _window_bytes(threads: int) -> int:
    return OWN_RUNS * threads * _WINDOW_RUN_BYTES


def _deal_sizes(builder: ScatterBuilder, dealt: Dealt) -> dict[str, int]:
    slots = dealt.tiles * dealt.tile
    return {
        "counts of buckets": round_up(_COUNTER_BYTES * dealt.buckets, VECTOR_BYTES),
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
        "tile": dealt.tile,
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
    threads, depth, own_counters = dealt.threads, dealt.depth, dealt.own_counters
    entry_bytes = _KEY_BYTES + _row_bytes(builder)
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
        shared=own_counters * threads * _COUNTER_BYTES + dealt.tile * entry_bytes,
        is_lean=True,
        **of_keys | of_rows,
        kDepth=depth,
        kKeyBatch=_batch(depth, KEY_BATCH),
        kRowBatch=_batch(depth, ROW_BATCH_WORDS // row_words),
        kOwnCounters=own_counters,
    )


def _sum(builder: ScatterBuilder, dealt: Dealt, deal: Geometry) -> None:
    layout, config = parts.target_rows(builder, WIDTH)
    table_bytes = round_up(dealt.parts.bucket_keys * parts.key_bytes(builder), VECTOR_BYTES)
    term_bytes = int(builder.problem.width) * builder.problem.real.itemsize
    pack = min(floor_power_of_two(PACK_BYTES // term_bytes), PACK_ENTRIES)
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
        threads=dealt.threads,
        shared=table_bytes + _window_bytes(dealt.threads),
        is_lean=True,
        **config,
        Value=device_name(builder.problem.source.dtype),
        kEntries=pack,
        kDepth=FLIGHT_BYTES // (pack * (_KEY_BYTES + term_bytes)),
        kOwnRuns=OWN_RUNS,
    )
