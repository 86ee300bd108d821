"""Plan the launches of `getitem_backward` that clear or copy, and sum nothing."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    Layout,
    axes_of,
    ceil_div,
    count,
    merge_axes,
    sort_axes,
)
from cupyloss._core.scatter import SOURCE, TARGET
from cupyloss._plan.launches import Config, Skeleton
from cupyloss._plan.packing import (
    Geometry,
    divisor,
    space,
)
from cupyloss._plan.scatter import transpose
from cupyloss._plan.scatter.builder import Packed, ScatterBuilder, Sides, in_packs

DEPTH = 4
MAX_WIDTH = VECTOR_BYTES // 2


def is_plain_copy(builder: ScatterBuilder) -> bool:
    """Whether the index has no arrays, or selects nothing."""
    problem = builder.problem
    return not (problem.indices and problem.width and problem.entry_count)


def copy(builder: ScatterBuilder, _: bool) -> None:
    problem = builder.problem
    is_empty = not (problem.width and problem.entry_count)
    if is_empty or not problem.reaches_all:
        clear(builder)
    if is_empty:
        return
    axes, arrays, starts = problem.columns, (problem.source, problem.target), builder.sides.starts
    fastest = crosswise_axis(builder)
    if fastest and problem.source.dtype == problem.target.dtype and not problem.accumulate:
        others = [axis for axis in axes if axis is not fastest]
        transpose.plan(builder, "transpose", [fastest], others, *arrays, starts)
    else:
        assign(builder, "copy", axes, *arrays, starts)


def crosswise_axis(builder: ScatterBuilder) -> Axis | None:
    """The source's fastest axis, if it is not the target's and the cache cannot hide that."""
    axes, sector = builder.problem.columns, builder.tuning.sector_bytes
    fastest = min(axes, key=lambda axis: abs(axis.strides[SOURCE]) or sector)
    differs = 0 < abs(fastest.strides[SOURCE]) < sector <= abs(axes[0].strides[SOURCE])
    return fastest if differs and not builder.is_small else None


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
        Skeleton("scatter/assign", "Assign"),
        {"start": starts, "packs": space(packed.axes), "head": head, "ends": ends},
        ceil_div(packs, builder.threads * DEPTH),
        **packed.config,
        Index=builder.device.index_type(packs),
        kAccumulates=builder.problem.accumulate and addresses[1] == TARGET,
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
) -> tuple[Geometry, Config]:
    """The geometry of `EntryBatch`, and its members of a Config."""
    (keys, config), (layout, ranks) = builder.keys(), sides.layout(packed.axes)
    entries, packs = builder.problem.entry_count, count(packed.axes)
    config |= {"Index": builder.device.index_type(entries * packs), "kCrosswise": is_crosswise}
    inner = divisor(entries if is_crosswise else packs)
    return {"keys": keys, "layout": layout, "inner": inner}, config | ranks | packed.config


def copy_rows(builder: ScatterBuilder, _: bool) -> None:
    """For keys that cannot repeat."""
    clear(builder)
    packed = builder.sides.packed()
    is_crosswise = all(builder.is_crosswise(builder.sides, side) for side in (SOURCE, TARGET))
    geometry, config = entry_batch(builder, builder.sides, packed, is_crosswise=is_crosswise)
    builder.launch(
        "copy each row to its place",
        Skeleton("scatter/assign", "AssignRows"),
        geometry,
        ceil_div(builder.problem.entry_count * count(packed.axes), builder.threads * DEPTH),
        **config,
        kAccumulates=builder.problem.accumulate,
        kDepth=DEPTH,
    )
