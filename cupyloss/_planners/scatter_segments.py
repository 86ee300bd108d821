"""Plan the deterministic sums of `getitem_backward`: in one launch, or after a sort."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from cupyloss._getitem.problem import SOURCE, TARGET
from cupyloss._layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._planners import scatter_carries
from cupyloss._planners.occupancy import resident_tasks
from cupyloss._planners.packing import Words, divisor, space
from cupyloss._planners.scatter_builder import (
    MAX_SUM_BYTES,
    Config,
    ScatterBuilder,
    Sides,
)

MAX_LANES = 32
# A lane takes several packs of a row where they are small: fewer if each needs its own address.
GROUPS, STRIDED_GROUPS = range(1, 9), 4
# In units of one lane's pack: an entry's key and address in each lane, a sector that the team's
# pack straddles, and a cache line that a strip does.
LANE_COST, GROUP_COST, STRIP_COST = 2, 4, 8
# Rows in flight for each lane, as far as they fit in these registers.
DEPTH, FLIGHT_WORDS = 4, 24
# Larger packs fill most of the sectors that they are stored to as it is.
MAX_STAGGERED_BYTES = 4
# Entries in a team's share, whose running sum must not drift, and for each thread of a block.
MIN_SPAN, MAX_SPAN, BLOCK_ENTRIES_PER_THREAD = 7, 63, 4
# The keys of a group, which is zeroed as a whole if it has no entry.
MAX_GROUP_KEYS, MAX_GROUP_BYTES = 4, 2048
ZEROED_BYTES_PER_BLOCK = 256 * 1024
SEARCHES_PER_THREAD = 4
# Of the blocks that run at once. Up to this many that zero are counted among them.
MAX_ZEROING_SHARE = 0.6
# Of rows that are zeroed by the vector. It keeps a block's share of them within 32 bits.
MAX_FILLED_ROW_BYTES = 16 * 1024

# In one launch every block reads all entries, and one block may have to sum them all.
LOCAL_ENTRIES_PER_THREAD = 48
LOCAL_READS_PER_THREAD = 128
LOCAL_WORST_BYTES = 512 * 1024
# More entries make strips too narrow to move much at speed. So past these bytes for each
# multiprocessor, of the source and of the target, there may be only so many for each thread.
LOCAL_LIMITS = {SOURCE: (128 * 1024, 8), TARGET: (384 * 1024, 1)}


class Walk(NamedTuple):
    """How teams cover the columns."""

    lanes: int
    teams: int
    strips: int
    strip_bytes: int
    edge_bytes: int
    layout: Words
    config: Config


class Local(NamedTuple):
    walk: Walk
    block_keys: int
    list_start: int
    """The bytes of shared memory before a block's list."""


