"""Plan the gradient of an input that was broadcast."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._layout import Axis, ceil_div, ceil_power_of_two, count, merge_axes, sort_axes
from cupyloss._planners.builder import BLOCK_THREADS, Builder
from cupyloss._planners.packing import divisor, index_type, space
from cupyloss._spec import WORKSPACE, gradient_slot

MAX_PARTS = 1 << 17
"""Partial sums in the workspace, over all cells of the result."""
THREADS_PER_MULTIPROCESSOR = 2048
MIN_TERMS_PER_LANE = 8

_FROM_ELEMENTS, _FROM_ROWS, _FROM_PARTS = range(3)


def plan_elements(builder: Builder, slot: int, read: Sequence[int]) -> None:
    axes = builder.axes(builder.problem.shape, [*read, gradient_slot(slot)])
    _plan(builder, slot, axes, read, _FROM_ELEMENTS)


def plan_rows(builder: Builder, slot: int, state_strides: Sequence[int]) -> None:
    """`state_strides` lead, along each axis of the problem, to the rows' saved states."""
    axes = builder.axes(builder.problem.shape, [*builder.inputs, gradient_slot(slot)])
    axes = [axis.with_stride(WORKSPACE, s) for axis, s in zip(axes, state_strides, strict=True)]
    _plan(builder, slot, axes, builder.inputs, _FROM_ROWS)


def _plan(
    builder: Builder, slot: int, axes: Sequence[Axis], read: Sequence[int], source: int
) -> None:
    own, operands = builder.layouts[slot].shape, builder.problem.spec.slot_count
    own = (1,) * (len(axes) - len(own)) + own
    priority = [*(other for other in read if other != slot), slot]
    kept = [axis for axis, n in zip(axes, own, strict=True) if n == axis.length]
    summed = [axis for axis, n in zip(axes, own, strict=True) if n != axis.length]
    is_sum_fastest = any(axis in summed for axis in sort_axes(axes, priority)[:1])
    kept, summed = (merge_axes(sort_axes(part, priority), operands) for part in (kept, summed))
    cells, terms = count(kept), count(summed)
    if not cells:
        return

    lanes = _lanes(builder, terms) if is_sum_fastest else 1
    wanted = THREADS_PER_MULTIPROCESSOR * builder.device.multiprocessors // (cells * lanes)
    parts = max(min(wanted, MAX_PARTS // cells, terms // (lanes * MIN_TERMS_PER_LANE)), 1)
    _launch(builder, slot, kept, summed, read, source, lanes, parts)
    if parts > 1:
        step = builder.problem.real.itemsize
        builder.reserve("partials", cells * parts * step)
        for i, axis in enumerate(kept):
            kept[i] = axis.with_stride(WORKSPACE, step)
            step *= axis.length
        across = Axis(parts, (0,) * operands).with_stride(WORKSPACE, step)
        _launch(builder, slot, kept, [across], (), _FROM_PARTS, _lanes(builder, parts), 1)


def _lanes(builder: Builder, terms: int) -> int:
    most = min(BLOCK_THREADS, builder.device.max_threads)
    return min(ceil_power_of_two(terms // MIN_TERMS_PER_LANE), most)


def _launch(
    builder: Builder,
    slot: int,
    kept: Sequence[Axis],
    summed: Sequence[Axis],
    read: Sequence[int],
    source: int,
    lanes: int,
    parts: int,
) -> None:
    cells, terms = count(kept), count(summed)
    teams = min(BLOCK_THREADS, builder.device.max_threads) // lanes
    name = builder.problem.names[slot]
    builder.launch(
        f"add the parts of {name}'s gradient" if source == _FROM_PARTS else f"fold into {name}",
        ("fold", "Fold"),
        builder.scalar_access(*read, gradient_slot(slot)),
        [space(kept), space(summed), divisor(cells), parts, ceil_div(terms, parts)],
        builder.blocks(ceil_div(cells * parts, teams), sums=False),
        (lanes, teams),
        Index=index_type(builder.device, cells * parts, terms),
        kSource=source,
        kFolded=builder.problem.spec.streams.index(slot),
        kKeptRank=len(kept),
        kSummedRank=len(summed),
    )
