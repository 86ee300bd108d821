"""Plan rows whose class axis is slow in memory, with neighbouring threads on neighbouring rows."""

from __future__ import annotations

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
from cupyloss._planners import rows_spread, tiles
from cupyloss._planners.occupancy import RESIDENT_THREADS, roomy, snug_threads, spare_shared
from cupyloss._planners.packing import MISALIGNED, Access, divisor, space
from cupyloss._planners.row_layout import Regime, RowLayout, most_parts

THREADS, READING_THREADS, MAX_READING_THREADS = 256, 128, 512
FORCE, WFORCE, RDEPTH = None, None, 0
# Shorter rows leave the threads that share them too little to do.
MIN_COLUMNS, MIN_THREAD_COLUMNS = 16, 32
# The rows of a thread. Each takes registers, which only a plain sum and a roomy kernel have.
WIDTH, TIGHT_WIDTH, PACK_BYTES = 4, 2, 8
# The registers of a batch, by the number of inputs. A roomy kernel has twice these.
BATCH_WORDS = {1: 8, 2: 8, 3: 12}
READING_WORDS = {1: 16, 2: 16, 3: 24}
MIN_DEPTH, MAX_DEPTH = 2, 8
# A gradient gets the roomy kernel if its rows are long enough to hide the waits at their ends.
MIN_ROOMY_COLUMNS = 256
# What a block takes of each column, at least: if it then needs no second read, and otherwise.
MIN_STASHED_RUN_BYTES, MIN_RUN_BYTES = 64, 128
MIN_SHIFTED_LANES = 16
# Of the threads that the GPU runs at once, the share below which rows are split.
MIN_BUSY_SHARE = 0.5
# A thread's running sum takes at most this many additions, which bounds its rounding error.
MAX_BATCHES = 256
# If no more than this share of a row stays on the chip, its gradient gets a launch of its own.
MAX_KEPT_SHARE = 0.75
_SUMS_REALS, _STATE_REALS = 6, 10
STEP, TWO, SPLIT_THREADS, READ_COLUMNS = 8, None, 256, 16


class _Strand(NamedTuple):
    """What a thread holds at a time, and the block that its kernel is compiled for."""

    width: int
    depth: int
    shifts: bool
    max_threads: int


class _Block(NamedTuple):
    lanes: int
    sharers: int
    parts: int = 1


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


def choose(layout: RowLayout) -> Regime | None:
    if not suits(layout):
        return None
    planner = _Planner(layout, _strand(layout))
    if not layout.outputs:
        return planner.regime(planner.reading_block())
    block = planner.writing_block()
    if layout.may_take_two_passes and (TWO or (TWO is None and not planner.is_good(block))):
        return rows_spread.choose(layout)
    return planner.regime(block)


def _access(layout: RowLayout, width: int, *, shifts: bool = False) -> dict[int, Access]:
    rows, *outer = layout.axes
    aligned = layout.streams[0] if shifts else None
    others = [layout.columns, *outer]
    return {s: layout.pack_access(s, width, rows, others, aligned) for s in layout.streams}


def _is_whole_packs(layout: RowLayout, width: int) -> bool:
    is_whole = layout.axes[0].length % width == 0
    return is_whole and not any(access in MISALIGNED for access in _access(layout, width).values())


def _can_shift(layout: RowLayout, width: int) -> bool:
    """Whether a pack that reaches past its column's rows stays between the columns beside it."""
    rows, columns = layout.axes[0], layout.columns
    return (
        not layout.outputs
        and layout.column_bytes < 12
        and layout.axes[0].length >= 2 * width
        and _access(layout, width, shifts=True)[layout.streams[0]] == Access.VECTOR
        and all(abs(columns.strides[s]) >= width * abs(rows.strides[s]) for s in layout.streams)
    )


