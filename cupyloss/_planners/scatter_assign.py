"""Plan the launches of `getitem_backward` that clear or copy, and sum nothing."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import (
    SECTOR_BYTES,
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
# For each multiprocessor. Up to here the cache hides that two arrays disagree on the fast axis.
CACHED_ELEMENTS = 4096


def copy(builder: ScatterBuilder) -> None:
    """Serve an index that has no arrays."""
    problem = builder.problem
    axes, arrays, starts = problem.columns, (problem.source, problem.target), builder.sides.starts
    fastest = min(axes, key=lambda axis: abs(axis.strides[SOURCE]) or SECTOR_BYTES)
    if (
        0 < abs(fastest.strides[SOURCE]) < SECTOR_BYTES <= abs(axes[0].strides[SOURCE])
        and problem.width > CACHED_ELEMENTS * builder.device.multiprocessors
        and problem.source.dtype == problem.target.dtype
        and not problem.accumulate
    ):
        others = [axis for axis in axes if axis is not fastest]
        scatter_transpose.plan(builder, "transpose", [fastest], others, *arrays, starts)
    else:
        assign(builder, "copy", axes, *arrays, starts)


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
