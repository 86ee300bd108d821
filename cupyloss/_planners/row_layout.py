"""The rows of a row loss as its kernels see them, and what a regime decides about them."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod

from cupyloss._layout import Axis, ceil_div, count, merge_axes, round_up, sort_axes
from cupyloss._planners.builder import Builder
from cupyloss._planners.packing import Access, Words
from cupyloss._problem import Problem
from cupyloss._spec import CLASS_WEIGHT, LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE, WORKSPACE

MAX_RECORDS = 16384
"""Partial sums of split rows in the workspace."""
MIN_PART_COLUMNS = 64
_RECORD_REALS = 12


def record_bytes(problem: Problem) -> int:
    """`Rows::kRecordBytes`."""
    return _RECORD_REALS * problem.real.itemsize


def most_parts(problem: Problem) -> int:
    """Into how many parts a row may be split."""
    assert problem.axis is not None
    by_records = MAX_RECORDS // max(prod(problem.loss_shape), 1)
    return max(min(by_records, problem.shape[problem.axis] // MIN_PART_COLUMNS), 1)


@dataclass(frozen=True)
class Regime:
    """A kernel that walks along rows, ready to be launched in any phase."""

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
    config: dict[str, str | int | bool] = field(default_factory=dict)


class RowLayout:
    def __init__(self, builder: Builder) -> None:
        problem = builder.problem
        assert problem.axis is not None
        self.builder = builder
        self.streams = [*builder.inputs, *builder.outputs]
        self.per_row = [s for s in (LABELS, SAMPLE_WEIGHT, UPSTREAM, VALUE) if s in builder.layouts]

        self.reads = min(len(builder.inputs) + problem.weighs_columns, 3)
        """How many arrays are read along a row, as far as the planners' tables go."""

        axes = builder.axes(problem.shape, self.streams)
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
        """Along each axis of the problem, from one row's record to the next."""
        ordered, step = [], record_bytes(problem)
        for axis in sort_axes(axes, [*self.streams, *self.per_row]):
            self.state_strides[axis.strides[WORKSPACE]] = step
            ordered.append(axis.with_stride(WORKSPACE, step))
            step *= axis.length
        self.state_strides.insert(problem.axis, 0)
        self.axes = merge_axes(ordered, problem.spec.slot_count)
        self.rows, self.length = count(self.axes), self.columns.length

    def itemsize(self, slot: int) -> int:
        return self.builder.layouts[slot].dtype.itemsize

    def is_adjacent(self, slot: int) -> bool:
        """Whether an operand's rows are contiguous."""
        is_aligned = self.builder.layouts[slot].is_aligned
        return is_aligned and self.columns.strides[slot] == self.itemsize(slot)

    @property
    def column_bytes(self) -> int:
        """What is read for each column."""
        return sum(map(self.itemsize, self.builder.inputs))

    def part_columns(self, wanted_parts: int, multiple: int) -> int:
        """The columns of each part, a `multiple` that gives at most `wanted_parts` parts."""
        parts = max(min(wanted_parts, most_parts(self.builder.problem)), 1)
        return round_up(max(ceil_div(self.length, parts), 1), multiple)
