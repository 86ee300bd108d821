"""The operands of an elementwise loss, as its kernels see them."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import Axis, merge_axes, sort_axes
from cupyloss._core.slots import COLUMN, LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE
from cupyloss._plan import tiles
from cupyloss._plan.builder import Builder

MIN_PLANE_ELEMENTS = 256
"""In a smaller plane of two fast axes, the cache hides that operands disagree on their order."""


class Plane(NamedTuple):
    """The fast axes of two operands that disagree, and the other axes."""

    columns: Axis
    rows: Axis
    outer: list[Axis]

    def is_by_rows(self, slot: int) -> bool:
        return tiles.is_by_rows(self.rows, self.columns, slot)


class ElementLayout:
    def __init__(self, builder: Builder) -> None:
        problem, self.builder = builder.problem, builder
        others = (slot for slot in (LABELS, SAMPLE_WEIGHT, UPSTREAM) if slot in builder.layouts)
        self.read = [*builder.inputs, *others]
        has_losses = VALUE in problem.request.results and not problem.reduced
        self.written = [*builder.outputs, *[VALUE] * has_losses]
        self.slots = [self.read[0], *self.written, *self.read[1:]]
        self.counters = [COLUMN] * (LABELS in builder.layouts)
        axes = sort_axes(builder.axes([*self.slots, *self.counters]), self.slots)
        self.axes = merge_axes(axes, problem.spec.slot_count)

    def find_plane(self) -> Plane | None:
        """Return None unless walking along the first axis would scatter an operand's accesses."""
        axes = self.axes
        # Only the strategy of packs counts columns.
        if self.builder.is_one_block or len(axes) > tiles.MAX_RANK or self.counters:
            return None
        for slot in self.slots:
            fast = tiles.fast_axis(axes, slot)
            if not fast or not axes[0].strides[slot]:
                continue
            if axes[0].length * axes[fast].length >= MIN_PLANE_ELEMENTS:
                return Plane(axes[0], axes[fast], [*axes[1:fast], *axes[fast + 1 :]])
        return None
