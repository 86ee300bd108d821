"""Collect the launches of `getitem_backward`: what ``scatter/scatter.hip`` needs of the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from cupyloss._core.dtypes import arithmetic, device_name
from cupyloss._core.layout import VECTOR_BYTES, Axis, Layout, count, pack_axes
from cupyloss._core.scatter import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem
from cupyloss._core.workspace import Workspace
from cupyloss._plan.device import Device
from cupyloss._plan.launches import MAX_BLOCKS, Config, Kernel, Launch, Plan, Skeleton, constants
from cupyloss._plan.packing import (
    Geometry,
    operand,
    pack,
    scalar_access,
    space,
    type_list,
    whole_operand,
    widest_pack,
)

MAX_SUM_BYTES = 32
"""A lane's sums of one row. Each thread keeps two of them in shared memory."""
ENTRY_BYTES, CELL_BYTES = 32, 4
"""What a faster strategy may take of the workspace, for each entry and each cell of the target."""


class Packed(NamedTuple):
    """Columns counted in packs, and the members of a Config that say how to reach them."""

    axes: list[Axis]
    width: int
    config: Config


def in_packs(
    columns: Sequence[Axis],
    source: Layout | None,
    target: Layout,
    starts: tuple[int, int],
    rows: Sequence[Axis] = (),
    most: int = VECTOR_BYTES,
) -> Packed:
    """Use the widest pack that is aligned in both arrays, from `starts` on and in all `rows`."""
    sides = {TARGET: target} if source is None else {SOURCE: source, TARGET: target}
    inner, others = columns[0], [*columns[1:], *rows]
    width = min(
        VECTOR_BYTES // min(layout.dtype.itemsize for layout in sides.values()),
        MAX_SUM_BYTES // arithmetic(target.dtype).itemsize,
        most,
    )
    for side, layout in sides.items():
        offsets = [layout.phase + starts[side], *(axis.strides[side] for axis in others)]
        width = widest_pack(layout, width, inner.length, inner.strides[side], offsets)
    config: Config = {
        "Source": "Absent" if source is None else whole_operand(source, width),
        "Target": whole_operand(target, width),
        "kWidth": width,
    }
    return Packed(pack_axes(columns, width), width, config)


class Sides(NamedTuple):
    """Where a launch finds its source and its target: the call's arrays, or parts of the workspace.

    The lists of axes are those of `ScatterProblem`.
    """

    source: Layout
    target: Layout
    columns: Sequence[Axis]
    entries: Sequence[Axis]
    cells: Sequence[Axis]
    starts: tuple[int, int]
    accumulate: bool
    addresses: tuple[int, int] = (SOURCE, TARGET)

    @property
    def width(self) -> int:
        return count(self.columns)

    def rows(self, side: int) -> Sequence[Axis]:
        return self.entries if side == SOURCE else self.cells

    def in_buffer(self, side: int, buffer: Layout, offset: int) -> Sides:
        """Put a buffer of adjacent rows, at `offset` in the workspace, in the place of one side."""
        columns, step = [], buffer.dtype.itemsize
        for axis in self.columns:
            columns.append(axis.with_stride(side, step))
            step *= axis.length
        rows = [Axis(buffer.shape[0], (step,))]
        if side == SOURCE:
            moved = self._replace(source=buffer, entries=rows)
            starts, addresses = (offset, self.starts[TARGET]), (SCRATCH, self.addresses[TARGET])
        else:
            moved = self._replace(target=buffer, cells=rows, accumulate=False)
            starts, addresses = (self.starts[SOURCE], offset), (self.addresses[SOURCE], SCRATCH)
        return moved._replace(columns=columns, starts=starts, addresses=addresses)

    def packed(self, most: int = VECTOR_BYTES) -> Packed:
        rows = [
            *(Axis(axis.length, (axis.strides[0], 0)) for axis in self.entries),
            *(Axis(axis.length, (0, axis.strides[0])) for axis in self.cells),
        ]
        return in_packs(self.columns, self.source, self.target, self.starts, rows, most)

    def layout(self, packs: Sequence[Axis]) -> tuple[Geometry, Config]:
        """The struct `ScatterLayout`, and its members of a Config."""
        spaces = {"packs": packs, "entries": self.entries, "cells": self.cells}
        ranks = zip(
            ("kColumnRank", "kEntryRank", "kCellRank"), map(len, spaces.values()), strict=True
        )
        addresses = {"kFrom": self.addresses[SOURCE], "kTo": self.addresses[TARGET]}
        geometry = {name: space(axes) for name, axes in spaces.items()}
        return {"start": self.starts, **geometry}, dict(ranks) | addresses


