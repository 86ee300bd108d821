"""Plan `getitem_backward`: pick a regime, and clear what it will not write."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._dtypes import FLOAT32, arithmetic
from cupyloss._getitem.problem import SCRATCH, SOURCE, TARGET, ScatterProblem
from cupyloss._layout import Axis, Layout, axes_of, ceil_div, count, merge_axes, sort_axes
from cupyloss._plan import Device, Plan
from cupyloss._planners import (
    scatter_across,
    scatter_bands,
    scatter_carries,
    scatter_segments,
    scatter_sort,
)
from cupyloss._planners.packing import Words, divisor, index_type, space
from cupyloss._planners.scatter_builder import Config, Packed, ScatterBuilder, Sides, in_packs
from cupyloss._workspace import Workspace

DEPTH = 4
# For each multiprocessor. Up to here, one launch beats three whose stores coalesce.
SMALL_CELLS = 4096
# Untouched rows are zeroed one by one, unless they are so narrow or so many that a fill is faster.
MIN_ZEROED_ROW_BYTES = 64
MAX_KEYS_PER_ENTRY = 8
# Past this many, a thread for each key beats bands even if it cannot stage the source.
SPARSE_KEYS_PER_ENTRY = 3
# Atomics win on rows this narrow, given enough cells for each thread of a block to spread over.
MAX_ATOMIC_WIDTH = 16
MIN_ATOMIC_CELLS = 1
# Cells that a block sums in shared memory, for each thread, and blocks for each multiprocessor.
ATOMIC_SLOTS, ATOMIC_BLOCKS = 8, 4
# Elements in flight for each thread, and the fewest packs.
ATOMIC_DEPTH, MIN_ATOMIC_DEPTH = 4, 2
# A block's first packs may claim slots. After this many for each, few slots are left.
CLAIMS_PER_SLOT = 2
# Cells that repeat in a block's first batch, from which on it keeps its slots.
LEAST_REPEATS = 4


def plan(problem: ScatterProblem, device: Device) -> Plan:
    builder = ScatterBuilder(problem, device)
    if not problem.width or not problem.entry_count:
        _clear(builder)
        return builder.plan("scatter, nothing")
    if not problem.indices:
        if not problem.reaches_all:
            _clear(builder)
        starts = (0, problem.start)
        _assign(builder, "copy", problem.columns, problem.source, problem.target, starts)
        return builder.plan("scatter, assign")

    segments = scatter_segments.Segments(builder, builder.sides)
    zeroes = problem.reaches_all and not problem.accumulate
    across = scatter_across.choose(builder)
    is_small = problem.width * problem.key_count <= SMALL_CELLS * device.multiprocessors
    if (is_small or not across) and (local := segments.local()):
        if not zeroes:
            _clear(builder)
        segments.plan_local(local, zeroes=zeroes)
        return builder.plan("scatter, local")
    if problem.has_unique_keys:
        _clear(builder)
        _assign_rows(builder)
        return builder.plan("scatter, unique")
    if _uses_atomics(builder):
        _atomics(builder)
        return builder.plan("scatter, atomics")
    has_room = (
        problem.room is None or problem.room >= workspace_bound(problem, device).caller_nbytes
    )
    bands = _bands(builder) if has_room else None
    if across and not bands:
        if not zeroes:
            _clear(builder)
        scatter_across.plan(builder, across)
        return builder.plan("scatter, across")
    row = problem.columns[0]
    zeroes = (
        zeroes
        and row.strides[TARGET] == problem.target.dtype.itemsize
        and row.length * row.strides[TARGET] >= MIN_ZEROED_ROW_BYTES
        and problem.key_count <= MAX_KEYS_PER_ENTRY * problem.entry_count
    )
    if bands:
        if not (problem.reaches_all if TARGET in bands.buffers else zeroes):
            _clear(builder)
        scatter_bands.plan(builder, bands, zeroes=zeroes)
        return builder.plan("scatter, bands")
    if not zeroes:
        _clear(builder)
    sorts_values = scatter_sort.can_sort_values(builder)
    items = scatter_sort.plan(builder, sorts_values=sorts_values)
    segments.plan_sorted(items, zeroes=zeroes, sorts_values=sorts_values)
    return builder.plan("scatter, sorted")


def _bands(builder: ScatterBuilder) -> scatter_bands.Bands | None:
    problem, across = builder.problem, scatter_across.choose(builder)
    is_sparse = problem.key_count > SPARSE_KEYS_PER_ENTRY * problem.entry_count
    if (
        problem.has_unique_keys
        or _uses_atomics(builder)
        or (across and (across.strips or is_sparse))
    ):
        return None
    return scatter_bands.choose(builder)


def workspace_bound(problem: ScatterProblem, device: Device, *, least: bool = False) -> Workspace:
    """The `least` looks at sizes alone, and serves any layout, but without the speed of bands."""
    if not problem.indices or not problem.width:
        return Workspace({})
    builder = ScatterBuilder(problem, device)
    sizes = scatter_sort.buffer_sizes(builder)
    if not least and (bands := _bands(builder)):
        sizes |= bands.buffer_sizes
    chunks = scatter_segments.most_chunks(builder)
    sizes |= scatter_carries.buffer_sizes(builder, chunks, problem.width)
    sizes |= scatter_across.buffer_sizes(builder)
    if _may_use_atomics(builder) and problem.source.dtype.itemsize == 2:
        sizes["sums"] = problem.key_count * problem.width * problem.real.itemsize
    return Workspace(sizes)


def _clear(builder: ScatterBuilder) -> None:
    target = builder.problem.target
    if target.size and not builder.problem.accumulate:
        axes = axes_of(target.shape, [(0,) * len(target.shape), target.strides])
        _assign(builder, "clear", merge_axes(sort_axes(axes, [TARGET]), 2), None, target, (0, 0))


def _assign(
    builder: ScatterBuilder,
    purpose: str,
    axes: Sequence[Axis],
    source: Layout | None,
    target: Layout,
    starts: tuple[int, int],
    addresses: tuple[int, int] = (SOURCE, TARGET),
) -> None:
    packed = in_packs(axes, source, target, [Axis(1, starts)])
    packs = count(packed.axes)
    builder.launch(
        purpose,
        ("scatter_simple", "Assign"),
        [starts, space(packed.axes)],
        ceil_div(packs, builder.threads * DEPTH),
        **packed.config,
        Index=index_type(builder.device, packs),
        kAccumulates=builder.problem.accumulate,
        kFrom=addresses[0],
        kTo=addresses[1],
        kRank=len(axes),
        kDepth=DEPTH,
    )


def _entry_batch(
    builder: ScatterBuilder, sides: Sides, packed: Packed, *, is_crosswise: bool = False
) -> tuple[Words, Config]:
    """The geometry of `EntryBatch`, and its members of a Config."""
    (keys, config), (layout, ranks) = builder.keys, sides.layout(packed.axes)
    entries, packs = builder.problem.entry_count, count(packed.axes)
    config |= {"Index": index_type(builder.device, entries * packs), "kCrosswise": is_crosswise}
    return [
        keys,
        layout,
        divisor(entries if is_crosswise else packs),
    ], config | ranks | packed.config


def _assign_rows(builder: ScatterBuilder) -> None:
    packed = builder.sides.packed()
    is_crosswise = all(map(builder.sides.is_crosswise, (SOURCE, TARGET)))
    geometry, config = _entry_batch(builder, builder.sides, packed, is_crosswise=is_crosswise)
    builder.launch(
        "copy each row to its place",
        ("scatter_simple", "AssignRows"),
        geometry,
        ceil_div(builder.problem.entry_count * count(packed.axes), builder.threads * DEPTH),
        **config,
        kAccumulates=builder.problem.accumulate,
        kDepth=DEPTH,
    )


def _may_use_atomics(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    return (
        not problem.deterministic
        and problem.width <= MAX_ATOMIC_WIDTH
        and problem.key_count * problem.width >= MIN_ATOMIC_CELLS * builder.threads
    )


def _uses_atomics(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    if not _may_use_atomics(builder):
        return False
    if problem.target.dtype == arithmetic(problem.target.dtype):
        return problem.target.is_aligned
    # A 16-bit target is summed in the workspace and then written whole.
    return not problem.accumulate


def _atomics(builder: ScatterBuilder) -> None:
    problem = builder.problem
    if problem.target.dtype == problem.real:
        _clear(builder)
        _atomic_add(builder, builder.sides)
        return

    sums = Layout.dense((problem.key_count * problem.width,), problem.real)
    start = builder.reserve("sums", sums.nbytes)
    whole = [Axis(sums.size, (0, sums.dtype.itemsize))]
    _assign(builder, "clear the sums", whole, None, sums, (0, start), (SOURCE, SCRATCH))
    columns, copied, step = [], [], sums.dtype.itemsize
    for axis in problem.columns:
        columns.append(axis.with_stride(TARGET, step))
        copied.append(axis.with_stride(SOURCE, step))
        step *= axis.length
    cells = [Axis(problem.key_count, (step,))]
    sides = builder.sides._replace(target=sums, columns=columns, cells=cells)
    _atomic_add(builder, sides._replace(starts=(0, start), addresses=(SOURCE, SCRATCH)))
    for axis in problem.cells:
        copied.append(Axis(axis.length, (step, axis.strides[0])))
        step *= axis.length
    if not problem.reaches_all:
        _clear(builder)
    starts, addresses = (start, problem.start), (SCRATCH, TARGET)
    _assign(builder, "round", merge_axes(copied, 2), sums, problem.target, starts, addresses)


def _atomic_add(builder: ScatterBuilder, sides: Sides) -> None:
    problem, device = builder.problem, builder.device
    # Where a pack takes several atomics, neighbouring threads should have neighbouring cells.
    packed = sides.packed(device.atomic_floats if problem.real == FLOAT32 else 1)
    geometry, config = _entry_batch(builder, sides, packed)
    size = problem.entry_count * count(packed.axes)
    slots = ATOMIC_SLOTS * builder.threads // min(packed.width, 2)
    depth = max(ATOMIC_DEPTH // packed.width, MIN_ATOMIC_DEPTH)
    builder.launch(
        "add with atomics",
        ("scatter_simple", "AtomicAdd"),
        [geometry, ceil_div(CLAIMS_PER_SLOT * slots, depth * builder.threads)],
        min(ceil_div(size, builder.threads * depth), ATOMIC_BLOCKS * device.multiprocessors),
        None,
        slots * (8 + packed.width * problem.real.itemsize),
        **config,
        kSlots=slots,
        kLeastRepeats=LEAST_REPEATS,
        kDepth=depth,
    )
