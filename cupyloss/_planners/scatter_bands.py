"""Plan the sorted sums of `getitem_backward` for arrays whose columns lie far apart.

Taken in the order of the keys, each of their elements would cost a whole sector. So a band of
columns at a time is transposed into rows in the workspace, or out of them.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import (
    SECTOR_BYTES,
    Axis,
    Layout,
    ceil_div,
    count,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._planners import scatter_sort, scatter_transpose
from cupyloss._planners.scatter_builder import ScatterBuilder, Sides
from cupyloss._planners.scatter_segments import Segments

MIN_WIDTH = 4
# The whole target passes through the workspace, which does not pay if most keys have no entry.
MAX_KEYS_PER_ENTRY = 16
# For each multiprocessor: the elements that make a lone band and one of several worth its launches,
# and the bytes past which a wider one gains nothing.
MIN_ELEMENTS, AMPLE_BYTES = (8192, 16384), 2**21
MAX_BANDS = 256


class Bands(NamedTuple):
    steps: int
    """What a band takes of the slowest axis of columns. It takes the others whole."""
    buffers: dict[int, Layout]
    """For the source, the target or both: a band's rows, one after another."""

    @property
    def buffer_sizes(self) -> dict[str, int]:
        names = {SOURCE: "band of grad_output", TARGET: "band of the result"}
        return {names[side]: buffer.nbytes for side, buffer in self.buffers.items()}


def choose(builder: ScatterBuilder) -> Bands | None:
    """Return None where this regime does not pay."""
    problem, multiprocessors = builder.problem, builder.device.multiprocessors
    entries, keys = problem.entry_count, problem.key_count
    # What is added to the target must not be rounded before.
    sums = problem.real if problem.accumulate else problem.target.dtype
    sides = {SOURCE: (entries, problem.source.dtype), TARGET: (keys, sums)}
    sides = {side: rows for side, rows in sides.items() if builder.sides.is_crosswise(side)}
    is_sparse = TARGET in sides and keys > MAX_KEYS_PER_ENTRY * entries
    if not sides or is_sparse or entries < builder.threads or problem.width < MIN_WIDTH:
        return None

    inner, length = count(problem.columns[:-1]), problem.columns[-1].length
    step_bytes = inner * sum(rows * dtype.itemsize for rows, dtype in sides.values())
    # So many steps make a band's rows whole sectors.
    unit = SECTOR_BYTES // gcd(SECTOR_BYTES, inner * problem.source.dtype.itemsize)
    ample = max(AMPLE_BYTES * multiprocessors // step_bytes, unit)
    most = min(builder.allowance // step_bytes, ample)
    if not most:
        return None
    unit = unit if unit <= most < length else 1
    bands = ceil_div(length, most // unit * unit)
    steps = round_up(ceil_div(length, bands), unit)
    least = MIN_ELEMENTS[bands > 1] * multiprocessors
    if bands > MAX_BANDS or entries * inner * steps < least:
        return None
    shapes = {side: ((rows, inner * steps), dtype) for side, (rows, dtype) in sides.items()}
    return Bands(steps, {side: Layout.dense(*shape) for side, shape in shapes.items()})


def plan(builder: ScatterBuilder, bands: Bands, *, zeroes: bool) -> None:
    """`zeroes` says whether to zero the rows without an entry of a target that has no buffer."""
    writes_all = builder.problem.reaches_all if TARGET in bands.buffers else zeroes
    whole, items = builder.sides, scatter_sort.plan(builder, clears=not writes_all)
    sizes = zip(bands.buffers, bands.buffer_sizes.items(), strict=True)
    offsets = {side: builder.reserve(*size) for side, size in sizes}
    *inner, outer = whole.columns
    for first in range(0, outer.length, bands.steps):
        band = sums = whole._replace(
            columns=[*inner, Axis(min(bands.steps, outer.length - first), outer.strides)],
            starts=(
                first * outer.strides[SOURCE],
                whole.starts[TARGET] + first * outer.strides[TARGET],
            ),
        )
        for side, buffer in bands.buffers.items():
            sums = sums.in_buffer(side, buffer, offsets[side])
        if SOURCE in offsets:
            _transpose(builder, SOURCE, band, sums)
        segments = Segments(builder, sums._replace(columns=merge_axes(sums.columns, 2)))
        segments.plan_sorted(items, zeroes=zeroes or TARGET in offsets)
        if TARGET in offsets:
            _transpose(builder, TARGET, sums, band)


def _transpose(builder: ScatterBuilder, side: int, read: Sides, written: Sides) -> None:
    """Copy one side of a band between the call's array and its buffer."""
    array, buffer = (read, written) if side == SOURCE else (written, read)
    rows, step = [], buffer.rows(side)[0].strides[0]
    for axis in array.rows(side):
        rows.append(Axis(axis.length, (step, step)).with_stride(side, axis.strides[0]))
        step *= axis.length
    rows = sort_axes(rows, [side])
    pairs = zip(read.columns, written.columns, strict=True)
    columns = [Axis(x.length, (x.strides[side], y.strides[side])) for x, y in pairs]
    lines = (merge_axes(rows, 2), merge_axes(columns, 2))
    along, across = lines if side == SOURCE else lines[::-1]
    scatter_transpose.plan(
        builder,
        f"transpose a band {'into' if side == SOURCE else 'out of'} the workspace",
        along,
        across,
        read.array(side),
        written.array(side),
        (read.starts[side], written.starts[side]),
        (read.addresses[side], written.addresses[side]),
        accumulate=side == TARGET and array.accumulate,
    )
