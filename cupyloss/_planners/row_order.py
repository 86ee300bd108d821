"""Order the rows so that each operand's sectors are used while they are cached.

Where operands disagree on the fastest axis of rows, the two are woven: one is cut into pieces, and
the other goes between a piece and the next. Threads that run together then take a patch of both.
"""

from __future__ import annotations

from itertools import combinations
from math import gcd, log2

from cupyloss._layout import SECTOR_BYTES, Axis
from cupyloss._planners import tiles
from cupyloss._planners.row_layout import RowLayout

# The best piece, and those that will do, where a wave shares itself between two axes.
PIECE_ROWS, PIECES = 8, range(2, 33)
# Cutting the shorter axis leaves its pieces far apart in time. That costs as much as a piece of
# this many times the best length.
SHORTER_AXIS_COST = 3
# The best piece, and those that will do, where the inputs agree.
RUN_ROWS, RUNS = 128, range(16, 513)
# That pays for short rows, so many along an axis that the cache would lose their labels' sectors.
# The second is for each multiprocessor.
MAX_ROW_BYTES, MIN_AXIS_ROWS = 256, 128
# Contiguous rows of this size are read as quickly in any order.
MIN_FREE_ROW_BYTES = 1024


def arrange(layout: RowLayout) -> RowLayout:
    """Return the same rows, in another order if that pays and a length has a fitting divisor."""
    if (
        layout.builder.is_one_block
        or not layout.length
        or not 1 < len(layout.axes) < tiles.MAX_RANK
    ):
        return layout
    return _for_streams(layout) or _for_headers(layout) or _for_repeats(layout) or layout


def _for_streams(layout: RowLayout) -> RowLayout | None:
    """Weave the fast axes of two inputs or gradients, which no tile of rows could serve."""
    axes, fastest = layout.axes, {}
    for slot in layout.streams:
        if fast := tiles.fast_axis([layout.columns, *axes], slot):
            fastest[slot] = fast - 1
    pairs = (
        (first, second)
        for (one, first), (other, second) in combinations(fastest.items(), 2)
        if _is_scattered(axes, one, first, second) and _is_scattered(axes, other, second, first)
    )
    if not (pair := next(pairs, None)):
        return None
    longer, shorter = sorted(pair, key=lambda axis: -axes[axis].length)
    cuts = [
        (abs(log2(piece / PIECE_ROWS)) + log2(cost), cut, other, piece)
        for cut, other, cost in ((longer, shorter, 1), (shorter, longer, SHORTER_AXIS_COST))
        for piece in PIECES
        if axes[cut].length % piece == 0
    ]
    return layout.reordered(_woven(axes, *min(cuts)[1:]), is_woven=True) if cuts else None


def _for_headers(layout: RowLayout) -> RowLayout | None:
    """Weave in the fast axis of labels, weights or losses, and leave the inputs long runs."""
    axes = layout.axes
    if (
        layout.length * layout.column_bytes > MAX_ROW_BYTES
        or axes[0].length < MIN_AXIS_ROWS * layout.builder.device.multiprocessors
    ):
        return None
    fastest = ((slot, tiles.fast_axis(axes, slot)) for slot in layout.per_row)
    other = next((own for slot, own in fastest if own and _is_scattered(axes, slot, own, 0)), None)
    if other is None or not (runs := [run for run in RUNS if axes[0].length % run == 0]):
        return None
    # A run keeps as much of the rows' alignment as it can.
    run = min(runs, key=lambda run: (-gcd(run, SECTOR_BYTES), abs(log2(run / RUN_ROWS))))
    return layout.reordered(_woven(axes, 0, other, run), is_woven=False)


def _for_repeats(layout: RowLayout) -> RowLayout | None:
    """Take rows that have an input in common together, so that it is fetched once."""
    axes = layout.axes
    is_long = layout.length * layout.itemsize(layout.streams[0]) >= MIN_FREE_ROW_BYTES
    first = max(axes, key=lambda axis: len(layout.held_along(axis)))
    if first is axes[0] or not (is_long and all(map(layout.is_adjacent, layout.streams))):
        return None
    return layout.reordered([first, *(axis for axis in axes if axis is not first)], is_woven=False)


def _is_scattered(axes: list[Axis], slot: int, own: int, other: int) -> bool:
    """Whether an operand's rows share sectors along its `own` axis, and not along the `other`."""
    return abs(axes[own].strides[slot]) < SECTOR_BYTES <= abs(axes[other].strides[slot])


def _woven(axes: list[Axis], cut: int, other: int, piece: int) -> list[Axis]:
    rest = [axis for i, axis in enumerate(axes) if i not in (cut, other)]
    pieces = [tiles.in_steps(axes[cut], piece)] * (piece < axes[cut].length)
    return [Axis(piece, axes[cut].strides), axes[other], *pieces, *rest]
