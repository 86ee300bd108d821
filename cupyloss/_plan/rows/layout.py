"""The rows of a row loss as its kernels see them, and what a strategy decides about them."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from cupyloss._core.layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    count,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._core.problem import Stage
from cupyloss._core.slots import CLASS_WEIGHT, LABELS, SAMPLE_WEIGHT, WORKSPACE, gradient_slot
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Config, Skeleton
from cupyloss._plan.packing import Access, Geometry, pack_access_beside
from cupyloss._plan.rows import records

MAX_BATCHES = 256
"""A thread's running sum takes no more, which bounds its rounding error."""


@dataclass(frozen=True)
class Walk:
    """A kernel that walks along rows."""

    skeleton: Skeleton
    access: dict[int, Access]
    geometry: Geometry
    """What follows `Rows::Layout`."""
    config: Config
    groups: int
    """Tasks before any split: rows, or groups of rows."""
    threads: tuple[int, int]
    part_columns: int
    groups_per_block: int = 1
    shared: int = 0
    most_blocks: int | None = None
    """Of a launch that takes whole rows."""
    max_threads: int | None = None
    """The block that the kernel is compiled for, if not the device's largest."""
    cluster: int = 1
    """The blocks that take the parts of a row together."""
    is_second_pass: bool = False
    """Whether it only writes the gradient, from states that an earlier launch must leave."""
    holds_rows: bool = False
    """Whether a row stays in registers or shared memory, so that two sweeps read it only once."""
    stage: Stage = Stage.ALONE
    """Otherwise its sums stay in the workspace, from the forward call to the backward one."""
    summed: tuple[int, ...] = ()
    """The broadcast inputs whose gradients it sums itself."""
    summing_tasks: Sequence[Axis] = ()
    """The parts of each such sum, and then the sums."""


class RowLayout:
    def __init__(self, builder: Builder) -> None:
        problem, spec = builder.problem, builder.problem.spec
        assert problem.axis is not None
        self.builder, self.device, self.tuning = builder, builder.device, builder.tuning
        self.itemsize, self.inputs = builder.itemsize, builder.inputs
        self.outputs, self.streams = builder.outputs, [*builder.inputs, *builder.outputs]
        self.folded = problem.folded
        per_row = (LABELS, SAMPLE_WEIGHT, *spec.upstreams, *spec.values, *spec.row_inputs)
        self.per_row = [slot for slot in per_row if slot in builder.layouts]
        self.reads = min(len(builder.inputs) + problem.weighs_columns, 3)
        """How many arrays are read along a row, as far as the tuning tables go."""

        weights = [CLASS_WEIGHT] * (CLASS_WEIGHT in builder.layouts)
        axes = builder.axes(
            [*self.streams, *map(gradient_slot, self.folded), *self.per_row, *weights]
        )
        self.columns = axes.pop(problem.axis)
        if self.columns.length == 1:
            for slot in self.streams:
                self.columns = self.columns.with_stride(slot, self.itemsize(slot))
        # Each axis carries its own number in the workspace's place until the order is known.
        axes = [axis.with_stride(WORKSPACE, number) for number, axis in enumerate(axes)]

        self.state_strides = [0] * len(axes)
        """Along each axis of the problem, how far apart the rows' records are numbered."""
        ordered, step = [], 1
        for axis in sort_axes(axes, [*self.streams, *self.per_row]):
            self.state_strides[axis.strides[WORKSPACE]] = step
            ordered.append(axis.with_stride(WORKSPACE, step))
            step *= axis.length
        self.state_strides.insert(problem.axis, 0)
        self.axes = merge_axes(ordered, spec.slot_count)
        self.rows, self.length = count(self.axes), self.columns.length

    def without_outputs(self) -> RowLayout:
        """The same rows in the same order, for a launch that only reads them."""
        reading = copy(self)
        reading.outputs, reading.folded, reading.streams = [], (), self.inputs
        return reading

    def tuned(self, by_inputs: Sequence[int]) -> int:
        return by_inputs[self.reads - 1]

    def is_adjacent(self, slot: int) -> bool:
        """Whether an operand's rows are contiguous."""
        is_aligned = self.builder.layouts[slot].is_aligned
        return is_aligned and self.columns.strides[slot] == self.itemsize(slot)

    def splits_sectors(self, slot: int) -> bool:
        """Whether some of an operand's contiguous runs begin inside a sector."""
        strides = sorted(abs(axis.strides[slot]) for axis in (self.columns, *self.axes))
        starts = (self.builder.layouts[slot].phase, *strides[1:])
        return any(start % self.tuning.sector_bytes for start in starts)

    def access_along(self, slot: int, width: int, aligned: int | None = None) -> Access:
        """For packs of neighbouring columns, which begin as suits the operand `aligned`."""
        layouts = self.builder.layouts
        return pack_access_beside(layouts, slot, width, self.columns, self.axes, aligned)

    def access_across(self, slot: int, width: int) -> Access:
        """For packs of neighbouring rows."""
        others = [*self.axes[1:], *[self.columns] * (self.length > 1)]
        return pack_access_beside(self.builder.layouts, slot, width, self.axes[0], others)

    @property
    def width(self) -> int:
        """The columns of a pack along a row."""
        if not self.is_adjacent(self.streams[0]):
            return 1
        return VECTOR_BYTES // max(map(self.itemsize, self.streams))

    @property
    def column_bytes(self) -> int:
        """What is read for each column."""
        return sum(map(self.itemsize, self.inputs))

    @property
    def may_take_two_passes(self) -> bool:
        """Whether the gradient may have a launch of its own, though rows are not split."""
        return records.has_room_for_states(self.builder.problem) and not self.builder.is_one_block

    def part_columns(self, wanted_parts: int, multiple: int) -> int:
        """The columns of each part, a `multiple` that gives at most `wanted_parts` parts."""
        most = 1 if self.builder.is_one_block else records.most_parts(self.builder.problem)
        return round_up(max(ceil_div(self.length, max(min(wanted_parts, most), 1)), 1), multiple)

    def parts(self, part_columns: int) -> int:
        return max(ceil_div(self.length, part_columns), 1)
