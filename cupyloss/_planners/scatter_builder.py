"""Collect the launches of `getitem_backward`: what ``skeletons/scatter.hip`` needs of the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cupyloss._dtypes import arithmetic, device_name
from cupyloss._getitem.problem import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem
from cupyloss._layout import SECTOR_BYTES, VECTOR_BYTES, Axis, Layout, count, pack_axes
from cupyloss._plan import Device, Launch, Plan
from cupyloss._planners.packing import (
    MAX_BLOCKS,
    Words,
    index_type,
    operand,
    pack,
    scalar_access,
    space,
    whole_operand,
    widest_pack,
)
from cupyloss._source import Kernel
from cupyloss._workspace import Workspace

THREADS = 256
# A lane's sums of one row. Each thread keeps two of them in shared memory.
MAX_SUM_BYTES = 32
# What a faster regime may take of the workspace, for each entry and for each cell of the target.
ENTRY_BYTES, CELL_BYTES = SECTOR_BYTES, 4

Config = dict[str, Any]
"""Members of a kernel's Config, as `Kernel.config` takes them."""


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

    def array(self, side: int) -> Layout:
        return self.source if side == SOURCE else self.target

    def rows(self, side: int) -> Sequence[Axis]:
        return self.entries if side == SOURCE else self.cells

    def is_crosswise(self, side: int) -> bool:
        """Whether neighbouring rows share sectors there, more than neighbouring columns do."""
        near = min(abs(self.columns[0].strides[side]), SECTOR_BYTES)
        return any(0 < abs(axis.strides[0]) < near for axis in self.rows(side))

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

    def layout(self, packs: Sequence[Axis]) -> tuple[Words, Config]:
        """The struct `ScatterLayout`, and its members of a Config."""
        spaces = (packs, self.entries, self.cells)
        ranks = zip(("kColumnRank", "kEntryRank", "kCellRank"), map(len, spaces), strict=True)
        addresses = {"kFrom": self.addresses[SOURCE], "kTo": self.addresses[TARGET]}
        return [self.starts, *map(space, spaces)], dict(ranks) | addresses


class ScatterBuilder:
    def __init__(self, problem: ScatterProblem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.threads = min(THREADS, device.max_threads)
        self.key_type = index_type(device, problem.key_count)
        self.index_type = index_type(device, problem.entry_count, problem.width, problem.key_count)
        self.key_bytes, self.index_bytes = (
            4 if name == "i32" else 8 for name in (self.key_type, self.index_type)
        )
        self.item_bytes = 2 * self.index_bytes
        cells = problem.key_count * problem.width
        self.allowance = ENTRY_BYTES * problem.entry_count + CELL_BYTES * cells
        arrays, axes = (problem.source, problem.target), (problem.entries, problem.cells)
        self.sides = Sides(*arrays, problem.columns, *axes, (0, problem.start), problem.accumulate)
        self._sizes: dict[str, int] = {}
        self._launches: list[Launch] = []

    def reserve(self, name: str, nbytes: int) -> int:
        """Append a sub-buffer to the workspace, or use it again, and return its offset."""
        self._sizes[name] = max(nbytes, self._sizes.get(name, 0))
        return Workspace(self._sizes).offset(name)

    @property
    def keys(self) -> tuple[Words, Config]:
        """The struct `Keys`, and the members of a Config that it needs."""
        problem = self.problem
        indices = ", ".join(operand(i.dtype, scalar_access(i)) for i in problem.indices)
        config: Config = {
            "Indices": f"List<{indices}>",
            "kIndexRank": len(problem.index_entries),
        }
        return [space(problem.index_entries), problem.selection.extents, problem.key_count], config

    def launch(
        self,
        purpose: str,
        skeleton: tuple[str, str],
        geometry: Words,
        blocks: int,
        lanes: int | None = None,
        shared: int = 0,
        /,
        *,
        is_lean: bool = False,
        threads: int | None = None,
        **config: Any,
    ) -> None:
        """Add a launch of `skeleton`, a file and a struct, in teams of `lanes` threads.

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
        file, name = skeleton
        words = pack(geometry)
        kernel = Kernel(
            name=f"getitem_backward_{name}",
            files=(f"skeletons/{file}.hip",),
            skeleton=name,
            config=tuple(members.items()),
            max_threads=self.device.max_threads if is_lean else threads,
            geometry_bytes=len(words),
            argument_bytes=8 * (FIRST_INDEX + len(self.problem.indices)),
        )
        block = (lanes or threads, threads // (lanes or threads))
        self._launches.append(
            Launch(purpose, kernel, min(blocks, MAX_BLOCKS), block, shared, words)
        )

    def plan(self, regime: str) -> Plan:
        axes = tuple(self.problem.columns)
        return Plan(regime, axes, tuple(self._launches), Workspace(self._sizes))
