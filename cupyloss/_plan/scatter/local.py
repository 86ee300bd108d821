"""Plan `getitem_backward` for few entries as one launch, in which every block reads them all."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, ceil_div, ceil_power_of_two, round_up
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.scatter import across, assign
from cupyloss._plan.scatter.builder import ScatterBuilder
from cupyloss._plan.scatter.segments import MIN_SPAN, Segments, Walk

ENTRIES = 48
"""Every block reads all entries, so this many for each of its threads are the most."""
READS = 128
"""The most entries that a thread of a multiprocessor reads, over all the blocks that run there."""
WORST_BYTES = 512 * 1024
"""The most that one block may have to sum, should all entries fall to its keys."""
LIMITS = ((128 * 1024, 8), (384 * 1024, 1))
"""Past these bytes of source, and of target, for each multiprocessor: a lower `ENTRIES`."""


class Local(NamedTuple):
    walk: Walk
    block_keys: int
    list_start: int
    """The bytes of shared memory before a block's list."""


def choose(builder: ScatterBuilder) -> Local | None:
    problem, device, threads = builder.problem, builder.device, builder.threads
    entries, segments = problem.entry_count, Segments(builder, builder.sides)
    if entries > _entries_per_thread(builder) * threads:
        return None
    # Stores along the fast axis would not coalesce.
    if not builder.is_small and across.choose(builder):
        return None
    walk = segments.walk(segments.lanes)
    while entries * walk.strip_bytes > WORST_BYTES // 4 and walk.strip_bytes > 64:
        walk = segments.walk(walk.lanes // 2)
    even_share = ceil_div(problem.key_count * walk.strips, device.multiprocessors)
    block_keys = min(ceil_power_of_two(even_share), threads)
    blocks = ceil_div(problem.key_count, block_keys) * walk.strips
    # `BlockSort::kCounterBytes`
    list_start = round_up(max(walk.edge_bytes, threads // device.wave * threads * 4), VECTOR_BYTES)
    if (
        blocks * max(entries // threads, 4) > READS * device.multiprocessors
        or entries * walk.strip_bytes > WORST_BYTES
        or list_start + 4 * entries > device.shared_per_block
    ):
        return None
    return Local(walk, block_keys, list_start)


def plan(builder: ScatterBuilder, local: Local) -> None:
    (walk, block_keys, list_start), (keys, config) = local, builder.keys()
    if not builder.may_zero_rows:
        assign.clear(builder)
    builder.launch(
        "each block sorts and sums its own keys",
        Skeleton("scatter/local", "ScatterLocal"),
        {
            "keys": keys,
            **walk.geometry,
            "block_keys": block_keys,
            "least_span": MIN_SPAN,
            "list_start": list_start,
        },
        ceil_div(builder.problem.key_count, block_keys) * walk.strips,
        lanes=walk.lanes,
        shared=list_start + 4 * builder.problem.entry_count,
        **config | walk.config,
        kZeroes=builder.may_zero_rows,
    )


def _entries_per_thread(builder: ScatterBuilder) -> int:
    """More entries make strips too narrow to move much at speed."""
    problem, most = builder.problem, ENTRIES
    sides = ((problem.entry_count, problem.source), (problem.key_count, problem.target))
    for (rows, array), (limit, fewer) in zip(sides, LIMITS, strict=True):
        if rows * problem.width * array.dtype.itemsize > limit * builder.device.multiprocessors:
            most = min(most, fewer)
    return most
