"""Plan `getitem_backward` as a sort of the entries, and sums of their runs. This takes any call."""

from __future__ import annotations

from cupyloss._core.layout import (
    Axis,
    Layout,
    ceil_div,
    floor_power_of_two,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._core.scatter import SCRATCH, SOURCE
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import space
from cupyloss._plan.scatter import assign, carries, sort, transpose
from cupyloss._plan.scatter.builder import ScatterBuilder, Sides
from cupyloss._plan.scatter.segments import MAX_LANES, MIN_SPAN, Segments, Walk

# Entries in a team's share, whose running sum must not drift, and for each thread of a block.
MAX_SPAN, BLOCK_ENTRIES_PER_THREAD = 63, 4
# The keys of a group, which is zeroed as a whole if it has no entry, and the groups of a thread.
MAX_GROUP_KEYS, SEARCHES_PER_THREAD = 4, 4

_TRANSPOSED = "grad_output, transposed"

ZEROED_BLOCK_BYTES = 256 * 1024
"""What a block zeroes."""


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves."""
    chunks = ceil_div(builder.problem.entry_count, MIN_SPAN * (builder.threads // MAX_LANES))
    sizes = sort.buffer_sizes(builder)
    sizes[_TRANSPOSED] = rows.nbytes if (rows := _transposed(builder)) else 0
    return sizes | carries.buffer_sizes(builder, chunks, builder.problem.width)


def plan(builder: ScatterBuilder, _: bool) -> None:
    items = sort.plan(builder)
    if not (zeroes := Segments(builder, builder.sides).zeroes_rows()):
        assign.clear(builder)
    sum_runs(builder, items, zeroes=zeroes)


def sum_runs(builder: ScatterBuilder, items: int, *, zeroes: bool) -> None:
    """`items` is the offset in the workspace of the sorted items."""
    segments = Segments(builder, _with_adjacent_columns(builder))
    walk, problem, tuning = segments.walk(segments.lanes), builder.problem, builder.tuning

    group = min(
        floor_power_of_two(2 * tuning.streamed_write_bytes // segments.row_bytes), MAX_GROUP_KEYS
    )
    groups = ceil_div(ZEROED_BLOCK_BYTES, walk.strip_bytes * group)
    block_keys = min(groups, SEARCHES_PER_THREAD * builder.threads) * group
    zeroing = ceil_div(problem.key_count, block_keys) if zeroes else 0
    span = _span(builder, walk, zeroing * walk.strips)
    chunks = ceil_div(problem.entry_count, span * walk.teams)
    # Blocks that run together should share the source's cache lines.
    tasks = [Axis(walk.strips, (1, 0)), Axis(zeroing + chunks, (0, 1))]
    sizes = carries.buffer_sizes(builder, chunks, problem.width)
    carried = [builder.reserve(*size) for size in sizes.items()]
    builder.launch(
        "sum runs of equal keys",
        Skeleton("scatter/sorted_sums", "ScatterSorted"),
        {
            "layout": walk.layout,
            "tasks": space(tasks[::-1] if segments.is_crosswise else tasks),
            "span": span,
            "chunks": chunks,
            "zeroing_chunks": zeroing,
            "block_keys": block_keys,
            "group_bits": group.bit_length() - 1,
            "items": items,
            "carry_keys": carried[0],
            "carry_sums": carried[1],
        },
        walk.strips * (zeroing + chunks),
        lanes=walk.lanes,
        shared=walk.edge_bytes + (span * walk.teams + 1) * builder.item_bytes,
        is_lean=segments.is_lean(),
        **walk.config,
        kZeroes=zeroes,
        kSearches=SEARCHES_PER_THREAD,
    )
    if chunks > 1:
        carries.plan(builder, segments.sides, chunks, carried)


def _transposed(builder: ScatterBuilder) -> Layout | None:
    """A buffer for the source's rows, if in sorted order each element would cost a sector."""
    problem = builder.problem
    rows = Layout.dense((problem.entry_count, problem.width), problem.source.dtype)
    is_large = rows.size >= 2 * builder.tuning.small_cells * builder.device.multiprocessors
    pays = is_large and problem.width >= 4 and builder.is_crosswise(builder.sides, SOURCE)
    return rows if pays and rows.nbytes <= builder.allowance else None


def _with_adjacent_columns(builder: ScatterBuilder) -> Sides:
    if not (rows := _transposed(builder)):
        return builder.sides
    old, start = builder.sides, builder.reserve(_TRANSPOSED, rows.nbytes)
    new, entries, step = old.in_buffer(SOURCE, rows, start), [], rows.strides[0]
    for axis in old.entries:
        entries.append(Axis(axis.length, (axis.strides[0], step)))
        step *= axis.length
    pairs = zip(old.columns, new.columns, strict=True)
    columns = [Axis(x.length, (x.strides[SOURCE], y.strides[SOURCE])) for x, y in pairs]
    along, across = merge_axes(sort_axes(entries, [SOURCE]), 2), merge_axes(columns, 2)
    purpose = "transpose grad_output into the workspace"
    transpose.plan(builder, purpose, along, across, old.source, rows, (0, start), SCRATCH)
    return new._replace(columns=merge_axes(new.columns, 2))


def _span(builder: ScatterBuilder, walk: Walk, zeroing_blocks: int) -> int:
    """A team's share. It is odd, which keeps the teams on different banks."""
    entries = builder.problem.entry_count
    room = (builder.device.shared_per_block - walk.edge_bytes) // builder.item_bytes - 1
    longest = min(min(BLOCK_ENTRIES_PER_THREAD * builder.threads, room) // walk.teams, MAX_SPAN)
    longest = max(longest - 1 | 1, MIN_SPAN)
    # A grid that is a multiple of the blocks that run at once ends evenly. A block that zeroes may
    # have little to do, but one that waited for its place would end late by its search.
    slots = builder.device.resident_tasks(builder.threads)
    taken = zeroing_blocks if zeroing_blocks <= 0.6 * slots else 0
    fewest = ceil_div(entries, longest * walk.teams) * walk.strips
    chunks = (round_up(fewest + taken, slots) - taken) // walk.strips
    return max(ceil_div(entries, chunks * walk.teams) | 1, MIN_SPAN)
