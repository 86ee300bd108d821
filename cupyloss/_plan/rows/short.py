"""Plan rows of so few columns that a thread takes several of them whole into its registers."""

from __future__ import annotations

from cupyloss._core.dtypes import FLOAT32
from cupyloss._core.layout import (
    VECTOR_BYTES,
    common_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._plan import tiles
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Access, in_steps, scalar_access, slot_mask, space
from cupyloss._plan.rows.layout import RowLayout, Walk

MAX_LENGTH, MAX_THREAD_ROWS = 48, 4
# A kernel serves this many lengths. Past these registers it serves half, to compile in time.
LENGTHS, MAX_SHARING_REGISTERS = 4, 24

MIN_ROWS = 256
"""For each multiprocessor. Fewer rows are done sooner by several threads each."""
ROW_REGISTERS = 72
"""The most registers that the widened inputs of one row may take."""
GROUP_REGISTERS = 96
"""The most that neighbouring rows may take between them, when they share their packs."""
THREAD_REGISTERS = (32, 48)
"""A thread takes further rows while they fit in these: without a gradient, and with one."""
LOADS = (48, 32)
"""The most loads for a row, each with its own address: in general, and beside 32-bit gradients."""
STEP_BYTES = 112
"""The largest gap between two lanes' rows. A load touches every cache line of a wave's rows."""
SCATTERED_PACKS = 15
"""The most loads for a row when neighbouring lanes do not share a vector."""


class Groups:
    """The neighbouring rows that a thread loads together, and the packs that they go in."""

    def __init__(self, layout: RowLayout) -> None:
        self.layout, self.rows = layout, layout.axes[0]
        columns = round_up(layout.length, LENGTHS) if layout.length > 1 else 1
        self.registers = columns * layout.reads * layout.builder.problem.real.itemsize // 4
        """Of a row. Lengths that may share a kernel all count as the longest."""
        largest = max(map(layout.itemsize, layout.streams))
        self.width = 4 if largest <= 2 else 2
        while self.width > 1 and not self._has_packs_across(self.width):
            self.width //= 2
        along = [slot for slot in layout.inputs if not self._lies_across(slot)]
        self.is_mixed = 0 < len(along) < len(layout.inputs)
        """Whether the inputs' layouts disagree, which a tile is slower to make up for."""
        has_runs = self.width == 1 and along and all(map(self._has_aligned_rows, along))
        self.run = VECTOR_BYTES // largest if has_runs else 1

        budget = THREAD_REGISTERS[bool(layout.outputs)]
        self.depth = floor_power_of_two(
            min(budget // self.registers, MAX_THREAD_ROWS) // self.width
        )
        self.threads = layout.device.block(is_small=True)
        self.gathered = {
            slot: self.threads * self.depth * self.rows.strides[slot]
            for slot in filter(self._is_gathered, layout.outputs)
        }
        """The results that a block lays out in shared memory, and their bytes there."""

    def fit(self) -> bool:
        """Whether a thread has the registers. In float64, a norm's powers take too many."""
        layout = self.layout
        is_wide = bool(layout.outputs) and layout.itemsize(layout.inputs[0]) > 2
        return (
            self.registers <= ROW_REGISTERS
            and sum(map(self._packs, layout.inputs)) <= LOADS[is_wide]
            and (len(layout.inputs) == 1 or layout.builder.problem.real == FLOAT32)
            and sum(self.gathered.values()) <= layout.device.shared_per_block
        )

    def load_well(self, slot: int) -> bool:
        pack, step, run = self._spacing(slot)
        # Lanes that lie a large power of two apart meet in one bank of the cache. Several wide
        # inputs reach the limit of memory in any strategy, so they gain nothing for a conflict.
        is_light = (
            len(self.layout.inputs) > 1 and not self.is_mixed and self.layout.itemsize(slot) > 2
        )
        return (
            step <= STEP_BYTES
            and step & -step <= (VECTOR_BYTES if is_light else 4 * pack)
            and (run >= VECTOR_BYTES or self._packs(slot) <= SCATTERED_PACKS)
        )

    def store_well(self, slot: int) -> bool:
        """A tile makes fewer stores to parts of sectors, but only longer rows make up its cost."""
        layout, (pack, _, run) = self.layout, self._spacing(slot)
        if layout.length <= LENGTHS or self._packs(slot) == 1 or slot in self.gathered:
            return True
        if not layout.splits_sectors(slot) and run >= tiles.MIN_SIDE * layout.itemsize(slot):
            return pack >= 4 or self.is_mixed
        is_long_run = run >= 3 * layout.tuning.sector_bytes and layout.itemsize(slot) == 2
        return is_long_run and layout.length * len(layout.outputs) <= MAX_LENGTH

    def access(self, slot: int) -> Access:
        if self.width > 1 or slot in self.layout.per_row:
            return self.layout.access_across(slot, self.width)
        if not self.layout.is_adjacent(slot):
            return scalar_access(self.layout.builder.layouts[slot])
        return Access.VECTOR if self._has_aligned_rows(slot) else Access.ADJACENT

    def _lies_across(self, slot: int) -> bool:
        return tiles.fast_axis([self.layout.columns, self.rows], slot) == 1

    def _packs(self, slot: int) -> int:
        """The loads or stores of a group."""
        length = self.layout.length
        return (
            length if self._lies_across(slot) else length // common_power_of_two(length, self.run)
        )

    def _has_packs_across(self, width: int) -> bool:
        lead, *others = (self.layout.access_across(slot, width) for slot in self.layout.streams)
        return (
            width * self.registers <= GROUP_REGISTERS
            and self.rows.length % width == 0
            and lead == Access.VECTOR
            and set(others) <= {Access.VECTOR, Access.BROADCAST}
        )

    def _has_aligned_rows(self, slot: int) -> bool:
        """Whether rows are contiguous, and aligned as far as their length would have them."""
        layout = self.layout
        unit = common_power_of_two(layout.length * layout.itemsize(slot), VECTOR_BYTES)
        is_aligned = not any(axis.strides[slot] % unit for axis in layout.axes)
        return layout.is_adjacent(slot) and layout.builder.layouts[slot].phase == 0 and is_aligned

    def _is_gathered(self, slot: int) -> bool:
        layout = self.layout
        is_dense = self.rows.strides[slot] == layout.length * layout.itemsize(slot)
        is_flat = is_dense and len(layout.axes) == 1 and self._has_aligned_rows(slot)
        return is_flat and self._packs(slot) > 1

    def _spacing(self, slot: int) -> tuple[int, int, int]:
        """In bytes: a pack, the step to the next lane's, and what a wave takes in one place."""
        pack = self.width * self.layout.length // self._packs(slot) * self.layout.itemsize(slot)
        step = abs(self.rows.strides[slot]) * self.width
        lanes = min(self.rows.length // self.width, self.layout.device.wave) if step <= pack else 1
        return pack, step, lanes * pack


def choose(layout: RowLayout) -> Groups | None:
    """Return None where rows are too long or too few, or a wave would take them too scattered."""
    axes = [layout.columns, *layout.axes]
    if (
        layout.builder.is_one_block
        or not 0 < layout.length <= MAX_LENGTH
        or layout.rows < MIN_ROWS * layout.device.multiprocessors
        or len(layout.axes) > tiles.MAX_RANK
        or any(tiles.fast_axis(axes, slot) not in (None, 0, 1) for slot in layout.streams)
    ):
        return None
    groups = Groups(layout)
    move_well = all(map(groups.load_well, layout.inputs)) and all(
        map(groups.store_well, layout.outputs)
    )
    return groups if move_well and groups.fit() else None


def plan(layout: RowLayout, groups: Groups) -> Walk:
    is_small = groups.depth * groups.width * groups.registers <= MAX_SHARING_REGISTERS
    lengths = LENGTHS if is_small else LENGTHS // 2
    # A functor has a form of its own for a length of 1.
    longest = round_up(layout.length, lengths) if layout.length > 1 else 1
    axes = [in_steps(groups.rows, groups.width), *layout.axes[1:]]
    starts, shared = [0] * len(groups.rows.strides), 0
    for slot, nbytes in groups.gathered.items():
        starts[slot], shared = shared, shared + nbytes
    return Walk(
        Skeleton("rows/short", "RowsShort"),
        {slot: groups.access(slot) for slot in (*layout.streams, *layout.per_row)},
        {"groups": space(axes), "row_stride": groups.rows.strides, "gathered": starts},
        {
            "kWidth": groups.width,
            "kRun": groups.run,
            "kDepth": groups.depth,
            "kShortest": min(max(longest - lengths + 1, 2), longest),
            "kLongest": longest,
            "kGatheredSlots": slot_mask(groups.gathered),
        },
        groups=count(axes),
        groups_per_block=groups.threads * groups.depth,
        threads=(groups.threads, 1),
        shared=shared,
        part_columns=layout.length,
        holds_rows=True,
        max_threads=layout.device.with_registers().max_threads,
    )
