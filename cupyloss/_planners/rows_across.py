"""Plan rows whose class axis is slow in memory, with neighbouring threads on neighbouring rows."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from cupyloss._layout import (
    SECTOR_BYTES,
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._planners import row_strands, rows_spread, tiles
from cupyloss._planners.occupancy import resident_tasks, roomy, rounds, spare_shared
from cupyloss._planners.packing import divisor, space
from cupyloss._planners.row_layout import RECORD_REALS, Regime, RowLayout, most_parts

# Shorter rows leave the threads that share them too little to do.
MIN_COLUMNS = 16
# What a block takes of each column, by preference.
RUN_BYTES = 128
# Woven rows are adjacent along two axes, so a block takes a patch of this many strands.
WOVEN_LANES = 32

READING_THREADS = (128, 256, 512)
# One lane of a shifting block only makes up for the shifts of the others.
MIN_SHIFTED_LANES = 16
# In the time of a thread's column: to end a band, and to merge parts in a launch of their own.
ENDING_COST, MERGING_COST = 10, 24
# A run takes as long as if it had this many more bytes.
RUN_COST = 24
# A thread's running sum takes at most this many additions, which bounds its rounding error.
MAX_BATCHES = 256

# A separable loss's gradient is written as it is read from this length on, if the columns are
# aligned to so many bytes, by the size of an element. Its stores want longer runs than loads do.
MIN_AT_ONCE_COLUMNS, AT_ONCE_ALIGNMENTS, AT_ONCE_RUN_BYTES = 512, {2: 64, 4: 8, 8: 8}, 256

WRITING_THREADS, THREAD_COLUMNS = 256, 32
# The blocks that write a gradient sooner than a second pass would, best first: the bytes of a run,
# the threads, the blocks of a cluster, and the share of a row that must stay on the chip. A store
# to part of a sector costs several whole ones, so the less of one the columns are aligned to, the
# longer the runs must be. Small blocks overlap each other, which is worth a small cluster's cost.
SMALL_BLOCKS = ((128, 256, 1, 0.75), (128, 256, 2, 0.75), (128, 256, 4, 0.75))
KEEPING_BLOCKS = {
    SECTOR_BYTES: (*SMALL_BLOCKS, (128, 256, 8, 0.75), (128, 512, 1, 0.9)),
    SECTOR_BYTES // 2: ((256, 256, 1, 1.0), *SMALL_BLOCKS[:2], (128, 512, 1, 1.0)),
    1: ((256, 256, 1, 0.75), (256, 512, 1, 0.5)),
}
# Rows stay whole in one pass. So its tasks must be this small, or keep this share of the GPU busy
# with packs of this size, since a second pass has whole packs whatever the rows.
SMALL_TASK_BYTES, MIN_EVENNESS, MIN_PACK_BYTES = 48 * 1024, 0.75, 4

# In shared memory: room for a functor's sums, and for a state, which is a record and a label.
_SUMS_REALS, _STATE_REALS = 6, RECORD_REALS + 2


class _Block(NamedTuple):
    lanes: int
    """Strands of rows."""
    sharers: int
    """Threads that share the columns of each."""
    parts: int = 1
    """Blocks that do so: those of a cluster, if they write the gradient."""


def suits(layout: RowLayout) -> bool:
    """Whether rows are long, and all operands that differ between them are fastest across them."""
    axes = [layout.columns, *layout.axes]
    moving = [slot for slot in layout.streams if any(axis.strides[slot] for axis in layout.axes)]
    return (
        layout.rows > 0
        and layout.length >= MIN_COLUMNS
        and layout.streams[0] in moving
        and all(tiles.fast_axis(axes, slot) == 1 for slot in moving)
    )


def _writes_at_once(layout: RowLayout) -> bool:
    if not (layout.builder.problem.is_separable and layout.outputs):
        return False
    scores, gradient = (layout.builder.layouts[slot] for slot in layout.streams)
    return (
        layout.length >= MIN_AT_ONCE_COLUMNS
        # The label's cell of the gradient holds its score for a while.
        and gradient.dtype == scores.dtype
        and _alignment(layout) % AT_ONCE_ALIGNMENTS[gradient.dtype.itemsize] == 0
    )


def _alignment(layout: RowLayout) -> int:
    """In bytes, of the start of every column of the gradient."""
    lead = layout.outputs[0]
    starts = (axis.strides[lead] for axis in (layout.columns, *layout.axes[1:]))
    return gcd(layout.builder.layouts[lead].phase, *starts)


def choose(layout: RowLayout) -> Regime | None:
    return choose_anyway(layout) if suits(layout) else None


def choose_anyway(layout: RowLayout) -> Regime:
    planner = _Planner(layout)
    if not planner.writes_back:
        return planner.regime(min(planner.reading_blocks(), key=planner.reading_time))
    block = next(planner.keeping_blocks(), None)
    if block is None and layout.may_take_two_passes:
        return rows_spread.choose(layout)
    return planner.regime(block or planner.plain_block())


class _Planner:
    def __init__(self, layout: RowLayout) -> None:
        self.layout, self.builder = layout, layout.builder
        self.writes_at_once = _writes_at_once(layout)
        self.writes_back = bool(layout.outputs) and not self.writes_at_once
        self.strand = strand = row_strands.choose(layout, writes_at_once=self.writes_at_once)
        self.width, self.depth = strand.width, strand.depth
        self.pack_bytes = strand.width * layout.itemsize(layout.streams[0])
        self.device = self.builder.device
        if strand.max_threads < self.device.max_threads:
            self.device = roomy(self.device)
        rows, *outer = layout.axes
        reach = Axis(rows.length + strand.shifts * (strand.width - 1), rows.strides)
        self.strands = [tiles.in_steps(reach, strand.width), *outer]

    def _lanes(self, run_bytes: int) -> int:
        """Of a block, so that it takes `run_bytes` of each column, or all that is adjacent."""
        if self.layout.is_woven:
            return WOVEN_LANES
        return min(run_bytes // self.pack_bytes, ceil_power_of_two(self.strands[0].length))

    def _most_lanes(self, threads: int) -> int:
        """Each of a strand's rows needs a thread to conclude it."""
        return min(self.device.wave, threads // self.width)

    def _bands(self, lanes: int) -> int:
        return ceil_div(count(self.strands), lanes - self.strand.shifts)

    def reading_blocks(self) -> Iterator[_Block]:
        """Each shape of block, with rows whole and in as many parts as run at once."""
        run_bytes = AT_ONCE_RUN_BYTES if self.writes_at_once else RUN_BYTES
        least = max(self._lanes(run_bytes), MIN_SHIFTED_LANES * self.strand.shifts)
        for threads in (min(threads, self.device.max_threads) for threads in READING_THREADS):
            most = self._most_lanes(threads)
            for lanes in (most, min(least, most)):
                block = _Block(lanes, threads // lanes)
                if self.builder.is_one_block:
                    yield block
                    continue
                needed = ceil_div(self.layout.length, MAX_BATCHES * block.sharers * self.depth)
                filling = resident_tasks(self.device, threads) // self._bands(lanes)
                for parts in (needed, max(needed, filling)):
                    yield block._replace(parts=min(parts, most_parts(self.builder.problem)))

    def reading_time(self, block: _Block) -> float:
        """An estimate, in the time that a full grid takes for one column of each thread."""
        lanes, sharers, parts = block
        adjacent = self.strands[0].length
        run = min(lanes, adjacent) * self.pack_bytes
        if lanes >= adjacent and self.layout.is_dense(self.layout.streams[0]):
            run *= self.device.wave // lanes
        band = self.layout.length / (sharers * parts) * (1 + RUN_COST / run) + ENDING_COST
        if self.builder.is_one_block:
            return self._bands(lanes) * band
        tasks = self._bands(lanes) * parts
        return rounds(self.device, tasks, lanes * sharers) * band + MERGING_COST * (parts > 1)

    def plain_block(self) -> _Block:
        """For a gradient, the widest block whose threads have no more than their columns."""
        length, threads = self.layout.length, min(WRITING_THREADS, self.device.max_threads)
        # Rows that are few get more threads each, for as long as those have a batch.
        spare = resident_tasks(self.device, 1) // count(self.strands)
        sharers = max(length // THREAD_COLUMNS, min(spare, length // self.depth))
        lanes = max(threads // floor_power_of_two(sharers), self._lanes(RUN_BYTES))
        lanes = min(lanes, self._most_lanes(threads))
        return _Block(lanes, threads // lanes)

    def keeping_blocks(self) -> Iterator[_Block]:
        alignment = _alignment(self.layout)
        choices = next(own for unit, own in KEEPING_BLOCKS.items() if alignment % unit == 0)
        plain = self.plain_block()
        if plain.lanes >= self._lanes(choices[0][0]) and self._is_worth_keeping(plain, 1):
            yield plain
        largest = 1 if self.builder.is_one_block else self.device.cluster_blocks
        for run_bytes, wanted, cluster, share in choices:
            lanes, threads = self._lanes(run_bytes), min(wanted, self.device.max_threads)
            block = _Block(lanes, threads // lanes, cluster)
            is_possible = lanes <= self._most_lanes(threads) and cluster <= largest
            if is_possible and self._is_worth_keeping(block, share):
                yield block

    def _is_worth_keeping(self, block: _Block, share: float) -> bool:
        tasks, columns = self._bands(block.lanes) * block.parts, self.layout.length / block.parts
        kept = (self._stashed(block) + self.depth) * block.sharers
        is_small = block.lanes * self.width * columns * self.layout.column_bytes <= SMALL_TASK_BYTES
        is_even = tasks >= MIN_EVENNESS * round_up(tasks, self.device.multiprocessors)
        is_quick = is_even and self.pack_bytes >= MIN_PACK_BYTES
        return kept >= share * columns and (is_quick or is_small)

    def _starts(self, block: _Block) -> tuple[int, int]:
        """In shared memory: of the rows' states, and of the stash."""
        real, rows = self.builder.problem.real.itemsize, block.lanes * self.width
        period = self.width if self.strand.shifts else 1
        sets = block.sharers // max(self.device.wave // (block.lanes * period), 1)
        states = round_up(sets * rows * _SUMS_REALS * real, VECTOR_BYTES)
        kept = rows if self.writes_back else 0
        return states, states + round_up(kept * _STATE_REALS * real, VECTOR_BYTES)

    def _stashed(self, block: _Block) -> int:
        """How many of a thread's columns wait in shared memory."""
        threads = block.lanes * block.sharers
        room = spare_shared(self.device, threads) - self._starts(block)[1]
        fitting = max(room, 0) // (threads * self.width * self.layout.column_bytes)
        own = ceil_div(self.layout.length, block.sharers * block.parts)
        return min(fitting, own - 1) // self.depth * self.depth

    def regime(self, block: _Block) -> Regime:
        layout, (lanes, sharers, parts), strand = self.layout, block, self.strand
        cluster = parts if self.writes_back else 1
        part_columns = (
            layout.part_columns(parts, 1) if cluster == 1 else ceil_div(layout.length, parts)
        )
        pitch, bands = layout.parts(part_columns) * sharers, self._bands(lanes)
        stashed, starts = self._stashed(block) if self.writes_back else 0, self._starts(block)
        return Regime(
            name="rows, across",
            skeleton=("rows_across", "RowsAcross"),
            access=strand.access,
            geometry=[
                *(space(self.strands), divisor(bands), divisor(pitch)),
                *(layout.axes[0].strides, tiles.in_steps(layout.columns, pitch).strides),
                *(layout.axes[0].length, stashed, starts),
            ],
            groups=bands,
            groups_per_block=1,
            threads=(lanes, sharers),
            shared=starts[1] + stashed * lanes * sharers * strand.width * layout.column_bytes,
            part_columns=part_columns,
            max_threads=strand.max_threads,
            cluster=cluster,
            writes_at_once=self.writes_at_once,
            config={
                "kWidth": strand.width,
                "kDepth": strand.depth,
                "kShifts": strand.shifts,
                "kWritesAtOnce": self.writes_at_once,
                "kSumsBytes": _SUMS_REALS * self.builder.problem.real.itemsize,
                "kStateBytes": _STATE_REALS * self.builder.problem.real.itemsize,
            },
        )
