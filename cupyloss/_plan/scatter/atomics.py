"""Plan `getitem_backward` with float atomics, which `deterministic=False` permits."""

from __future__ import annotations

from cupyloss._core.dtypes import FLOAT32, arithmetic
from cupyloss._core.layout import Axis, Layout, ceil_div, count, merge_axes
from cupyloss._core.scatter import SCRATCH, SOURCE, TARGET
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.scatter import assign, dealt
from cupyloss._plan.scatter.builder import ScatterBuilder, Sides

# Elements in flight for each thread, and the fewest packs.
DEPTH, MIN_DEPTH = 4, 2
# A block's first packs may claim slots. After this many for each, few slots are left.
CLAIMS_PER_SLOT = 2
# Cells that repeat in a block's first batch, from which on it keeps its slots.
LEAST_REPEATS = 4

WIDTH = 12
"""Atomics beat a sort on rows this narrow."""
DEALT_NUMBERS = 32_000
"""For each multiprocessor. From so many rows of one number on, dealing them is as quick."""
SLOTS = 8
"""For each thread, the cells that a block sums in shared memory."""


def _suits_sizes(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    return (
        not problem.deterministic
        and problem.width <= WIDTH
        # The threads of a block need cells to spread over.
        and problem.key_count * problem.width >= builder.threads
    )


def applies(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    is_many = problem.entry_count >= DEALT_NUMBERS * builder.device.multiprocessors
    if not _suits_sizes(builder) or (problem.width == 1 and is_many and dealt.choose(builder)):
        return False
    if problem.target.dtype == arithmetic(problem.target.dtype):
        return problem.target.is_aligned
    # A 16-bit target is summed in the workspace and then written whole.
    return not problem.accumulate


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves, whatever the target."""
    problem = builder.problem
    has_sums = _suits_sizes(builder) and problem.source.dtype.itemsize == 2
    return {"sums": problem.key_count * problem.width * problem.real.itemsize * has_sums}


def plan(builder: ScatterBuilder, _: bool) -> None:
    problem = builder.problem
    if problem.target.dtype == problem.real:
        assign.clear(builder)
        _atomic_add(builder, builder.sides)
        return

    sums = Layout.dense((problem.key_count, problem.width), problem.real)
    start = builder.reserve("sums", sums.nbytes)
    whole = [Axis(sums.size, (0, sums.dtype.itemsize))]
    assign.assign(builder, "clear the sums", whole, None, sums, (0, start), (SOURCE, SCRATCH))
    sides = builder.sides.in_buffer(TARGET, sums, start)
    _atomic_add(builder, sides)
    pairs = zip(problem.columns, sides.columns, strict=True)
    copied = [axis.with_stride(SOURCE, buffered.strides[TARGET]) for axis, buffered in pairs]
    step = sums.strides[0]
    for axis in problem.cells:
        copied.append(Axis(axis.length, (step, axis.strides[0])))
        step *= axis.length
    if not problem.reaches_all:
        assign.clear(builder)
    starts, addresses = (start, problem.start), (SCRATCH, TARGET)
    assign.assign(builder, "round", merge_axes(copied, 2), sums, problem.target, starts, addresses)


def _atomic_add(builder: ScatterBuilder, sides: Sides) -> None:
    problem, device = builder.problem, builder.device
    # Where a pack takes several atomics, neighbouring threads should have neighbouring cells.
    packed = sides.packed(device.atomic_floats if problem.real == FLOAT32 else 1)
    geometry, config = assign.entry_batch(builder, sides, packed)
    size = problem.entry_count * count(packed.axes)
    slots = SLOTS * builder.threads // min(packed.width, 2)
    depth = max(DEPTH // packed.width, MIN_DEPTH)
    builder.launch(
        "add with atomics",
        Skeleton("scatter/atomics", "AtomicAdd"),
        {
            "batches": geometry,
            "claiming_batches": ceil_div(CLAIMS_PER_SLOT * slots, depth * builder.threads),
        },
        min(ceil_div(size, builder.threads * depth), device.resident_tasks(builder.threads)),
        shared=slots * (8 + packed.width * problem.real.itemsize),
        **config,
        kSlots=slots,
        kLeastRepeats=LEAST_REPEATS,
        kDepth=depth,
    )
