"""Plan the deterministic sums of `getitem_backward`: in one launch, or after a sort."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from cupyloss._getitem.problem import SCRATCH, SOURCE, TARGET
from cupyloss._layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    round_up,
)
from cupyloss._planners import scatter_sort
from cupyloss._planners.packing import Access, Words, divisor, operand, space
from cupyloss._planners.scatter_builder import MAX_SUM_BYTES, ScatterBuilder, in_packs

MAX_LANES, CARRY_LANES = 32, 4
STRIP_COST = 8
# Single elements of a row that a lane takes, to spread the cost of each entry's key and address.
SCALAR_GROUPS = (4, 3, 5)
# Rows in flight for each lane. Single elements, of rows that fill a team, need more for the bytes.
DEPTH, SCALAR_DEPTH = 4, 8
# Entries in a team's share. They are odd, which keeps the teams on different banks.
SPANS = (31, 15, 7)
BLOCK_ENTRIES_PER_THREAD = 16
MIN_BLOCKS = 4
ZEROED_BYTES_PER_BLOCK = 128 * 1024
SEARCHES_PER_THREAD = 8

# In one launch every block reads all entries, and one block may have to sum them all.
LOCAL_ENTRIES_PER_THREAD = 48
LOCAL_READS_PER_THREAD = 128
LOCAL_WORST_BYTES = 512 * 1024


class _Walk(NamedTuple):
    """How teams cover the columns."""

    lanes: int
    teams: int
    strips: int
    strip_bytes: int
    edge_bytes: int
    layout: Words
    config: dict[str, str | int | bool]


class Segments:
    def __init__(self, builder: ScatterBuilder) -> None:
        self.builder, self.problem, self.device = builder, builder.problem, builder.device
        problem = builder.problem
        starts = [
            Axis(1, (0, problem.start)),
            *(Axis(axis.length, (axis.strides[0], 0)) for axis in problem.entries),
            *(Axis(axis.length, (0, axis.strides[0])) for axis in problem.cells),
        ]
        self.packed = in_packs(problem.columns, problem.source, problem.target, starts)
        self.packs = count(self.packed.axes)
        self.lanes, self.groups = self._team()

    def _team(self) -> tuple[int, int]:
        """The lanes of a team and the packs of a lane that cover a row for the least work."""
        choices: Sequence[int] = (
            SCALAR_GROUPS if self.packed.width == 1 and self.packs > 2 else (1,)
        )
        if self.problem.real.itemsize * max(choices) > MAX_SUM_BYTES:
            choices = choices[:-1]
        column, entry = self.problem.columns[0], self.problem.entries[0]
        if abs(column.strides[SOURCE]) > abs(entry.strides[0]) > 0:
            return 1, choices[0]  # Neighbouring entries lie closer than neighbouring columns.

        def work(team: tuple[int, int]) -> float:
            # Each lane of each strip pays for the entry's key, and each strip for a cache line.
            lanes, groups = team
            return ceil_div(self.packs, lanes * groups) * (lanes * (groups + 1) + STRIP_COST)

        widths = [1 << bits for bits in reversed(range(MAX_LANES.bit_length()))]
        return min(product(widths, choices), key=work)

    def _walk(
        self, lanes: int, packs: Sequence[Axis], entries: Sequence[Axis], source_start: int = 0
    ) -> _Walk:
        problem, builder = self.problem, self.builder
        elements = self.groups * self.packed.width
        is_deep = self.groups > 1 and lanes == MAX_LANES and not problem.accumulate
        return _Walk(
            lanes=lanes,
            teams=builder.threads // lanes,
            strips=ceil_div(self.packs, lanes * self.groups),
            strip_bytes=lanes * elements * problem.target.dtype.itemsize,
            edge_bytes=2 * builder.threads * (elements * problem.real.itemsize + builder.key_bytes),
            layout=[source_start, problem.start, *map(space, (packs, entries, problem.cells))],
            config={
                **self.packed.config,
                "kAccumulates": problem.accumulate,
                "kFrom": SOURCE,
                "kGroups": self.groups,
                "kDepth": SCALAR_DEPTH if is_deep else DEPTH,
                "kColumnRank": len(packs),
                "kEntryRank": len(entries),
                "kCellRank": len(problem.cells),
            },
        )

    def _local(self) -> tuple[_Walk, int, int] | None:
        """The walk, a block's keys and the shared bytes before its list, if one launch pays."""
        builder, entries = self.builder, self.problem.entry_count
        walk = self._walk(self.lanes, self.packed.axes, self.problem.entries)
        while entries * walk.strip_bytes > LOCAL_WORST_BYTES // 4 and walk.strip_bytes > 64:
            walk = self._walk(walk.lanes // 2, self.packed.axes, self.problem.entries)
        spread = ceil_div(self.problem.key_count * walk.strips, self.device.multiprocessors)
        block_keys = min(ceil_power_of_two(spread), builder.threads)
        blocks = ceil_div(self.problem.key_count, block_keys) * walk.strips
        list_start = round_up(
            max(walk.edge_bytes, scatter_sort.counter_bytes(builder)), VECTOR_BYTES
        )
        reads = blocks * max(entries // builder.threads, 4)
        if (
            entries > LOCAL_ENTRIES_PER_THREAD * builder.threads
            or reads > LOCAL_READS_PER_THREAD * self.device.multiprocessors
            or entries * walk.strip_bytes > LOCAL_WORST_BYTES
            or list_start + 4 * entries > self.device.shared_per_block
        ):
            return None
        return walk, block_keys, list_start

    @property
    def is_local(self) -> bool:
        return self._local() is not None

    def plan_local(self, *, zeroes: bool) -> None:
        local = self._local()
        assert local is not None
        walk, block_keys, list_start = local
        keys, config = self.builder.keys
        self.builder.launch(
            "each block sorts and sums its own keys",
            ("scatter_segments", "ScatterLocal"),
            [keys, walk.layout, divisor(walk.strips), block_keys, SPANS[-1], list_start],
            ceil_div(self.problem.key_count, block_keys) * walk.strips,
            walk.lanes,
            list_start + 4 * self.problem.entry_count,
            **config | walk.config | {"kZeroes": zeroes},
        )

    def plan_sorted(self, *, zeroes: bool) -> None:
        builder, problem = self.builder, self.problem
        keys, entries = scatter_sort.plan(builder)
        walk = self._walk(self.lanes, self.packed.axes, problem.entries)
        size, level = problem.entry_count, 1
        while True:
            span = self._span(walk, size, is_carried=level > 1)
            chunks = ceil_div(size, span * walk.teams)
            most_keys = SEARCHES_PER_THREAD * builder.threads
            block_keys = min(ZEROED_BYTES_PER_BLOCK // walk.strip_bytes, most_keys)
            zeroing = ceil_div(problem.key_count, block_keys) if zeroes else 0
            tasks = (zeroing + chunks) * walk.strips
            carried = 2 * chunks if chunks > 1 else 0
            row_bytes = problem.width * problem.real.itemsize
            carry_keys = builder.reserve(f"carried keys {level}", carried * builder.key_bytes)
            carry_sums = builder.reserve(f"carried sums {level}", carried * row_bytes)
            builder.launch(
                f"sum runs of equal keys, level {level}",
                ("scatter_segments", "ScatterSorted"),
                [
                    *(walk.layout, divisor(walk.strips), span, chunks, zeroing, tasks),
                    *(block_keys, keys, entries, carry_keys, carry_sums),
                ],
                tasks,
                walk.lanes,
                self._sorted_shared(walk, span),
                **walk.config | {"kZeroes": zeroes, "kSearches": SEARCHES_PER_THREAD},
            )
            if not carried:
                return
            walk = self._carry_walk(carried, carry_sums, min(walk.lanes, CARRY_LANES))
            size, keys, level, zeroes = carried, carry_keys, level + 1, False

    def _sorted_shared(self, walk: _Walk, span: int) -> int:
        item_bytes = self.builder.key_bytes + self.builder.index_bytes
        return walk.edge_bytes + span * walk.teams * item_bytes

    def _span(self, walk: _Walk, size: int, *, is_carried: bool) -> int:
        """The longest share that leaves enough blocks; for carries, the shortest that ends it."""
        spans = [
            span
            for span in SPANS
            if span * walk.teams <= BLOCK_ENTRIES_PER_THREAD * self.builder.threads
            and self._sorted_shared(walk, span) <= self.device.shared_per_block
        ] or [SPANS[-1]]
        if is_carried and size <= spans[0] * walk.teams:
            return min(span for span in spans if size <= span * walk.teams)
        enough = MIN_BLOCKS * self.device.multiprocessors
        fill = (s for s in spans if ceil_div(size, s * walk.teams) * walk.strips >= enough)
        return next(fill, spans[-1])

    def _carry_walk(self, rows: int, start: int, lanes: int) -> _Walk:
        real, width = self.problem.real, self.packed.width
        packs, step = [], width * real.itemsize
        for axis in self.packed.axes:
            packs.append(Axis(axis.length, (step, axis.strides[TARGET])))
            step *= axis.length
        walk = self._walk(lanes, packs, [Axis(rows, (step,))], start)
        source = operand(real, Access.VECTOR)
        return walk._replace(config=walk.config | {"Source": source, "kFrom": SCRATCH})


def carry_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that the carries of any walk take, level by level."""
    problem, sizes = builder.problem, {}
    size, level = problem.entry_count, 1
    while (chunks := ceil_div(size, SPANS[-1] * (builder.threads // MAX_LANES))) > 1:
        size = 2 * chunks
        sizes[f"carried keys {level}"] = size * builder.key_bytes
        sizes[f"carried sums {level}"] = size * problem.width * problem.real.itemsize
        level += 1
    return sizes
