"""Plan the gradient of an input that was broadcast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    common_power_of_two,
    count,
    merge_axes,
    pack_axes,
    sort_axes,
)
from cupyloss._core.slots import CLASS_WEIGHT, COLUMN, WORKSPACE, gradient_slot
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, divisor, pack_access_beside, space

MAX_PARTS = 1 << 17
"""Partial sums in the workspace, over all cells of the result."""
# Packs in flight for each lane, as far as they hold no more terms than this.
DEPTH, FLIGHT_TERMS = 4, 16
# Lanes make up for the threads that packs of cells save. With more, a wave reads parts of lines.
LANES_FOR_PACKED_CELLS = 4

_FROM_ELEMENTS, _FROM_ROWS, _FROM_PARTS = range(3)

LANE_TERMS = 8
"""The least that a lane adds of a broadcast input's gradient."""


def plan_elements(builder: Builder, slot: int, read: Sequence[int]) -> None:
    axes = builder.axes([*read, gradient_slot(slot)])
    _plan(builder, slot, axes, read, _FROM_ELEMENTS)


def plan_rows(builder: Builder, slot: int, state_strides: Sequence[int]) -> None:
    """`state_strides` lead, along each axis of the problem, to the rows' saved states."""
    read = [*builder.inputs, *[CLASS_WEIGHT] * builder.problem.weighs_columns]
    axes = builder.axes([*read, COLUMN, gradient_slot(slot)])
    axes = [axis.with_stride(WORKSPACE, s) for axis, s in zip(axes, state_strides, strict=True)]
    _plan(builder, slot, axes, read, _FROM_ROWS)


def plan_row_parts(
    builder: Builder, slots: Sequence[int], columns: Axis, tasks: Sequence[Axis]
) -> None:
    """For each of `slots` in turn, each task left a row of sums. The first axis is to be added."""
    if tasks[0].length == 1:
        return
    (columns, parts, *groups), nbytes = _in_workspace(builder, [columns, *tasks])
    builder.reserve("partials", len(slots) * nbytes)
    for number, slot in enumerate(slots):
        _add_parts(builder, slot, [columns, *groups], parts, number * nbytes)


class _Sum(NamedTuple):
    """The axes of one launch. The fastest is counted in packs."""

    kept: Sequence[Axis]
    summed: Sequence[Axis]
    access: Mapping[int, Access]
    step: Sequence[int]
    width: int = 1
    sums_packs: bool = False
    start: int = 0
    """Where its terms begin among the partial sums."""


def _plan(
    builder: Builder, slot: int, axes: Sequence[Axis], read: Sequence[int], source: int
) -> None:
    own, operands = builder.problem.full_shape(slot), builder.problem.spec.slot_count
    priority = [*(other for other in read if other != slot), slot]
    kept = [axis for axis, n in zip(axes, own, strict=True) if n == axis.length]
    summed = [axis for axis, n in zip(axes, own, strict=True) if n != axis.length]
    is_sum_fastest = any(axis in summed for axis in sort_axes(axes, priority)[:1])
    kept, summed = (merge_axes(sort_axes(part, priority), operands) for part in (kept, summed))
    cells = count(kept)
    if not cells:
        return

    packed = _in_packs(builder, read, kept, summed, sums_packs=is_sum_fastest)
    terms = count(packed.summed)
    lanes = _lanes(builder, terms)
    if not is_sum_fastest:
        lanes = min(lanes, LANES_FOR_PACKED_CELLS if packed.width > 1 else 1)
    wanted = 2 * builder.device.resident_tasks(1) // (count(packed.kept) * lanes)
    most = min(MAX_PARTS // cells, terms // (lanes * LANE_TERMS))
    parts = max(min(wanted, most), 1)
    _launch(builder, slot, packed, source, lanes, parts)
    if parts > 1:
        (*kept, across), nbytes = _in_workspace(builder, [*kept, Axis(parts, (0,) * operands)])
        builder.reserve("partials", nbytes)
        _add_parts(builder, slot, kept, across)


def _in_workspace(builder: Builder, axes: Sequence[Axis]) -> tuple[list[Axis], int]:
    """The same axes with the strides of a dense array of partial sums, and its size."""
    dense, step = [], builder.problem.real.itemsize
    for axis in axes:
        dense.append(axis.with_stride(WORKSPACE, step))
        step *= axis.length
    return dense, step


def _add_parts(
    builder: Builder, slot: int, kept: Sequence[Axis], parts: Axis, start: int = 0
) -> None:
    of_parts = _Sum(kept, [parts], {}, parts.strides, start=start)
    _launch(builder, slot, of_parts, _FROM_PARTS, _lanes(builder, parts.length), 1)


def _in_packs(
    builder: Builder,
    read: Sequence[int],
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    *,
    sums_packs: bool,
) -> _Sum:
    fastest, *others = [*summed, *kept] if sums_packs else [*kept, *summed]
    layouts = {slot: builder.layouts[slot] for slot in read if slot in builder.layouts}
    most = VECTOR_BYTES // max(2, *map(builder.itemsize, layouts))
    # Each row has a state of its own, so packs stay within rows.
    width = 1 if fastest.strides[WORKSPACE] else common_power_of_two(fastest.length, most)
    access = {slot: pack_access_beside(layouts, slot, width, fastest, others) for slot in layouts}
    if sums_packs:
        return _Sum(kept, pack_axes(summed, width), access, fastest.strides, width, width > 1)
    return _Sum(pack_axes(kept, width), summed, access, fastest.strides, width)


def _lanes(builder: Builder, terms: int) -> int:
    return min(ceil_power_of_two(terms // LANE_TERMS), builder.device.block())


def _launch(builder: Builder, slot: int, what: _Sum, source: int, lanes: int, parts: int) -> None:
    cells, terms = count(what.kept), count(what.summed)
    teams = builder.device.block() // lanes
    name = builder.problem.names[slot]
    builder.launch(
        f"add the parts of {name}'s gradient" if source == _FROM_PARTS else f"fold into {name}",
        Skeleton("stages/fold", "Fold"),
        {**what.access, **builder.scalar_access(gradient_slot(slot))},
        {
            "kept": space(what.kept),
            "summed": space(what.summed),
            "step": what.step,
            "cells": divisor(cells),
            "parts": parts,
            "part_terms": ceil_div(terms, parts),
            "per_class": 1 / max(builder.problem.length, 1),
            "start": what.start,
        },
        builder.blocks(ceil_div(cells * parts, teams), sums=False),
        (lanes, teams),
        Index=builder.device.index_type(cells * parts, terms, builder.problem.length),
        kSource=source,
        kFolded=builder.problem.spec.streams.index(slot),
        kKeptRank=len(what.kept),
        kSummedRank=len(what.summed),
        kWidth=what.width,
        kSumsPacks=what.sums_packs,
        kDepth=min(DEPTH, FLIGHT_TERMS // what.width),
    )
