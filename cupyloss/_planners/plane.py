"""The plane of the two fast axes, where the operands of an elementwise loss disagree on one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cupyloss._layout import Axis, count
from cupyloss._planners import tiles
from cupyloss._planners.builder import Builder

# With fewer elements in the plane, the cache hides the disagreement.
MIN_ELEMENTS = 256
# A first axis of less is joined with the next, where that is possible.
MIN_UNJOINED_BYTES = 256


class Plane(NamedTuple):
    columns: list[Axis]
    """The first input's fast axis, and the next if all who run along the one do so through both."""
    rows: Axis
    outer: list[Axis]

    def is_by_rows(self, slot: int) -> bool:
        return tiles.is_by_rows(self.rows, self.columns[0], slot)


def find_plane(builder: Builder, axes: Sequence[Axis], slots: Sequence[int]) -> Plane | None:
    """Return None unless the first axis would read one of `slots` scattered."""
    if builder.is_one_block or len(axes) > tiles.MAX_RANK:
        return None
    for slot in slots:
        fast = tiles.fast_axis(axes, slot)
        if fast and axes[0].strides[slot]:
            outer = [axis for i, axis in enumerate(axes) if i not in (0, fast)]
            plane = Plane([axes[0]], axes[fast], outer)
            if fast > 1 and _can_join(builder, plane, slots):
                plane = Plane([axes[0], axes[1]], axes[fast], outer[1:])
            if count(plane.columns) * plane.rows.length >= MIN_ELEMENTS:
                return plane
    return None


def _can_join(builder: Builder, plane: Plane, slots: Sequence[int]) -> bool:
    first, second = plane.columns[0], plane.outer[0]
    is_short = first.length * builder.layouts[slots[0]].dtype.itemsize < MIN_UNJOINED_BYTES
    return is_short and all(
        second.strides[slot] == first.length * first.strides[slot]
        for slot in filter(plane.is_by_rows, slots)
    )
