"""Plan rows of so few columns that a thread takes several of them whole into its registers."""

from __future__ import annotations

from math import gcd

from cupyloss._dtypes import FLOAT32
from cupyloss._layout import VECTOR_BYTES, count, floor_power_of_two, round_up
from cupyloss._planners import tiles
from cupyloss._planners.occupancy import roomy
from cupyloss._planners.packing import Access, scalar_access, slot_mask, space
from cupyloss._planners.row_layout import Regime, RowLayout

THREADS = 128
# Of a row: its columns, and the registers of its widened inputs.
MAX_LENGTH, MAX_ROW_WORDS = 48, 72
# For each multiprocessor. Fewer rows are done sooner by several threads each.
MIN_ROWS = 256
# Of a strand. Each has an address in registers, which a gradient of wide elements cannot spare.
MAX_LOADS, MAX_WIDE_LOADS = 48, 32
# Of a strand: its rows, by the size of an element, and their registers.
WIDTHS, MAX_WORDS = {2: 4, 4: 2, 8: 2}, 96
# A thread takes up to this many rows, in as many strands as fit these registers.
THREAD_ROWS, READING_WORDS, WRITING_WORDS = 4, 32, 48
# A kernel serves this many lengths. Past these registers it serves half, to compile in time.
LENGTHS, MAX_SHARING_WORDS = 4, 24

# Each of a wave's scattered loads goes over all the cache lines of its strands. So there must be
# few of both, and few lanes may meet in a bank, as they do a large power of two apart.
MAX_SCATTERED_PACKS, MAX_STEP_BYTES, MAX_CONFLICTS = 15, 112, 4
# A store to part of a sector costs several whole ones, and a tile makes fewer such. It is still the
# slower up to this length, or in 16 bits up to so many columns of all results, by a run's bytes.
SKEWED_LENGTH, SKEWED_HALF_COLUMNS = 4, {96: 48, 48: 8}
# Whole sectors count as such in runs of this many elements, and packs of this many bytes.
MIN_RUN, MIN_PACK_BYTES = 16, 4


def choose(layout: RowLayout) -> Regime | None:
    """Return None where rows are too long or too few, or a wave would take them too scattered."""
    builder, axes = layout.builder, [layout.columns, *layout.axes]
    if (
        builder.is_one_block
        or not 0 < layout.length <= MAX_LENGTH
        or layout.rows < MIN_ROWS * builder.device.multiprocessors
        or len(layout.axes) > tiles.MAX_RANK
        or any(tiles.fast_axis(axes, slot) not in (None, 0, 1) for slot in layout.streams)
    ):
        return None
    planner = _Planner(layout)
    loads_well = all(map(planner.loads_well, builder.inputs))
    if not (planner.fits() and loads_well and all(map(planner.stores_well, layout.outputs))):
        return None
    regime = planner.regime()
    return regime if regime.shared <= builder.device.shared_per_block else None


def choose_anyway(layout: RowLayout) -> Regime | None:
    """Return None only if a thread cannot hold a row, however scattered a wave would be."""
    planner = _Planner(layout)
    return planner.regime() if layout.length <= MAX_LENGTH and planner.fits() else None


