"""Plan the gradient of an index without arrays as one launch, which writes the zeros too."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, ceil_div
from cupyloss._core.scatter import ScatterProblem
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import (
    Access,
    divisor,
    operand,
    pack_access,
    scalar_access,
    whole_operand,
    widest_pack,
)
from cupyloss._plan.scatter import assign
from cupyloss._plan.scatter.builder import ScatterBuilder

# Packs of a thread: twice as many if they are less than vectors.
DEPTH = 4
MAX_RANK = 6
# Where the source's elements reach at most one of this many sectors, a plain fill and a copy are
# done sooner.
SPARSE_SECTORS = 4


class Cut(NamedTuple):
    """An axis of the target, of which the source has `taken` places, `step` apart from `low` on."""

    length: int
    low: int
    taken: int
    step: int
    source_stride: int
    target_stride: int


class Cuts(NamedTuple):
    axes: list[Cut]
    """Merged, and fastest first."""
    start: int
    """The source's offset at all their lows."""


def choose(builder: ScatterBuilder) -> Cuts | None:
    """Return None where this strategy does not pay or fit."""
    problem, target = builder.problem, builder.problem.target
    is_sparse = SPARSE_SECTORS * builder.tuning.sector_bytes * problem.width <= target.nbytes
    if (
        problem.indices
        or not problem.width
        or problem.reaches_all
        or problem.accumulate
        or (is_sparse and target.size > builder.tuning.small_cells * builder.device.multiprocessors)
        or assign.crosswise_axis(builder)
    ):
        return None
    cuts = _cuts(problem)
    return cuts if len(cuts.axes) <= MAX_RANK else None


def plan(builder: ScatterBuilder, cuts: Cuts) -> None:
    source, target = builder.problem.source, builder.problem.target
    (inner, *outer), start = cuts
    steps = [target.phase, *(cut.target_stride for cut in outer)]
    most = VECTOR_BYTES // target.dtype.itemsize
    width = widest_pack(target, most, inner.length, inner.target_stride, steps)

    starts = [source.phase + start, *(cut.source_stride for cut in outer)]
    access = pack_access(source, width, inner.source_stride, starts)
    is_whole = access == Access.VECTOR and inner.step == 1
    is_whole = is_whole and inner.low % width == inner.taken % width == 0
    unit = width if is_whole else 1
    inner = Cut(
        *(inner.length // width, inner.low // unit, inner.taken // unit, inner.step),
        *(inner.source_stride * unit, inner.target_stride * width),
    )
    axes = [
        [divisor(length), divisor(step), low, taken, strides]
        for length, low, taken, step, *strides in (inner, *outer)
    ]
    packs = target.size // width
    depth = DEPTH if width * target.dtype.itemsize >= VECTOR_BYTES else 2 * DEPTH
    builder.launch(
        "copy, and write zeros around",
        Skeleton("scatter/pad", "Pad"),
        {"packs": packs, "source_start": start, "axes": axes},
        ceil_div(packs, builder.threads * depth),
        Source=operand(source.dtype, access if is_whole else scalar_access(source)),
        Target=whole_operand(target, width),
        kWidth=width,
        Index=builder.device.index_type(target.size),
        kRank=len(axes),
        kDepth=depth,
        kWholePacks=is_whole,
        kSteps=inner.step > 1,
    )


def _cuts(problem: ScatterProblem) -> Cuts:
    selection, target = problem.selection, problem.target
    strides = problem.source.broadcast_strides(selection.result_shape)
    axes = zip(target.shape, selection.origin, target.strides, strict=True)
    cuts = [Cut(length, origin, 1, 1, 0, stride) for length, origin, stride in axes]
    start = 0
    for (axis, taken, step), stride in zip(selection.kept, strides, strict=True):
        if axis is None or taken == 1:
            continue
        cut = cuts[axis]._replace(taken=taken, step=abs(step), source_stride=stride)
        if step < 0:
            cut = cut._replace(low=cut.low + (taken - 1) * step, source_stride=-stride)
            start += (taken - 1) * stride
        cuts[axis] = cut

    merged: list[Cut] = []
    for cut in sorted((cut for cut in cuts if cut.length > 1), key=lambda c: abs(c.target_stride)):
        if merged and _continues(inner := merged[-1], cut):
            length, low, taken = (n * inner.length for n in (cut.length, cut.low, cut.taken))
            merged[-1] = inner._replace(length=length, low=low, taken=taken)
        else:
            merged.append(cut)
    return Cuts(merged, start)


def _continues(inner: Cut, outer: Cut) -> bool:
    """Whether the two can be walked as one axis."""
    return (
        inner.taken == inner.length
        and outer.step == 1
        and outer.target_stride == inner.length * inner.target_stride
        and (outer.taken == 1 or outer.source_stride == inner.length * inner.source_stride)
    )
