"""Plan the launches of `getitem_backward` that clear or copy, and sum nothing."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Axis,
    Layout,
    axes_of,
    ceil_div,
    count,
    merge_axes,
    sort_axes,
)
from cupyloss._planners import scatter_transpose
from cupyloss._planners.packing import Words, divisor, index_type, space
from cupyloss._planners.scatter_builder import Config, Packed, ScatterBuilder, Sides, in_packs

DEPTH = 4
MAX_WIDTH = VECTOR_BYTES // 2
# For each multiprocessor. Up to here the cache hides that two arrays disagree on the fast axis.
CACHED_ELEMENTS = 4096


def copy(builder: ScatterBuilder) -> None:
    """Serve an index that has no arrays."""
    problem = builder.problem
    axes, arrays, starts = problem.columns, (problem.source, problem.target), builder.sides.starts
    fastest = crosswise_axis(builder)
    if fastest and problem.source.dtype == problem.target.dtype and not problem.accumulate:
        others = [axis for axis in axes if axis is not fastest]
        scatter_transpose.plan(builder, "transpose", [fastest], others, *arrays, starts)
    else:
        assign(builder, "copy", axes, *arrays, starts)


def crosswise_axis(builder: ScatterBuilder) -> Axis | None:
    """The source's fastest axis, if it is not the target's and the cache cannot hide that."""
    axes = builder.problem.columns
    fastest = min(axes, key=lambda axis: abs(axis.strides[SOURCE]) or SECTOR_BYTES)
    differs = 0 < abs(fastest.strides[SOURCE]) < SECTOR_BYTES <= abs(axes[0].strides[SOURCE])
    is_large = builder.problem.width > CACHED_ELEMENTS * builder.device.multiprocessors
    return fastest if differs and is_large else None


def clear(builder: ScatterBuilder) -> None:
    target = builder.problem.target
    if target.size and not builder.problem.accumulate:
        axes = axes_of(target.shape, [(0,) * len(target.shape), target.strides])
        assign(builder, "clear", merge_axes(sort_axes(axes, [TARGET]), 2), None, target, (0, 0))


def assign(
    builder: ScatterBuilder,
    purpose: str,
    axes: Sequence[Axis],
    source: Layout | None,
    target: Layout,
    starts: tuple[int, int],
    addresses: tuple[int, int] = (SOURCE, TARGET),
) -> None:
    head, ends = _ends(axes, source, target, starts[TARGET])
    strides = axes[0].strides
    axes = [Axis(axes[0].length - ends, strides), *axes[1:]]
    starts = (starts[SOURCE] + head * strides[SOURCE], starts[TARGET] + head * strides[TARGET])
    packed = in_packs(axes, source, target, starts)
    packs = count(packed.axes)
    builder.launch(
        purpose,
        ("scatter_simple", "Assign"),
        [starts, space(packed.axes), head, ends],
        ceil_div(packs, builder.threads * DEPTH),
        **packed.config,
        Index=index_type(builder.device, packs),
        kAccumulates=builder.problem.accumulate,
        kFrom=addresses[0],
        kTo=addresses[1],
        kRank=len(axes),
        kDepth=DEPTH,
    )


def _ends(
    axes: Sequence[Axis], source: Layout | None, target: Layout, start: int
) -> tuple[int, int]:
    """The elements that keep contiguous arrays from being whole vectors: before those, and all."""
    length, size = axes[0].length, target.dtype.itemsize
    is_contiguous = axes[0].strides == (source.dtype.itemsize if source else 0, size)
    if len(axes) > 1 or not is_contiguous or length < 2 * MAX_WIDTH:
        return 0, 0
    head = -(target.phase + start) % VECTOR_BYTES // size
    return head, head + (length - head) % MAX_WIDTH


def entry_batch(
    builder: ScatterBuilder, sides: Sides, packed: Packed, *, is_crosswise: bool = False
) -> tuple[Words, Config]:
    """The geometry of `EntryBatch`, and its members of a Config."""
    (keys, config), (layout, ranks) = builder.keys, sides.layout(packed.axes)
    entries, packs = builder.problem.entry_count, count(packed.axes)
    config |= {"Index": index_type(builder.device, entries * packs), "kCrosswise": is_crosswise}
    inner = divisor(entries if is_crosswise else packs)
    return [keys, layout, inner], config | ranks | packed.config


def assign_rows(builder: ScatterBuilder) -> None:
    packed = builder.sides.packed()
    is_crosswise = all(map(builder.sides.is_crosswise, (SOURCE, TARGET)))
    geometry, config = entry_batch(builder, builder.sides, packed, is_crosswise=is_crosswise)
    builder.launch(
        "copy each row to its place",
        ("scatter_simple", "AssignRows"),
        geometry,
        ceil_div(builder.problem.entry_count * count(packed.axes), builder.threads * DEPTH),
        **config,
        kAccumulates=builder.problem.accumulate,
        kDepth=DEPTH,
    )
