"""Plan `getitem_backward` for an index along the fast axis, with a thread for each key."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, ceil_div, ceil_power_of_two, floor_power_of_two
from cupyloss._core.scatter import SOURCE, TARGET
from cupyloss._plan.device import STATIC_SHARED
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import (
    divisor,
    whole_operand,
    widest_pack,
)
from cupyloss._plan.scatter import assign, sort
from cupyloss._plan.scatter.builder import ScatterBuilder, Sides

GROUPS = 8
# A strip's columns share the work on each entry and key, which matters more than overlap does.
MIN_GROUPS = 4
# From this many keys to an entry on, a thread takes a whole pack. With longer runs, that would
# leave its wave's work too uneven.
SPARSE_RATIO = 2
# Of a block that stages: the neighbouring entries or keys of a pack, and the least that it stores.
MAX_WIDTH, MIN_STORED_BYTES = 4, 4
# What a thread has in flight, as it stages or sums a hot run: registers, and at most entries.
FLIGHT_WORDS, MAX_DEPTH = 16, 8
# Keys that a thread takes at once, if its block stages no strip, one, or several.
TURNS = (1, 8, 2)
# One wave may have to sum all entries. Unless they are staged they must therefore be few: for each
# thread of a block, or each column.
ENTRIES_PER_THREAD, ENTRIES_PER_COLUMN = 8, 2

STAGING_BLOCKS = 3
"""For each multiprocessor, so that one block's loads overlap with another's stores."""
MIN_STAGED_BYTES = 16 * 1024
"""Where entries are few, a block stages further columns until it has this much."""
RATIOS = (8, 64)
"""A thread takes a key only up to so many entries to a key, or keys to an entry: the first if it
reads the source directly, and the second if a block stages the source in shared memory."""


class Staging(NamedTuple):
    groups: int
    """The columns of a strip."""
    strips: int
    """That a block stages: none if that cannot help."""
    threads: int


def choose(builder: ScatterBuilder) -> Staging | None:
    """Return None where this strategy does not pay, or needs a larger workspace than the least."""
    problem = builder.problem
    if abs(problem.cells[0].strides[0]) >= abs(problem.columns[0].strides[TARGET]):
        return None
    staging = _staging(builder)
    suits = _suits_sizes(builder, RATIOS[staging.strips > 0])
    return (
        staging if suits and ((staging.strips and builder.has_room) or _is_short(builder)) else None
    )


def _staging(builder: ScatterBuilder) -> Staging:
    problem, device = builder.problem, builder.device
    itemsize = problem.source.dtype.itemsize
    column_bytes = problem.entry_count * itemsize
    is_fast = 0 < abs(problem.entries[0].strides[0]) < abs(problem.columns[0].strides[SOURCE])
    if not is_fast or column_bytes > device.shared_per_block:
        return Staging(GROUPS, 0, builder.threads)
    # The most columns that a block can stage, and leave enough blocks to fill the GPU.
    even_share = problem.width // (STAGING_BLOCKS * device.multiprocessors)
    room = min(device.shared_per_multiprocessor // STAGING_BLOCKS, device.shared_per_block)
    shared = min(room // column_bytes, even_share)
    alone = min(device.shared_per_block // column_bytes, problem.width // device.multiprocessors)
    fitting = floor_power_of_two(max(shared, min(alone, MIN_GROUPS)))
    groups = min(fitting, VECTOR_BYTES // itemsize, GROUPS)
    strips = max(min(min(MIN_STAGED_BYTES, room) // column_bytes, even_share) // groups, 1)
    # Where shared memory holds few blocks, they are large enough to hide their waits.
    blocks = device.shared_per_multiprocessor // (strips * groups * column_bytes + STATIC_SHARED)
    threads = max(
        ceil_power_of_two(ceil_div(builder.tuning.resident_threads, max(blocks, 1))),
        builder.threads,
    )
    return Staging(groups, strips, min(threads, device.max_threads))


def _suits_sizes(builder: ScatterBuilder, ratio: int) -> bool:
    problem = builder.problem
    fewer, more = sorted((problem.entry_count, problem.key_count))
    is_wide = problem.width >= builder.device.multiprocessors
    return is_wide and more <= ratio * fewer


def _is_short(builder: ScatterBuilder) -> bool:
    most = max(ENTRIES_PER_THREAD * builder.threads, ENTRIES_PER_COLUMN * builder.problem.width)
    return builder.problem.entry_count <= most


def is_in_least_workspace(builder: ScatterBuilder) -> bool:
    return _suits_sizes(builder, RATIOS[1]) and _is_short(builder)


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """What `plan` reserves, besides the sort's buffers."""
    problem, size = builder.problem, builder.index_bytes
    return {
        "starts": (problem.key_count + 1) * size,
        "probes": _probes(builder) * size,
        "ranks": problem.entry_count * size,
    }


