"""Plan `getitem_backward`: pick a regime, and clear what it will not write."""

from __future__ import annotations

from cupyloss._getitem.problem import TARGET, ScatterProblem
from cupyloss._plan import Device, Plan
from cupyloss._planners import (
    scatter_across,
    scatter_assign,
    scatter_atomics,
    scatter_bands,
    scatter_buckets,
    scatter_carries,
    scatter_pad,
    scatter_segments,
    scatter_sort,
)
from cupyloss._planners.scatter_builder import ScatterBuilder
from cupyloss._workspace import Workspace

# For each multiprocessor. Up to here, one launch beats three whose stores coalesce.
SMALL_CELLS = 4096
# Untouched rows are zeroed one by one, unless they are so narrow or so many that a fill is faster.
# Rows that are no whole vectors cost more each, and those of buckets less, as none is searched for.
MIN_ZEROED_ROW_BYTES = 64
MAX_KEYS_PER_ENTRY, MAX_ODD_KEYS_PER_ENTRY, BUCKET_FACTOR = 2, 1.25, 2
# Past this many, a thread for each key beats bands even if it cannot stage the source.
SPARSE_KEYS_PER_ENTRY = 3


def plan(problem: ScatterProblem, device: Device) -> Plan:
    builder = ScatterBuilder(problem, device)
    if not problem.width or not problem.entry_count:
        scatter_assign.clear(builder)
        return builder.plan("scatter, nothing")
    if not problem.indices:
        if cuts := scatter_pad.choose(builder):
            scatter_pad.plan(builder, cuts)
            return builder.plan("scatter, pad")
        if not problem.reaches_all:
            scatter_assign.clear(builder)
        scatter_assign.copy(builder)
        return builder.plan("scatter, assign")

    segments = scatter_segments.Segments(builder, builder.sides)
    zeroes = problem.reaches_all and not problem.accumulate
    room = problem.room
    has_room = room is None or room >= workspace_bound(problem, device).caller_nbytes
    across = scatter_across.choose(builder, has_room=has_room)
    is_small = problem.width * problem.key_count <= SMALL_CELLS * device.multiprocessors
    if (is_small or not across) and (local := segments.local()):
        if not zeroes:
            scatter_assign.clear(builder)
        segments.plan_local(local, zeroes=zeroes)
        return builder.plan("scatter, local")
    if problem.has_unique_keys:
        scatter_assign.clear(builder)
        scatter_assign.assign_rows(builder)
        return builder.plan("scatter, unique")
    if scatter_atomics.suits(builder):
        scatter_atomics.plan(builder)
        return builder.plan("scatter, atomics")
    bands = _bands(builder, across) if has_room else None
    if across and not bands:
        scatter_across.plan(builder, across, clears=not zeroes)
        return builder.plan("scatter, across")
    buckets = scatter_buckets.choose(builder) if has_room and not bands else None
    zeroes = zeroes and _zeroes_rows(segments, has_buckets=buckets is not None)
    if bands:
        scatter_bands.plan(builder, bands, zeroes=zeroes)
        return builder.plan("scatter, bands")
    if buckets:
        scatter_buckets.plan(builder, buckets, zeroes=zeroes)
        return builder.plan("scatter, buckets")
    sorts_values = scatter_sort.can_sort_values(builder)
    items = scatter_sort.plan(builder, clears=not zeroes, sorts_values=sorts_values)
    segments.plan_sorted(items, zeroes=zeroes, sorts_values=sorts_values)
    return builder.plan("scatter, sorted")


def _zeroes_rows(segments: scatter_segments.Segments, *, has_buckets: bool) -> bool:
    """Whether the sums should zero the untouched rows, or else follow a fill of all."""
    problem = segments.problem
    row, itemsize = problem.columns[0], problem.target.dtype.itemsize
    most = MAX_KEYS_PER_ENTRY if segments.has_vectors() else MAX_ODD_KEYS_PER_ENTRY
    most *= BUCKET_FACTOR if has_buckets else 1
    return (
        row.strides[TARGET] == itemsize
        and row.length * itemsize >= MIN_ZEROED_ROW_BYTES
        and problem.key_count <= most * problem.entry_count
    )


def _bands(
    builder: ScatterBuilder, across: scatter_across.Staging | None
) -> scatter_bands.Bands | None:
    problem = builder.problem
    is_sparse = problem.key_count > SPARSE_KEYS_PER_ENTRY * problem.entry_count
    if (
        problem.has_unique_keys
        or scatter_atomics.suits(builder)
        or (across and (across.strips or is_sparse))
    ):
        return None
    return scatter_bands.choose(builder)


def workspace_bound(problem: ScatterProblem, device: Device, *, least: bool = False) -> Workspace:
    """The `least` looks at sizes alone, and serves any layout, but not in every regime."""
    if not problem.indices or not problem.width:
        return Workspace({})
    builder = ScatterBuilder(problem, device)
    sizes = scatter_sort.buffer_sizes(builder)
    across = None if least else scatter_across.choose(builder)
    if not least and (bands := _bands(builder, across)):
        sizes |= bands.buffer_sizes
    chunks = scatter_segments.most_chunks(builder)
    sizes |= scatter_carries.buffer_sizes(builder, chunks, problem.width)
    if across or scatter_across.is_in_least_workspace(builder):
        sizes |= scatter_across.buffer_sizes(builder)
    sizes |= scatter_atomics.buffer_sizes(builder)
    bound = Workspace(sizes)
    if not least and (buckets := scatter_buckets.choose(builder)):
        own = Workspace(scatter_buckets.buffer_sizes(builder, buckets))
        return own if own.nbytes > bound.nbytes else bound
    return bound