@dataclass(frozen=True)
class ScatterPlan(Plan):
    cuts: tuple[int, ...] = ()
    """The launches before which the host steps in, to wait or to give another target."""

    def stages(self) -> list[Plan]:
        bounds = pairwise((0, *self.cuts, len(self.launches)))
        return [replace(self, launches=self.launches[a:b], cuts=()) for a, b in bounds]


class ScatterBuilder:
    def __init__(
        self,
        problem: ScatterProblem,
        device: Device,
        *,
        has_room: bool = True,
        checks: bool = False,
    ) -> None:
        self.checks = checks
        """Whether the plan is to begin with a stage that checks the indices."""
        self.problem, self.device, self.tuning = problem, device, device.tuning
        self.threads, self.has_room = device.block(), has_room
        """The second is false if the caller's workspace serves only the frugal strategies."""
        self.key_type = device.index_type(problem.key_count)
        self.index_type = device.index_type(problem.entry_count, problem.width, problem.key_count)
        self.key_bytes, self.index_bytes = (
            4 if name == "i32" else 8 for name in (self.key_type, self.index_type)
        )
        self.item_bytes = 2 * self.index_bytes
        cells = problem.key_count * problem.width
        self.allowance = (ENTRY_BYTES * problem.entry_count + CELL_BYTES * cells) * has_room
        self.is_small = cells <= self.tuning.small_cells * device.multiprocessors
        self.may_zero_rows = problem.reaches_all and not problem.accumulate
        """Whether zeroing the rows that have no entry would leave nothing to clear."""
        arrays, axes = (problem.source, problem.target), (problem.entries, problem.cells)
        self.sides = Sides(*arrays, problem.columns, *axes, (0, problem.start), problem.accumulate)
        self._sizes: dict[str, int] = {}
        self._launches: list[Launch] = []
        self._cuts: list[int] = []

    def is_crosswise(self, sides: Sides, side: int) -> bool:
        """Whether neighbouring rows share sectors there, more than neighbouring columns do."""
        near = min(abs(sides.columns[0].strides[side]), self.tuning.sector_bytes)
        return any(0 < abs(axis.strides[0]) < near for axis in sides.rows(side))

    def reserve(self, name: str, nbytes: int) -> int:
        """Append a sub-buffer to the workspace, or use it again, and return its offset."""
        self._sizes[name] = max(nbytes, self._sizes.get(name, 0))
        return Workspace(self._sizes).offset(name)

    def keys(self, *, checking: bool = False) -> tuple[Geometry, Config]:
        """The struct `Keys`, and the members of a Config that it needs.

        A launch that is `checking` must see every index, and be followed by `end_check`.
        """
        problem, axes = self.problem, self.problem.index_entries
        indices = type_list(operand(i.dtype, scalar_access(i)) for i in problem.indices)
        geometry: Geometry = {
            "entries": space(axes),
            "extent": problem.selection.extents,
            "count": problem.key_count,
            "checks": int(checking and self.checks),
        }
        return geometry, {"Indices": indices, "kIndexRank": len(axes)}

    def launch(
        self,
        purpose: str,
        skeleton: Skeleton,
        geometry: Geometry,
        blocks: int,
        *,
        lanes: int | None = None,
        shared: int = 0,
        is_lean: bool = False,
        threads: int | None = None,
        **config: Any,
    ) -> None:
        """Add a launch in teams of `lanes` threads.

        A lean kernel is compiled as for the largest block, which caps its registers.
        """
        threads = threads or self.threads
        members: Config = {
            "Real": device_name(self.problem.real),
            "Index": self.index_type,
            "Key": self.key_type,
            "kIndices": len(self.problem.indices),
            "kThreads": threads,
            **config,
        }
        words, nbytes, offsets = pack(geometry)
        kernel = Kernel(
            name=f"getitem_backward_{skeleton.struct}",
            files=(f"{skeleton.file}.hip",),
            skeleton=skeleton.struct,
            config=constants(members),
            max_threads=self.device.max_threads if is_lean else int(threads),
            geometry_bytes=nbytes,
            argument_bytes=8 * (FIRST_INDEX + len(self.problem.indices)),
            members=offsets,
        )
        block = (lanes or threads, threads // (lanes or threads))
        self._launches.append(
            Launch(purpose, kernel, min(blocks, MAX_BLOCKS), block, shared, words)
        )

    def end_stage(self) -> None:
        self._cuts.append(len(self._launches))

    def end_check(self) -> None:
        """No launch so far may have written the target."""
        if self.checks:
            self.end_stage()

    def plan(self, strategy: str) -> ScatterPlan:
        axes, launches = tuple(self.problem.columns), tuple(self._launches)
        return ScatterPlan(strategy, axes, launches, Workspace(self._sizes), cuts=tuple(self._cuts))
