"""The rows of a row loss as its kernels see them, and what a regime decides about them."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from math import prod

from cupyloss._layout import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Axis,
    ceil_div,
    count,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, Words, pack_access_beside
from cupyloss._problem import Problem
from cupyloss._spec import (
    CLASS_WEIGHT,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    VALUE,
    WORKSPACE,
    Role,
    gradient_slot,
)

MAX_RECORDS = 24576
"""Partial sums of split rows in the workspace."""
MIN_PART_COLUMNS = 64
RECORD_REALS = 8
_INTERLEAVED_STATES = 32


def record_bytes(problem: Problem) -> int:
    """Of a row's state, or of the sums of one of its parts."""
    return RECORD_REALS * problem.real.itemsize


def states_bytes(problem: Problem) -> int:
    return round_up(prod(problem.loss_shape), _INTERLEAVED_STATES) * record_bytes(problem)


def most_parts(problem: Problem) -> int:
    """Into how many parts a row may be split."""
    assert problem.axis is not None
    by_records = MAX_RECORDS // max(prod(problem.loss_shape), 1)
    return max(min(by_records, problem.shape[problem.axis] // MIN_PART_COLUMNS), 1)


def has_room_for_states(problem: Problem) -> bool:
    """Whether rows are long enough for a state each to be of use, and few or slow in memory."""
    axis = problem.axis
    assert axis is not None

    def is_slow(slot: int) -> bool:
        steps = [*map(abs, problem.layouts[slot].broadcast_strides(problem.shape))]
        return any(0 < step < steps[axis] for step in steps)

    is_few = prod(problem.loss_shape) <= MAX_RECORDS
    is_long = problem.shape[axis] >= 2 * MIN_PART_COLUMNS
    return is_long and (is_few or any(map(is_slow, problem.spec.slots_with(Role.PREDICTION))))


@dataclass(frozen=True)
class Regime:
    """A kernel that walks along rows."""

    name: str
    skeleton: tuple[str, str]
    access: dict[int, Access]
    geometry: Words
    """What follows `Rows::Layout`."""
    groups: int
    """Tasks before any split: rows, or bands of rows."""
    groups_per_block: int
    threads: tuple[int, int]
    shared: int
    part_columns: int
    most_blocks: int | None = None
    """Of a launch that takes whole rows."""
    max_threads: int | None = None
    """The block that the kernel is compiled for, if not the device's largest."""
    cluster: int = 1
    """The blocks that take the parts of a row together."""
    is_second_pass: bool = False
    """Whether it only writes the gradient, from states that an earlier launch must leave."""
    writes_at_once: bool = False
    """Whether it writes the gradient of a separable loss as it reads, even in parts of a row."""
    summed: tuple[int, ...] = ()
    """The broadcast inputs whose gradients it sums itself."""
    summing_tasks: Sequence[Axis] = ()
    """The parts of each such sum, and then the sums."""
    config: dict[str, str | int | bool] = field(default_factory=dict)


class RowLayout:
    def __init__(self, builder: Builder) -> None:
        problem = builder.problem
        assert problem.axis is not None
        self.builder = builder
        self.outputs, self.streams = builder.outputs, [*builder.inputs, *builder.outputs]
        self.per_row = [s for s in (LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE) if s in builder.layouts]

        self.reads = min(len(builder.inputs) + problem.weighs_columns, 3)
        """How many arrays are read along a row, as far as the planners' tables go."""

        axes = builder.axes(problem.shape, [*self.streams, *map(gradient_slot, problem.folded)])
        self.columns = axes.pop(problem.axis)
        if self.columns.length == 1:
            for slot in self.streams:
                self.columns = self.columns.with_stride(slot, builder.layouts[slot].dtype.itemsize)
        if weight := builder.layouts.get(CLASS_WEIGHT):
            self.columns = self.columns.with_stride(CLASS_WEIGHT, weight.strides[0])
        headers = builder.axes(problem.loss_shape, self.per_row)
        # Each axis carries its own number in the workspace's place until the order is known.
        axes = [
            Axis(axis.length, tuple(map(sum, zip(axis.strides, header.strides, strict=True))))
            .with_stride(WORKSPACE, number)
            for number, (axis, header) in enumerate(zip(axes, headers, strict=True))
        ]  # fmt: skip

        self.state_strides = [0] * len(axes)
        """Along each axis of the problem, how far apart the rows' records are numbered."""
        ordered, step = [], 1
        for axis in sort_axes(axes, [*self.streams, *self.per_row]):
            self.state_strides[axis.strides[WORKSPACE]] = step
            ordered.append(axis.with_stride(WORKSPACE, step))
            step *= axis.length
        self.state_strides.insert(problem.axis, 0)
        self.axes = merge_axes(ordered, problem.spec.slot_count)
        self.rows, self.length = count(self.axes), self.columns.length
        self.is_woven = False
        """Whether some inputs or gradients are fastest along the second axis of rows."""

    def reordered(self, axes: list[Axis], *, is_woven: bool) -> RowLayout:
        other = copy(self)
        other.axes, other.is_woven = axes, is_woven
        return other

    def without_outputs(self) -> RowLayout:
        """The same rows in the same order, for a launch that only reads them."""
        reading = copy(self)
        reading.outputs, reading.streams = [], self.builder.inputs
        return reading

    def itemsize(self, slot: int) -> int:
        return self.builder.layouts[slot].dtype.itemsize

    def held_along(self, axis: Axis) -> list[int]:
        """The inputs that do not change along an axis of rows."""
        return [slot for slot in self.builder.inputs if not axis.strides[slot]]

    def is_adjacent(self, slot: int) -> bool:
        """Whether an operand's rows are contiguous."""
        is_aligned = self.builder.layouts[slot].is_aligned
        return is_aligned and self.columns.strides[slot] == self.itemsize(slot)

    def is_dense(self, slot: int) -> bool:
        """Whether each of an operand's columns begins where the first axis ends the one before."""
        return self.columns.strides[slot] == self.axes[0].length * self.axes[0].strides[slot]

    def is_skewed(self, slot: int) -> bool:
        """Whether some of an operand's runs begin inside a sector."""
        strides = sorted(abs(axis.strides[slot]) for axis in (self.columns, *self.axes))
        starts = (self.builder.layouts[slot].phase, *strides[1:])
        return any(start % SECTOR_BYTES for start in starts)

    def pack_access(
        self, slot: int, width: int, along: Axis, others: Sequence[Axis], aligned: int | None = None
    ) -> Access:
        return pack_access_beside(self.builder.layouts, slot, width, along, others, aligned)

    @property
    def width(self) -> int:
        """The columns of a pack along a row."""
        if not self.is_adjacent(self.streams[0]):
            return 1
        return VECTOR_BYTES // max(map(self.itemsize, self.streams))

    @property
    def column_bytes(self) -> int:
        """What is read for each column."""
        return sum(map(self.itemsize, self.builder.inputs))

    def pack_words(self, width: int) -> int:
        """The registers that a pack of each input takes."""
        return sum(ceil_div(width * self.itemsize(slot), 4) for slot in self.builder.inputs)

    @property
    def may_take_two_passes(self) -> bool:
        """Whether the gradient may have a launch of its own, though rows are not split."""
        return has_room_for_states(self.builder.problem) and not self.builder.is_one_block

    def part_columns(self, wanted_parts: int, multiple: int) -> int:
        """The columns of each part, a `multiple` that gives at most `wanted_parts` parts."""
        parts = max(min(wanted_parts, most_parts(self.builder.problem)), 1)
        return round_up(max(ceil_div(self.length, parts), 1), multiple)

    def parts(self, part_columns: int) -> int:
        return max(ceil_div(self.length, part_columns), 1)
