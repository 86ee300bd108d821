"""Plan an elementwise loss."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from cupyloss._layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    count,
    floor_power_of_two,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._plan import Plan
from cupyloss._planners import elements_patches, elements_staged, elements_tiled, fold
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, index_type, pack_access, slot_mask, space
from cupyloss._planners.plane import find_plane
from cupyloss._spec import SAMPLE_WEIGHT, UPSTREAM, VALUE

MAX_WIDTH = 8
# What each thread has in flight. With a multiprocessor's thousand threads this covers the latency.
# Where arithmetic bounds the speed, as with 16-bit elements, more spreads the loop's own cost.
BYTES_IN_FLIGHT, HALF_BYTES_IN_FLIGHT = 64, 96
# Wide weights would leave such a thread a single pack, so two may take this much.
MAX_PAIR_BYTES = 128
# A kernel that only sums is small enough for twice the threads, which then need half each.
SUMMING_BYTES_IN_FLIGHT = 32
MAX_DEPTH = 4
# Peeling costs each batch some arithmetic. It beats a load for each element from the first depth
# on, and packs of half the width at the second.
MIN_PEELED_DEPTH, PEELED_DEPTH = 2, 3
# For each multiprocessor. Tasks are all alike, so few blocks stay even, and end in fewer sums.
# Memory alone bounds 32-bit elements, which take the next two: the second if they are stored too.
SUMMING_BLOCKS, LOADING_BLOCKS, STORING_BLOCKS, PEELING_BLOCKS = 16, 8, 24, 8


class _Packs(NamedTuple):
    regime: str
    width: int
    straddles: bool = False
    peeled_depth: int = 0
    """The most packs of a thread, if those that reach past a row's end are left out."""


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
            regime = (
                elements_patches.plan(*arguments)
                or elements_staged.plan(*arguments)
                or elements_tiled.plan(*arguments)
            )
    for slot in problem.folded:
        fold.plan_elements(builder, slot, read)
    return builder.plan(regime, axes)


def _is_linear(axes: Sequence[Axis], slot: int) -> bool:
    """Whether an operand's offset is a multiple of the flat position."""
    return len(merge_axes([Axis(axis.length, (axis.strides[slot],)) for axis in axes], 1)) == 1


def _choose_packs(builder: Builder, axes: list[Axis], lead: int) -> _Packs:
    itemsize, columns = builder.layouts[lead].dtype.itemsize, axes[0].length
    width = min(VECTOR_BYTES // itemsize, MAX_WIDTH)
    if count(axes) > 1 and abs(axes[0].strides[lead]) != itemsize:
        return _Packs("map, scalars", 1)
    if len(axes) == 1 or columns % width == 0:
        return _Packs("map, packs", width)
    straddling = _Packs("map, straddling packs", width, straddles=True)
    if _is_linear(axes, lead):
        return straddling
    divisor = gcd(width, columns)
    has_halves = divisor > 1 and 2 * divisor == width
    # A deeper batch would have more elements to peel than its block has threads.
    depth = min(columns // width**2, PEELED_DEPTH)
    # With wider elements, memory hides what the other ways cost.
    if itemsize == 2 and depth >= (PEELED_DEPTH if has_halves else MIN_PEELED_DEPTH):
        return _Packs("map, peeled packs", width, peeled_depth=depth)
    return _Packs("map, packs", divisor) if has_halves else straddling


def _access(
    builder: Builder, axes: list[Axis], width: int, slot: int, *, is_scattered: bool
) -> Access:
    layout, step = builder.layouts[slot], axes[0].strides[slot]
    if is_scattered:
        # As for packs that begin at any element.
        return pack_access(layout, width, step, [layout.phase, layout.dtype.itemsize])
    # Packs follow the flat position, so only the gaps can put them out of step.
    gaps = (axes[i].strides[slot] - count(axes[:i]) * step for i in range(1, len(axes)))
    return pack_access(layout, width, step, [layout.phase, *gaps])


def _plan_packs(builder: Builder, axes: list[Axis], read: list[int], written: list[int]) -> str:
    layouts, lead, columns = builder.layouts, read[0], axes[0].length
    packs, itemsize = _choose_packs(builder, axes, lead), layouts[lead].dtype.itemsize
    width, peels = packs.width, packs.peeled_depth > 0
    # Stores gain most from alignment. If their rows have gaps too, packs begin anew with each.
    if peels and not _is_linear(axes, (*written, lead)[0]):
        axes = [Axis(round_up(columns, width), axes[0].strides), *axes[1:]]

    slots = (*read, *written)
    scattered = [slot for slot in slots if packs.straddles and not _is_linear(axes, slot)]
    access = {s: _access(builder, axes, width, s, is_scattered=s in scattered) for s in slots}
    held = [slot for slot in read if access[slot] != Access.BROADCAST or slot in scattered]
    moving = sum(layouts[slot].dtype.itemsize for slot in held)
    in_flight = HALF_BYTES_IN_FLIGHT if itemsize == 2 else BYTES_IN_FLIGHT
    in_flight = in_flight if written or peels else SUMMING_BYTES_IN_FLIGHT
    pack_bytes = width * max(moving, 1)
    least = 2 if itemsize == 2 and written and 2 * pack_bytes <= MAX_PAIR_BYTES else 1
    depth = min(max(in_flight // pack_bytes, least), packs.peeled_depth or MAX_DEPTH)

    threads, size = builder.threads(), count(axes)
    tasks = ceil_div(size, threads * width * depth)
    most = SUMMING_BLOCKS if itemsize != 4 else STORING_BLOCKS if written else LOADING_BLOCKS
    most = PEELING_BLOCKS if peels else most
    blocks = builder.blocks(tasks, sums=builder.sums, per_multiprocessor=most)
    builder.launch(
        "each element",
        ("map", "Map"),
        builder.scalar_access(VALUE) | access,
        [space(axes), columns],
        blocks,
        (threads, 1),
        # A peeling block looks at rows past the last.
        Index=index_type(builder.device, size + peels * threads // width * axes[0].length),
        kRank=len(axes),
        kWidth=width,
        kDepth=depth,
        kScatteredSlots=slot_mask(scattered),
        kSpan=min(floor_power_of_two(columns + 1), width) if scattered else width,
        kPeels=peels,
    )
    builder.finish_sum(blocks)
    return packs.regime