def _strand(layout: RowLayout) -> _Strand:
    device, inputs, writes = layout.builder.device, layout.reads, bool(layout.outputs)
    is_roomy = writes and layout.length >= MIN_ROOMY_COLUMNS
    most = WIDTH if is_roomy or (inputs == 1 and not writes) else TIGHT_WIDTH
    width = min(PACK_BYTES // max(map(layout.itemsize, layout.streams)), most)
    while not (_is_whole_packs(layout, width) or _can_shift(layout, width)):
        width //= 2
    is_roomy = is_roomy and width > 1
    words = sum(ceil_div(width * layout.itemsize(s), 4) for s in layout.builder.inputs)
    budget = BATCH_WORDS[inputs] * (1 + is_roomy) if writes else READING_WORDS[inputs]
    depth = min(max(floor_power_of_two(budget // words), MIN_DEPTH), MAX_DEPTH)
    if not writes and inputs > 1:
        depth = min(depth, 8 // width)
    max_threads = device.max_threads
    if is_roomy:
        max_threads = snug_threads(device) if inputs == 1 else roomy(device).max_threads
    if writes and RDEPTH: depth *= RDEPTH
    return _Strand(width, depth, not _is_whole_packs(layout, width), max_threads)


class _Planner:
    def __init__(self, layout: RowLayout, strand: _Strand) -> None:
        self.layout, self.builder, self.strand = layout, layout.builder, strand
        self.width, self.depth, self.writes = strand.width, strand.depth, bool(layout.outputs)
        self.device = self.builder.device
        if strand.max_threads < self.device.max_threads:
            self.device = roomy(self.device)
        rows, *outer = layout.axes
        reach = Axis(rows.length + strand.shifts * (strand.width - 1), rows.strides)
        self.strands = [tiles.in_steps(reach, strand.width), *outer]

    def _lanes(self, run_bytes: int) -> int:
        """Of a block, so that it takes `run_bytes` of each column, or all that is adjacent."""
        wanted = run_bytes // (self.width * self.layout.itemsize(self.layout.streams[0]))
        return min(wanted, ceil_power_of_two(self.strands[0].length), self.device.wave)

    def reading_block(self) -> _Block:
        """A second round of blocks costs as much as the first, so as many as run at once."""
        layout, device = self.layout, self.device
        if FORCE:
            b = _Block(FORCE[0], FORCE[1] // FORCE[0])
            return b._replace(parts=max(min(int(FORCE[2] / self._load(b)), layout.length // (b.sharers * 4)), 1))
        least = min(max(READING_THREADS, self.width * MIN_SHIFTED_LANES), device.max_threads)
        wide = min(device.wave, least // self.width)
        narrow = min(max(self._lanes(MIN_RUN_BYTES), MIN_SHIFTED_LANES * self.strand.shifts), wide)
        step = least // narrow
        most = min(MAX_READING_THREADS, device.max_threads) // narrow
        most = min(most, max(layout.length // READ_COLUMNS, least // narrow))
        blocks = [_Block(narrow, n) for n in range(least // narrow, most + 1, step)]
        block = max(
            (block for block in blocks if self._load(block) <= 1),
            key=lambda block: block.sharers,
            default=_Block(wide, least // wide),
        )
        if self.builder.is_one_block:
            return block
        parts = ceil_div(layout.length, MAX_BATCHES * block.sharers * self.depth)
        if self._load(block) < MIN_BUSY_SHARE and layout.length >= 8 * block.sharers * self.depth:
            limit = min(most_parts(self.builder.problem), layout.length // (READ_COLUMNS * block.sharers // 2))
            for own in blocks:
                if own.lanes * own.sharers >= SPLIT_THREADS or own is blocks[-1]:
                    n = min(int(1 / self._load(own)), limit)
                    if n * self._load(own) > 0.7 or own is blocks[-1]:
                        return own._replace(parts=max(n, parts, 1))
        return block._replace(parts=parts)

    def _load(self, block: _Block) -> float:
        """The grid's share of the blocks that run at once."""
        resident = RESIDENT_THREADS // (block.lanes * block.sharers) * self.device.multiprocessors
        return self._bands(block.lanes) * block.parts / resident

    def writing_block(self) -> _Block:
        layout, device = self.layout, self.device
        if WFORCE: return _Block(WFORCE[0], min(WFORCE[1], device.max_threads) // WFORCE[0])
        threads = min(THREADS, device.max_threads)
        # Rows that are few get more threads each, for as long as those have a batch.
        spare = 768 * device.multiprocessors // count(self.strands)
        sharers = max(layout.length // MIN_THREAD_COLUMNS, min(spare, layout.length // self.depth))
        lanes = max(threads // floor_power_of_two(sharers), self._lanes(MIN_RUN_BYTES))
        lanes = min(lanes, device.wave, threads // self.width)
        # The first of these that spares the gradient a second read.
        least = self._lanes(MIN_STASHED_RUN_BYTES)
        choices = [(lanes >> n, threads) for n in range(3) if lanes >> n >= least]
        choices.append((least, min(2 * threads, device.max_threads)))
        for own, size in choices:
            if self._kept(own, size // own) >= layout.length:
                return _Block(own, size // own)
        return _Block(lanes, threads // lanes)

    def is_good(self, block: _Block) -> bool:
        layout, lead = self.layout, self.layout.outputs[0]
        rows, *outer = layout.axes
        run = block.lanes * self.width
        is_whole = not any(a.strides[lead] % SECTOR_BYTES for a in (layout.columns, *outer))
        is_long = is_whole and run * layout.itemsize(lead) >= MIN_RUN_BYTES
        is_kept = self._kept(block.lanes, block.sharers) > MAX_KEPT_SHARE * layout.length
        return is_kept and (is_long or run >= rows.length)

    def _starts(self, lanes: int, sharers: int) -> tuple[int, int]:
        """In shared memory: of the rows' states, and of the stash."""
        real, rows = self.builder.problem.real.itemsize, lanes * self.width
        period = self.width if self.strand.shifts else 1
        sets = sharers // max(self.device.wave // (lanes * period), 1)
        states = round_up(sets * rows * _SUMS_REALS * real, VECTOR_BYTES)
        return states, states + round_up(self.writes * rows * _STATE_REALS * real, VECTOR_BYTES)

    def _stashed(self, lanes: int, sharers: int) -> int:
        """How many of a thread's columns wait in shared memory."""
        threads = lanes * sharers
        room = spare_shared(self.device, threads) - self._starts(lanes, sharers)[1]
        fitting = max(room, 0) // (threads * self.width * self.layout.column_bytes)
        return min(fitting, ceil_div(self.layout.length, sharers) - 1) // self.depth * self.depth

    def _kept(self, lanes: int, sharers: int) -> int:
        """How many of a row's columns need no second read."""
        return (self._stashed(lanes, sharers) + self.depth) * sharers

    def _bands(self, lanes: int) -> int:
        return ceil_div(count(self.strands), lanes - self.strand.shifts)

    def regime(self, block: _Block) -> Regime:
        layout, (lanes, sharers, parts), strand = self.layout, block, self.strand
        part_columns = layout.part_columns(parts, 1)
        pitch, bands = layout.parts(part_columns) * sharers, self._bands(lanes)
        stashed = self._stashed(lanes, sharers) if self.writes else 0
        starts = self._starts(lanes, sharers)
        return Regime(
            name="rows, across",
            skeleton=("rows_across", "RowsAcross"),
            access=_access(layout, strand.width, shifts=strand.shifts),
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
            config={
                "kWidth": strand.width,
                "kDepth": strand.depth,
                "kShifts": strand.shifts,
                "kSumsBytes": _SUMS_REALS * self.builder.problem.real.itemsize,
            },
        )
