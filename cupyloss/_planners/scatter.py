"""Plan `getitem_backward`: pick a regime, and clear what it will not write."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._dtypes import FLOAT32, arithmetic
from cupyloss._getitem.problem import SCRATCH, SOURCE, TARGET, ScatterProblem
from cupyloss._layout import Axis, Layout, axes_of, ceil_div, count, merge_axes, sort_axes
from cupyloss._plan import Device, Plan
from cupyloss._planners import scatter_across, scatter_carries, scatter_segments, scatter_sort
from cupyloss._planners.packing import divisor, index_type, space
from cupyloss._planners.scatter_builder import Packed, ScatterBuilder, in_packs, row_starts
from cupyloss._workspace import Workspace

DEPTH = 4
# For each multiprocessor. Up to here, one launch beats three whose stores coalesce.
SMALL_CELLS = 4096
# Untouched rows are zeroed one by one, unless they are so narrow or so many that a fill is faster.
MIN_ZEROED_ROW_BYTES = 64
MAX_KEYS_PER_ENTRY = 8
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

    segments = scatter_segments.Segments(builder)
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
        _assign_rows(builder, segments.packed)
        return builder.plan("scatter, unique")
    if _may_use_atomics(builder) and _can_use_atomics(problem):
        _atomics(builder)
        return builder.plan("scatter, atomics")
    if across:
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
    if not zeroes:
        _clear(builder)
    segments.plan_sorted(zeroes=zeroes)
    return builder.plan("scatter, sorted")


def workspace_bound(problem: ScatterProblem, device: Device) -> Workspace:
    """This looks at sizes alone, since an `out` may change the regime."""
    if not problem.indices or not problem.width:
        return Workspace({})
    builder = ScatterBuilder(problem, device)
    sizes = scatter_sort.buffer_sizes(builder)
    sizes |= scatter_carries.buffer_sizes(builder, scatter_segments.most_chunks(builder))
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


def _assign_rows(builder: ScatterBuilder, packed: Packed) -> None:
    (keys, config), (layout, ranks) = builder.keys, builder.layout(packed.axes)
    packs = count(packed.axes)
    size = builder.problem.entry_count * packs
    builder.launch(
        "copy each row to its place",
        ("scatter_simple", "AssignRows"),
        [keys, layout, divisor(packs)],
        ceil_div(size, builder.threads * DEPTH),
        **config | ranks | packed.config,
        Index=index_type(builder.device, size),
        kAccumulates=builder.problem.accumulate,
        kTo=TARGET,
        kDepth=DEPTH,
    )


def _may_use_atomics(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    return (
        not problem.deterministic
        and problem.width <= MAX_ATOMIC_WIDTH
        and problem.key_count * problem.width >= MIN_ATOMIC_CELLS * builder.threads
    )


def _can_use_atomics(problem: ScatterProblem) -> bool:
    if problem.target.dtype == arithmetic(problem.target.dtype):
        return problem.target.is_aligned
    # A 16-bit target is summed in the workspace and then written whole.
    return not problem.accumulate


def _atomics(builder: ScatterBuilder) -> None:
    problem = builder.problem
    if problem.target.dtype == problem.real:
        _clear(builder)
        _atomic_add(builder, problem.columns, problem.cells, problem.target, TARGET, problem.start)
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
    _atomic_add(builder, columns, [Axis(problem.key_count, (step,))], sums, SCRATCH, start)
    for axis in problem.cells:
        copied.append(Axis(axis.length, (step, axis.strides[0])))
        step *= axis.length
    if not problem.reaches_all:
        _clear(builder)
    starts, addresses = (start, problem.start), (SCRATCH, TARGET)
    _assign(builder, "round", merge_axes(copied, 2), sums, problem.target, starts, addresses)


def _atomic_add(
    builder: ScatterBuilder,
    columns: Sequence[Axis],
    cells: Sequence[Axis],
    sums: Layout,
    to: int,
    start: int,
) -> None:
    problem, device = builder.problem, builder.device
    # Where a pack takes several atomics, neighbouring threads should have neighbouring cells.
    most = device.atomic_floats if problem.real == FLOAT32 else 1
    packed = in_packs(
        columns, problem.source, sums, row_starts(start, problem.entries, cells), most
    )
    (keys, config), packs = builder.keys, count(packed.axes)
    layout, ranks = builder.layout(packed.axes, cells, (0, start))
    size, slots = (
        problem.entry_count * packs,
        ATOMIC_SLOTS * builder.threads // min(packed.width, 2),
    )
    depth = max(ATOMIC_DEPTH // packed.width, MIN_ATOMIC_DEPTH)
    builder.launch(
        "add with atomics",
        ("scatter_simple", "AtomicAdd"),
        [keys, layout, divisor(packs), ceil_div(CLAIMS_PER_SLOT * slots, depth * builder.threads)],
        min(ceil_div(size, builder.threads * depth), ATOMIC_BLOCKS * device.multiprocessors),
        None,
        slots * (8 + packed.width * problem.real.itemsize),
        **config | ranks | packed.config,
        kSlots=slots,
        kLeastRepeats=LEAST_REPEATS,
        Index=index_type(device, size),
        kTo=to,
        kDepth=depth,
    )