class _Planner:
    def __init__(self, layout: RowLayout) -> None:
        self.layout, self.builder = layout, layout.builder
        self.rows, *self.outer = layout.axes
        columns = round_up(layout.length, LENGTHS) if layout.length > 1 else 1
        self.words = columns * layout.reads * self.builder.problem.real.itemsize // 4
        """The registers of a row. Lengths that may share a kernel all count as the longest."""
        largest = max(map(layout.itemsize, layout.streams))
        self.width = WIDTHS[largest]
        while self.width > 1 and not self._has_strands(self.width):
            self.width //= 2
        along = [slot for slot in self.builder.inputs if not self._lies_across(slot)]
        self.is_mixed = 0 < len(along) < len(self.builder.inputs)
        """Whether the inputs' layouts disagree, which a tile is slower to make up for."""
        has_runs = self.width == 1 and along and all(map(self._has_aligned_rows, along))
        self.run = VECTOR_BYTES // largest if has_runs else 1

    def _lies_across(self, slot: int) -> bool:
        return tiles.fast_axis([self.layout.columns, self.rows], slot) == 1

    def _packs(self, slot: int) -> int:
        """The loads or stores of a strand."""
        length = self.layout.length
        return length if self._lies_across(slot) else length // gcd(length, self.run)

    def _across(self, slot: int, width: int) -> Access:
        others = [*self.outer, *[self.layout.columns] * (self.layout.length > 1)]
        return self.layout.pack_access(slot, width, self.rows, others)

    def _has_strands(self, width: int) -> bool:
        lead, *others = (self._across(slot, width) for slot in self.layout.streams)
        return (
            width * self.words <= MAX_WORDS
            and self.rows.length % width == 0
            and lead == Access.VECTOR
            and set(others) <= {Access.VECTOR, Access.BROADCAST}
        )

    def _has_aligned_rows(self, slot: int) -> bool:
        """Whether rows are contiguous, and aligned as far as their length would have them."""
        layout = self.layout
        unit = gcd(layout.length * layout.itemsize(slot), VECTOR_BYTES)
        return (
            layout.is_adjacent(slot)
            and self.builder.layouts[slot].phase == 0
            and not any(axis.strides[slot] % unit for axis in layout.axes)
        )

    def _access(self, slot: int) -> Access:
        if self.width > 1 or slot in self.layout.per_row:
            return self._across(slot, self.width)
        if not self.layout.is_adjacent(slot):
            return scalar_access(self.builder.layouts[slot])
        return Access.VECTOR if self._has_aligned_rows(slot) else Access.ADJACENT

    def _is_gathered(self, slot: int) -> bool:
        is_dense = self.rows.strides[slot] == self.layout.length * self.layout.itemsize(slot)
        has_packs = self._packs(slot) > 1
        return has_packs and is_dense and not self.outer and self._has_aligned_rows(slot)

    def _spacing(self, slot: int) -> tuple[int, int, int]:
        """In bytes: a pack, the step to the next lane's, and what a wave takes in one place."""
        pack = self.width * self.layout.length // self._packs(slot) * self.layout.itemsize(slot)
        step = abs(self.rows.strides[slot]) * self.width
        lanes = min(self.rows.length // self.width, self.builder.device.wave) if step <= pack else 1
        return pack, step, lanes * pack

    def fits(self) -> bool:
        """Whether a thread has the registers. In float64, a norm's powers take too many."""
        inputs = self.builder.inputs
        is_wide = bool(self.layout.outputs) and self.layout.itemsize(inputs[0]) > 2
        return (
            self.words <= MAX_ROW_WORDS
            and sum(map(self._packs, inputs)) <= (MAX_WIDE_LOADS if is_wide else MAX_LOADS)
            and (len(inputs) == 1 or self.builder.problem.real == FLOAT32)
        )

    def loads_well(self, slot: int) -> bool:
        pack, step, run = self._spacing(slot)
        # Several wide inputs reach the limit in any regime, so they gain nothing for a conflict.
        is_several = len(self.builder.inputs) > 1 and not self.is_mixed
        is_light = is_several and self.layout.itemsize(slot) > 2
        return (
            step <= MAX_STEP_BYTES
            and step & -step <= (VECTOR_BYTES if is_light else MAX_CONFLICTS * pack)
            and (run >= VECTOR_BYTES or self._packs(slot) <= MAX_SCATTERED_PACKS)
        )

    def stores_well(self, slot: int) -> bool:
        layout, (pack, _, run) = self.layout, self._spacing(slot)
        if layout.length <= SKEWED_LENGTH or self._packs(slot) == 1 or self._is_gathered(slot):
            return True
        if not layout.is_skewed(slot) and run >= MIN_RUN * layout.itemsize(slot):
            return pack >= MIN_PACK_BYTES or self.is_mixed
        most = next((most for least, most in SKEWED_HALF_COLUMNS.items() if run >= least), 0)
        return layout.itemsize(slot) == 2 and layout.length * len(layout.outputs) <= most

    def _lengths(self, depth: int) -> range:
        """Those that the kernel serves. A functor has a form of its own for a length of 1."""
        length = self.layout.length
        number = LENGTHS if depth * self.width * self.words <= MAX_SHARING_WORDS else LENGTHS // 2
        longest = round_up(length, number)
        return range(max(longest - number + 1, 2), longest + 1) if length > 1 else range(1, 2)

    def regime(self) -> Regime:
        layout, device = self.layout, roomy(self.builder.device)
        words = WRITING_WORDS if layout.outputs else READING_WORDS
        depth = floor_power_of_two(min(words // self.words, THREAD_ROWS) // self.width)
        lengths, threads = self._lengths(depth), min(THREADS, device.max_threads)
        strands = [tiles.in_steps(self.rows, self.width), *self.outer]
        gathered = list(filter(self._is_gathered, layout.outputs))
        starts, shared = [0] * len(self.rows.strides), 0
        for slot in gathered:
            starts[slot] = shared
            shared += threads * depth * self.rows.strides[slot]
        return Regime(
            name="rows, short",
            skeleton=("rows_short", "RowsShort"),
            access={slot: self._access(slot) for slot in (*layout.streams, *layout.per_row)},
            geometry=[space(strands), self.rows.strides, starts],
            groups=count(strands),
            groups_per_block=threads * depth,
            threads=(threads, 1),
            shared=shared,
            part_columns=layout.length,
            max_threads=device.max_threads,
            config={
                "kWidth": self.width,
                "kRun": self.run,
                "kDepth": depth,
                "kShortest": lengths[0],
                "kLongest": lengths[-1],
                "kGatheredSlots": slot_mask(gathered),
            },
        )
