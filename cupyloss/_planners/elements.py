"""Plan an elementwise loss."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from cupyloss._layout import VECTOR_BYTES, Axis, ceil_div, count, merge_axes, sort_axes
from cupyloss._plan import Plan
from cupyloss._planners import elements_patches, elements_tiled, fold
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, index_type, pack_access, scalar_access, space
from cupyloss._planners.plane import find_plane
from cupyloss._spec import SAMPLE_WEIGHT, UPSTREAM, VALUE

MAX_WIDTH = 8
# A pack that straddles rows with gaps between them works out each element's address.
MAX_SCATTERED_WIDTH = 4
# What each thread has in flight. With a multiprocessor's thousand threads this covers the latency.
# Where arithmetic bounds the speed, as with 16-bit elements, more spreads the loop's own cost.
BYTES_IN_FLIGHT, HALF_BYTES_IN_FLIGHT = 64, 96
# A kernel that only sums is small enough for twice the threads, which then need half each.
SUMMING_BYTES_IN_FLIGHT = 32
MAX_DEPTH = 4
# For each multiprocessor. Tasks are all alike, so few blocks stay even, and end in fewer sums.
# Memory alone bounds 32-bit elements, which take the others: the last if they are stored too.
SUMMING_BLOCKS, LOADING_BLOCKS, STORING_BLOCKS = 16, 8, 24


def plan(builder: Builder) -> Plan:
    problem = builder.problem
    read = [*builder.inputs, *(s for s in (SAMPLE_WEIGHT, UPSTREAM) if s in builder.layouts)]
    written = list(builder.outputs)
    if VALUE in problem.request.results and not problem.reduced:
        written.append(VALUE)
    slots = [read[0], *written, *read[1:]]
    axes = merge_axes(sort_axes(builder.axes(problem.shape, slots), slots), problem.spec.slot_count)

    regime = "fold"
    if written or builder.sums:
        plane = find_plane(builder, axes, slots)
        if plane is None:
            regime = _plan_packs(builder, axes, read, written)
        else:
            arguments = (builder, plane, read, written)
            regime = elements_patches.plan(*arguments) or elements_tiled.plan(*arguments)
    for slot in problem.folded:
        fold.plan_elements(builder, slot, read)
    return builder.plan(regime, axes)


def _is_linear(axes: Sequence[Axis], slot: int) -> bool:
    """Whether an operand's offset is a multiple of the flat position."""
    return len(merge_axes([Axis(axis.length, (axis.strides[slot],)) for axis in axes], 1)) == 1


def _plan_packs(builder: Builder, axes: list[Axis], read: list[int], written: list[int]) -> str:
    layouts, lead, size = builder.layouts, read[0], count(axes)
    itemsize = layouts[lead].dtype.itemsize
    width = min(VECTOR_BYTES // itemsize, MAX_WIDTH)
    straddles = len(axes) > 1 and axes[0].length % width != 0
    if size > 1 and axes[0].strides[lead] != itemsize:
        width, straddles = 1, False
    elif straddles and not _is_linear(axes, lead):
        straddles = axes[0].length % 2 == 1
        width = min(width, MAX_SCATTERED_WIDTH) if straddles else gcd(width, axes[0].length)

    access = builder.scalar_access(VALUE)
    for slot in (*read, *written):
        layout, outer = layouts[slot], [] if straddles else [a.strides[slot] for a in axes[1:]]
        if straddles and not _is_linear(axes, slot):
            access[slot] = scalar_access(layout)
        else:
            access[slot] = pack_access(layout, width, axes[0].strides[slot], [layout.phase, *outer])
    moving = sum(layouts[s].dtype.itemsize for s in read if access[s] != Access.BROADCAST)
    in_flight = HALF_BYTES_IN_FLIGHT if itemsize == 2 else BYTES_IN_FLIGHT
    in_flight = in_flight if written else SUMMING_BYTES_IN_FLIGHT
    depth = max(min(in_flight // (width * max(moving, 1)), MAX_DEPTH), 1)

    threads = builder.threads()
    tasks = ceil_div(size, threads * width * depth)
    most = SUMMING_BLOCKS if itemsize != 4 else STORING_BLOCKS if written else LOADING_BLOCKS
    blocks = builder.blocks(tasks, sums=builder.sums, per_multiprocessor=most)
    builder.launch(
        "each element",
        ("map", "Map"),
        access,
        space(axes),
        blocks,
        (threads, 1),
        Index=index_type(builder.device, size),
        kRank=len(axes),
        kWidth=width,
        kDepth=depth,
        kStraddles=straddles,
    )
    builder.finish_sum(blocks)
    return "map, straddling packs" if straddles else "map, packs" if width > 1 else "map, scalars"
