"""Plan `getitem_backward` for an index along the fast axis, with a thread for each key."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import VECTOR_BYTES, ceil_div, floor_power_of_two
from cupyloss._plan import STATIC_SHARED
from cupyloss._planners import scatter_sort
from cupyloss._planners.occupancy import RESIDENT_THREADS
from cupyloss._planners.packing import divisor, index_type, operand, scalar_access
from cupyloss._planners.scatter_builder import ScatterBuilder

GROUPS = 8
# Blocks that stage should be this many to a multiprocessor, so that loads and stores overlap.
STAGING_BLOCKS = 3
# Where the entries are few, a block stages strips until it has this much.
MIN_STAGED_BYTES = 16 * 1024
STAGING_LOADS, MAX_STAGING_DEPTH = 16, 8
# Keys that a thread takes at once, if its block stages no strip, one, or several.
TURNS = (1, 8, 2)
MIN_COLUMNS_PER_MULTIPROCESSOR = 1
# One wave may have to sum all entries, so they are few: for each thread of a block, or each column.
ENTRIES_PER_THREAD, ENTRIES_PER_COLUMN = 8, 2
# With more entries to a key a thread's loop is long, and with more keys to an entry most are idle.
# In shared memory either costs less.
MAX_RATIO, MAX_STAGED_RATIO = 8, 64


class Staging(NamedTuple):
    groups: int
    """The columns of a strip."""
    strips: int
    """That a block stages: none if that cannot help."""
    threads: int


def choose(builder: ScatterBuilder) -> Staging | None:
    """Return None where this regime does not pay."""
    problem = builder.problem
    if abs(problem.cells[0].strides[0]) >= abs(problem.columns[0].strides[TARGET]):
        return None
    staging = _staging(builder)
    suits = _suits_sizes(builder, MAX_STAGED_RATIO if staging.strips else MAX_RATIO)
    return staging if suits else None


def _staging(builder: ScatterBuilder) -> Staging:
    problem, device = builder.problem, builder.device
    itemsize = problem.source.dtype.itemsize
    column_bytes = problem.entry_count * itemsize
    is_fast = 0 < abs(problem.entries[0].strides[0]) < abs(problem.columns[0].strides[SOURCE])
    # The most columns that a block can stage, and leave enough blocks to fill the GPU.
    spread = problem.width // (STAGING_BLOCKS * device.multiprocessors)
    if not is_fast or column_bytes > device.shared_per_block or not spread:
        return Staging(GROUPS, 0, builder.threads)
    room = min(device.shared_per_multiprocessor // STAGING_BLOCKS, device.shared_per_block)
    fitting = floor_power_of_two(min(room // column_bytes, spread))
    groups = min(fitting, VECTOR_BYTES // itemsize, GROUPS)
    strips = max(min(min(MIN_STAGED_BYTES, room) // column_bytes, spread) // groups, 1)
    # Where shared memory holds few blocks, they are large enough to hide their waits.
    blocks = device.shared_per_multiprocessor // (strips * groups * column_bytes + STATIC_SHARED)
    is_crowded = blocks * builder.threads < RESIDENT_THREADS
    return Staging(groups, strips, min(builder.threads * (1 + is_crowded), device.max_threads))


def _suits_sizes(builder: ScatterBuilder, ratio: int) -> bool:
    problem = builder.problem
    entries, keys = problem.entry_count, problem.key_count
    return (
        problem.width >= MIN_COLUMNS_PER_MULTIPROCESSOR * builder.device.multiprocessors
        and entries <= max(ENTRIES_PER_THREAD * builder.threads, ENTRIES_PER_COLUMN * problem.width)
        and max(entries, keys) <= ratio * min(entries, keys)
    )


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves, besides the sort's buffers."""
    problem, size = builder.problem, builder.index_bytes * _suits_sizes(builder, MAX_STAGED_RATIO)
    return {
        "run starts": (problem.key_count + 1) * size,
        "probes": _probes(builder) * size,
        "ranks": problem.entry_count * size,
    }


def _probes(builder: ScatterBuilder) -> int:
    return ceil_div(builder.problem.entry_count, builder.device.wave)


def plan(builder: ScatterBuilder, staging: Staging) -> None:
    problem, items = builder.problem, scatter_sort.plan(builder)
    keys, entries, probes = problem.key_count, problem.entry_count, _probes(builder)
    groups, staged, threads = staging
    buffers = [items, *(builder.reserve(*size) for size in buffer_sizes(builder).items())]
    builder.launch(
        "find where each key's run starts",
        ("scatter_across", "RunStarts"),
        [entries, keys, buffers],
        ceil_div(max(keys + 1, entries), builder.threads),
        kStages=staged > 0,
    )
    layout, ranks = builder.sides.layout(problem.columns)
    strips = ceil_div(problem.width, groups)
    builder.launch(
        "sum each key's run",
        ("scatter_across", "ScatterAcross"),
        [layout, divisor(keys), divisor(entries), divisor(probes), strips, staged, buffers],
        ceil_div(strips, staged) if staged else ceil_div(keys * strips, threads),
        None,
        staged * groups * entries * problem.source.dtype.itemsize,
        is_lean=True,
        threads=threads,
        **ranks,
        Task=index_type(builder.device, max(keys, probes) * strips),
        Source=operand(problem.source.dtype, scalar_access(problem.source)),
        Target=operand(problem.target.dtype, scalar_access(problem.target)),
        kWidth=1,
        kGroups=groups,
        kStages=staged > 0,
        kOneStrip=staged == 1,
        kTurns=TURNS[min(staged, 2)],
        kDepth=min(STAGING_LOADS // groups, MAX_STAGING_DEPTH),
        kAccumulates=problem.accumulate,
    )