def _probes(builder: ScatterBuilder) -> int:
    return ceil_div(builder.problem.entry_count, builder.device.wave)


def _widest_pack(sides: Sides, side: int, most: int) -> tuple[int, str]:
    """The neighbouring entries of the source or keys of the target in a pack, and its Operand."""
    array, (fast, *slow) = (sides.source, sides.target)[side], sides.rows(side)
    steps = [*(axis.strides[0] for axis in slow), *(axis.strides[side] for axis in sides.columns)]
    starts = [array.phase + sides.starts[side], *steps]
    most = min(most, VECTOR_BYTES // array.dtype.itemsize)
    width = widest_pack(array, most, fast.length, fast.strides[0], starts)
    return width, whole_operand(array, width)


def plan(builder: ScatterBuilder, staging: Staging) -> None:
    problem, buffers = builder.problem, {"items": sort.plan(builder)}
    if not builder.may_zero_rows:
        assign.clear(builder)
    buffers |= {name: builder.reserve(name, size) for name, size in buffer_sizes(builder).items()}
    keys, config = builder.keys()
    builder.launch(
        "find where each key's run starts",
        Skeleton("scatter/across", "RunStarts"),
        {"keys": keys, **buffers},
        ceil_div(max(problem.key_count + 1, problem.entry_count), builder.threads),
        **config,
        kStages=staging.strips > 0,
    )
    _sum(builder, staging, buffers)


def _sum(builder: ScatterBuilder, staging: Staging, buffers: dict[str, int]) -> None:
    problem, (groups, staged, threads) = builder.problem, staging
    keys, entries, probes = problem.key_count, problem.entry_count, _probes(builder)
    itemsize, most = problem.source.dtype.itemsize, MAX_WIDTH if staged else 1
    entry_width, source = _widest_pack(builder.sides, SOURCE, most)
    if keys < SPARSE_RATIO * entries:
        most = min(most, ceil_div(MIN_STORED_BYTES, problem.target.dtype.itemsize))
    # When adding, a cell that no entry addresses must not be touched.
    width, target = _widest_pack(builder.sides, TARGET, 1 if problem.accumulate else most)
    loads = ceil_div(FLIGHT_WORDS, groups * ceil_div(entry_width * itemsize, 4))
    hot_depth = min(FLIGHT_WORDS // ceil_div(groups * itemsize, 4), MAX_DEPTH) if staged else 1

    layout, ranks = builder.sides.layout(problem.columns)
    strips, resident = ceil_div(problem.width, groups), builder.device.resident_tasks(threads)
    builder.launch(
        "sum each key's run",
        Skeleton("scatter/across", "ScatterAcross"),
        {
            "layout": layout,
            "key_packs": divisor(keys // width),
            "entry_packs": divisor(entries // entry_width),
            "probe_count": divisor(probes),
            "strips": strips,
            "staged_strips": staged,
            "resident": resident,
            **buffers,
        },
        ceil_div(strips, staged) if staged else ceil_div(keys * strips, threads),
        shared=staged * groups * entries * itemsize,
        is_lean=True,
        threads=threads,
        **ranks,
        Task=builder.device.index_type(max(keys, probes) * strips),
        Source=source,
        Target=target,
        kEntryWidth=entry_width,
        kWidth=width,
        kGroups=groups,
        kStages=staged > 0,
        kOneStrip=staged == 1,
        kTurns=ceil_div(TURNS[min(staged, 2)], width),
        kDepth=min(loads, MAX_DEPTH // entry_width),
        kHotDepth=hot_depth,
        kLineBytes=builder.tuning.line_bytes,
        kAccumulates=problem.accumulate,
    )