class Segments:
    def __init__(self, builder: ScatterBuilder, sides: Sides) -> None:
        self.builder, self.problem, self.device = builder, builder.problem, builder.device
        self.sides, self.packed = sides, sides.packed()
        self.packs = count(self.packed.axes)
        column, self.is_crosswise = sides.columns[0], sides.is_crosswise(SOURCE)
        sizes = (sides.source.dtype.itemsize, sides.target.dtype.itemsize)
        self.is_dense = len(sides.columns) == 1 and column.strides == sizes
        self.row_bytes = sides.width * sides.target.dtype.itemsize
        self.lanes, self.groups = self._team()

    def _team(self) -> tuple[int, int]:
        """The lanes of a team and the packs of a lane that cover a row for the least work."""
        problem, sides, width = self.problem, self.sides, self.packed.width
        most = MAX_SUM_BYTES // (width * problem.real.itemsize)
        if width * sides.source.dtype.itemsize >= VECTOR_BYTES:
            most = 1
        if not self.is_dense or sides.accumulate:
            most = min(most, STRIDED_GROUPS)
        if self.is_crosswise:
            # No more lanes than it takes to give every team a share.
            spare = floor_power_of_two(self.builder.threads * MIN_SPAN // problem.entry_count)
            groups = min(most, self.packs)
            return min(spare, floor_power_of_two(self.packs // groups), MAX_LANES), groups

        def work(team: tuple[int, int]) -> int:
            lanes, groups = team
            strip = lanes * (groups + LANE_COST) + groups * GROUP_COST + STRIP_COST
            return ceil_div(self.packs, lanes * groups) * strip

        widths = [1 << bits for bits in reversed(range(MAX_LANES.bit_length()))]
        return min(product(widths, [groups for groups in GROUPS if groups <= most]), key=work)

    def walk(self, lanes: int, flight_words: int = FLIGHT_WORDS) -> Walk:
        problem, sides, builder = self.problem, self.sides, self.builder
        elements = self.groups * self.packed.width
        pack_bytes = self.packed.width * sides.source.dtype.itemsize
        dense_lanes = lanes if self.is_dense and self.groups > 1 else 0
        has_small_packs = self.packed.width * sides.target.dtype.itemsize <= MAX_STAGGERED_BYTES
        layout, ranks = sides.layout(self.packed.axes)
        return Walk(
            lanes=lanes,
            teams=builder.threads // lanes,
            strips=ceil_div(self.packs, lanes * self.groups),
            strip_bytes=lanes * elements * sides.target.dtype.itemsize,
            edge_bytes=edge_bytes(builder, elements * problem.real.itemsize),
            layout=layout,
            config={
                **self.packed.config,
                **ranks,
                "kAccumulates": sides.accumulate,
                "kGroups": self.groups,
                "kDenseLanes": dense_lanes,
                "kStaggers": dense_lanes > 1 and has_small_packs and not sides.accumulate,
                "kSortsValues": False,
                "kDepth": min(DEPTH, flight_words // (self.groups * ceil_div(pack_bytes, 4))),
            },
        )

    def local(self) -> Local | None:
        """Return how to do it in one launch, if that pays."""
        builder, entries = self.builder, self.problem.entry_count
        if entries > self._local_entries_per_thread() * builder.threads:
            return None
        walk = self.walk(self.lanes)
        while entries * walk.strip_bytes > LOCAL_WORST_BYTES // 4 and walk.strip_bytes > 64:
            walk = self.walk(walk.lanes // 2)
        spread = ceil_div(self.problem.key_count * walk.strips, self.device.multiprocessors)
        block_keys = min(ceil_power_of_two(spread), builder.threads)
        blocks = ceil_div(self.problem.key_count, block_keys) * walk.strips
        # `BlockSort::kCounterBytes`
        counter_bytes = builder.threads // self.device.wave * builder.threads * 4
        list_start = round_up(max(walk.edge_bytes, counter_bytes), VECTOR_BYTES)
        reads = blocks * max(entries // builder.threads, 4)
        if (
            reads > LOCAL_READS_PER_THREAD * self.device.multiprocessors
            or entries * walk.strip_bytes > LOCAL_WORST_BYTES
            or list_start + 4 * entries > self.device.shared_per_block
        ):
            return None
        return Local(walk, block_keys, list_start)

    def _local_entries_per_thread(self) -> int:
        sides, most = self.sides, LOCAL_ENTRIES_PER_THREAD
        for side, (limit, fewer) in LOCAL_LIMITS.items():
            nbytes = count(sides.rows(side)) * sides.width * sides.array(side).dtype.itemsize
            if nbytes > limit * self.device.multiprocessors:
                most = min(most, fewer)
        return most

    def plan_local(self, local: Local, *, zeroes: bool) -> None:
        walk, block_keys, list_start = local
        keys, config = self.builder.keys
        self.builder.launch(
            "each block sorts and sums its own keys",
            ("scatter_local", "ScatterLocal"),
            [keys, walk.layout, divisor(walk.strips), block_keys, MIN_SPAN, list_start],
            ceil_div(self.problem.key_count, block_keys) * walk.strips,
            walk.lanes,
            list_start + 4 * self.problem.entry_count,
            **config | walk.config | {"kZeroes": zeroes},
        )

    def plan_sorted(self, items: int, *, zeroes: bool, sorts_values: bool = False) -> None:
        """`items` is where the sort has left them in the workspace."""
        builder, problem, walk = self.builder, self.problem, self.walk(self.lanes)
        block_keys, group_bits = self._zeroing(walk)
        zeroing = ceil_div(problem.key_count, block_keys) if zeroes else 0
        span = self._span(walk, zeroing * walk.strips)
        chunks = ceil_div(problem.entry_count, span * walk.teams)
        # Blocks that run together should share the source's cache lines.
        tasks = [Axis(walk.strips, (1, 0)), Axis(zeroing + chunks, (0, 1))]
        tasks = tasks[::-1] if self.is_crosswise else tasks
        sizes = scatter_carries.buffer_sizes(builder, chunks, self.sides.width)
        carries = [builder.reserve(*size) for size in sizes.items()]
        group_bytes = divisor(self.row_bytes << group_bits)
        chunking = (span, walk.strips, chunks, zeroing, block_keys, group_bits, group_bytes)
        builder.launch(
            "sum runs of equal keys",
            ("scatter_sorted", "ScatterSorted"),
            [walk.layout, space(tasks), chunking, items, carries],
            count(tasks),
            walk.lanes,
            walk.edge_bytes + (span * walk.teams + 1) * builder.item_bytes,
            is_lean=self.is_lean(),
            **walk.config | {"kSortsValues": sorts_values},
            kZeroes=zeroes,
            kZeroesVectors=zeroes and self._may_zero_vectors(),
            kSearches=SEARCHES_PER_THREAD,
        )
        if chunks > 1:
            scatter_carries.plan(builder, self.sides, chunks, carries)

    def has_vectors(self) -> bool:
        """Whether the target's packs are whole vectors."""
        return self.packed.width * self.sides.target.dtype.itemsize >= VECTOR_BYTES

    def is_lean(self) -> bool:
        """Whether the sums can do with the registers that let a thousand threads run at once."""
        return self.is_dense and not self.sides.accumulate and self.builder.index_bytes == 4

    def _may_zero_vectors(self) -> bool:
        """Whether the target's packs are less than vectors, and its rows follow each other."""
        sides, target = self.sides, self.sides.target
        steps = [axis.strides[0] for axis in sides.cells]
        return (
            not self.has_vectors()
            and len(sides.columns) == 1
            and steps == [self.row_bytes]
            and target.is_aligned
            and self.row_bytes <= MAX_FILLED_ROW_BYTES
        )

    def _zeroing(self, walk: Walk) -> tuple[int, int]:
        """The keys of a block that zeroes, and the bits of those of a group."""
        group = min(floor_power_of_two(MAX_GROUP_BYTES // self.row_bytes), MAX_GROUP_KEYS)
        groups = ceil_div(ZEROED_BYTES_PER_BLOCK, walk.strip_bytes * group)
        most = SEARCHES_PER_THREAD * self.builder.threads
        return min(groups, most) * group, group.bit_length() - 1

    def _span(self, walk: Walk, zeroing_blocks: int) -> int:
        """A team's share. It is odd, which keeps the teams on different banks."""
        builder, entries = self.builder, self.problem.entry_count
        room = (self.device.shared_per_block - walk.edge_bytes) // builder.item_bytes - 1
        longest = min(min(BLOCK_ENTRIES_PER_THREAD * builder.threads, room) // walk.teams, MAX_SPAN)
        longest = max(longest - 1 | 1, MIN_SPAN)
        # A grid that is a multiple of the blocks that run at once ends evenly. A block that zeroes
        # may have little to do, but one that waited for its place would end late by its search.
        slots = resident_tasks(self.device, builder.threads)
        taken = zeroing_blocks if zeroing_blocks <= MAX_ZEROING_SHARE * slots else 0
        fewest = ceil_div(entries, longest * walk.teams) * walk.strips
        chunks = (round_up(fewest + taken, slots) - taken) // walk.strips
        return max(ceil_div(entries, chunks * walk.teams) | 1, MIN_SPAN)


def edge_bytes(builder: ScatterBuilder, sum_bytes: int) -> int:
    """The size of `Segments::Edges`, given that of a lane's sums."""
    return 2 * builder.threads * (sum_bytes + builder.key_bytes)


def most_chunks(builder: ScatterBuilder) -> int:
    return ceil_div(builder.problem.entry_count, MIN_SPAN * (builder.threads // MAX_LANES))
