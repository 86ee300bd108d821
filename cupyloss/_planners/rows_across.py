"""Plan rows whose class axis is slow in memory, with neighbouring threads on neighbouring rows."""

from __future__ import annotations

from dataclasses import replace

from cupyloss._layout import (
    VECTOR_BYTES,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._planners import tiles
from cupyloss._planners.occupancy import roomy, snug_threads, spare_shared
from cupyloss._planners.packing import MISALIGNED, Access, Words, pack_access, space
from cupyloss._planners.row_layout import Regime, RowLayout, record_bytes

# Without a gradient the smaller block waits less at its barriers, if enough threads are left.
THREADS, READING_THREADS = 256, 128
# Shorter rows leave the threads that share them too little to do.
MIN_COLUMNS, MIN_THREAD_COLUMNS = 16, 32
# The rows of a thread. Each takes registers, which only a plain sum and a roomy kernel have.
WIDTH, TIGHT_WIDTH, PACK_BYTES = 4, 2, 8
# The registers of a batch, by the number of inputs. A roomy kernel has twice these.
BATCH_WORDS = {1: 8, 2: 8, 3: 12}
MIN_DEPTH, MAX_DEPTH = 2, 8
# Where all that a thread does is read single 16-bit elements.
SCALAR_DEPTH = 16
# A gradient gets the roomy kernel if its rows are long enough to hide the waits at their ends.
MIN_ROOMY_COLUMNS = 256
# What a block takes of each column, at least: if it then needs no second read, and otherwise.
MIN_STASHED_RUN_BYTES, MIN_RUN_BYTES = 64, 128
# Threads for each multiprocessor: below the first, rows are split until there are the second.
MIN_THREADS, SPLIT_THREADS = 768, 4096
# A thread's running sum takes at most this many additions, which bounds its rounding error.
MAX_BATCHES = 256
# If no more than this share of a row stays on the chip, its gradient gets a launch of its own.
MAX_KEPT_SHARE = 0.75
# A thread of that launch takes this many batches for each time that it reads its rows' states.
SECOND_PASS_BATCHES = 4
_SUMS_REALS = 6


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
    return _Planner(layout).regime() if suits(layout) else None


class _Planner:
    def __init__(self, layout: RowLayout) -> None:
        self.layout, self.builder = layout, layout.builder
        inputs, self.writes = layout.reads, bool(layout.outputs)
        is_roomy = self.writes and layout.length >= MIN_ROOMY_COLUMNS
        most = WIDTH if is_roomy or (inputs == 1 and not self.writes) else TIGHT_WIDTH
        self.width = min(PACK_BYTES // max(map(layout.itemsize, layout.streams)), most)
        while self.width > 1 and not self._fits():
            self.width //= 2
        is_roomy = is_roomy and self.width > 1
        self.device = roomy(self.builder.device) if is_roomy else self.builder.device
        self.strands = [tiles.in_steps(layout.axes[0], self.width), *layout.axes[1:]]
        words = sum(ceil_div(self.width * layout.itemsize(s), 4) for s in self.builder.inputs)
        fitting = floor_power_of_two(BATCH_WORDS[inputs] * (1 + is_roomy) // words)
        self.depth = min(max(fitting, MIN_DEPTH), MAX_DEPTH)
        if self.width * layout.column_bytes == 2 and inputs == 1 and not self.writes:
            self.depth = SCALAR_DEPTH

    def _fits(self) -> bool:
        is_whole = self.layout.axes[0].length % self.width == 0
        return is_whole and not any(access in MISALIGNED for access in self._access().values())

    def _access(self) -> dict[int, Access]:
        first, others = self.layout.axes[0], [self.layout.columns, *self.layout.axes[1:]]
        return {
            slot: pack_access(
                self.builder.layouts[slot],
                self.width,
                first.strides[slot],
                [self.builder.layouts[slot].phase, *(axis.strides[slot] for axis in others)],
            )
            for slot in self.layout.streams
        }

    def _lanes(self, run_bytes: int) -> int:
        """Of a block, so that it takes `run_bytes` of each column, or all that is adjacent."""
        wanted = run_bytes // (self.width * self.layout.itemsize(self.layout.streams[0]))
        return min(wanted, ceil_power_of_two(self.strands[0].length), self.device.wave)

    def _block(self) -> tuple[int, int]:
        """The strands of a block, and the threads that share each."""
        device = self.device
        if not self.writes:
            lanes, sharers = self._share(min(READING_THREADS, device.max_threads))
            if count(self.strands) * sharers >= MIN_THREADS * device.multiprocessors:
                return lanes, sharers
        return self._share(min(THREADS, device.max_threads))

    def _share(self, threads: int) -> tuple[int, int]:
        layout, device = self.layout, self.device
        # Rows that are few get more threads each, for as long as those have a batch.
        spare = MIN_THREADS * device.multiprocessors // count(self.strands)
        sharers = max(layout.length // MIN_THREAD_COLUMNS, min(spare, layout.length // self.depth))
        lanes = max(threads // floor_power_of_two(sharers), self._lanes(MIN_RUN_BYTES))
        lanes = min(lanes, device.wave, threads // self.width)
        if self.writes:
            # The first of these that spares the gradient a second read.
            least = self._lanes(MIN_STASHED_RUN_BYTES)
            choices = [(lanes >> n, threads) for n in range(3) if lanes >> n >= least]
            choices.append((least, min(2 * threads, device.max_threads)))
            for own, size in choices:
                if self._kept(own, size // own) >= layout.length:
                    return own, size // own
        return lanes, threads // lanes

    def _starts(self, lanes: int, sharers: int) -> tuple[int, int]:
        """In shared memory: of the rows' states, and of the stash."""
        problem, rows = self.builder.problem, lanes * self.width
        waves = lanes * sharers // self.device.wave
        states = round_up(waves * rows * _SUMS_REALS * problem.real.itemsize, VECTOR_BYTES)
        return states, states + rows * record_bytes(problem)

    def _stashed(self, lanes: int, sharers: int) -> int:
        """How many of a thread's columns wait in shared memory."""
        threads = lanes * sharers
        room = spare_shared(self.device, threads) - self._starts(lanes, sharers)[1]
        fitting = max(room, 0) // (threads * self.width * self.layout.column_bytes)
        return min(fitting, ceil_div(self.layout.length, sharers) - 1) // self.depth * self.depth

    def _kept(self, lanes: int, sharers: int) -> int:
        """How many of a row's columns need no second read."""
        return (self._stashed(lanes, sharers) + self.depth) * sharers

    def _part_columns(self, lanes: int, sharers: int) -> int:
        layout, device, batch = self.layout, self.device, sharers * self.depth
        parts, threads = (
            ceil_div(layout.length, MAX_BATCHES * batch),
            self._bands(lanes) * lanes * sharers,
        )
        if threads < MIN_THREADS * device.multiprocessors and layout.length >= 8 * batch:
            parts = max(parts, ceil_div(SPLIT_THREADS * device.multiprocessors, threads))
        return layout.part_columns(1 if self.builder.is_one_block else parts, batch)

    def _bands(self, lanes: int) -> int:
        return ceil_div(count(self.strands), lanes)

    def regime(self) -> Regime:
        layout, device = self.layout, self.device
        lanes, sharers = self._block()
        parts = ceil_div(layout.length, self._part_columns(lanes, sharers))
        if self.writes and (parts > 1 or self._rereads_much(lanes, sharers)):
            return self._second_pass()
        # Where the workspace allows too few parts to fill the GPU, larger blocks make up for it.
        is_idle = (
            self._bands(lanes) * parts * lanes * sharers < MIN_THREADS * device.multiprocessors
        )
        if parts > 1 and is_idle and 2 * lanes * sharers <= device.max_threads:
            sharers *= 2
        stashed = self._stashed(lanes, sharers) if self.writes else 0
        starts = self._starts(lanes, sharers)
        shared = starts[1] + stashed * lanes * sharers * self.width * layout.column_bytes
        part_columns = self._part_columns(lanes, sharers)
        regime = self._regime(lanes, sharers, part_columns, [stashed, starts])
        most = snug_threads(self.builder.device) if layout.reads == 1 else 0
        return replace(regime, shared=shared, max_threads=max(device.max_threads, most))

    def _rereads_much(self, lanes: int, sharers: int) -> bool:
        is_long = self._kept(lanes, sharers) <= MAX_KEPT_SHARE * self.layout.length
        return is_long and self.layout.may_take_two_passes

    def _second_pass(self) -> Regime:
        """Threads have nothing to merge, so all of a block may lie across the rows."""
        threads = min(THREADS, self.device.max_threads)
        lanes = min(ceil_power_of_two(self.strands[0].length), threads)
        part_columns = threads // lanes * self.depth * SECOND_PASS_BATCHES
        regime = self._regime(lanes, threads // lanes, part_columns, [0, 0, 0])
        return replace(regime, is_second_pass=True)

    def _regime(self, lanes: int, sharers: int, part_columns: int, stash: Words) -> Regime:
        layout = self.layout
        return Regime(
            name="rows, across",
            skeleton=("rows_across", "RowsAcross"),
            access=self._access(),
            geometry=[
                space(self.strands),
                layout.axes[0].strides,
                tiles.in_steps(layout.columns, sharers).strides,
                stash,
            ],
            groups=self._bands(lanes),
            groups_per_block=1,
            threads=(lanes, sharers),
            shared=0,
            part_columns=part_columns,
            max_threads=self.device.max_threads,
            config={
                "kWidth": self.width,
                "kDepth": self.depth,
                "kSumsBytes": _SUMS_REALS * self.builder.problem.real.itemsize,
            },
        )
