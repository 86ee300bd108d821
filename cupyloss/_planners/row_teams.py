"""Choose the team of lanes that reads a row straight into registers."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._dtypes import FLOAT64
from cupyloss._layout import VECTOR_BYTES, ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from cupyloss._planners import clusters
from cupyloss._planners.occupancy import (
    RESIDENT_THREADS,
    resident_tasks,
    roomy,
    rounds,
    spare_shared,
)
from cupyloss._planners.packing import Access
from cupyloss._planners.row_layout import RowLayout

# Packs in a lane's registers, by the number of arrays that are read along a row: the second is the
# class weights. Long rows hold a second batch in flight.
DEPTH = {1: 4, 2: 2, 3: 2}
# Class weights in every column make merging dear, so the lanes of a short row take twice as much,
# and get more registers.
WEIGHING_DEPTH = 4
LONG_DEPTH = {1: 4, 2: 2, 3: 1}
# For a long row's gradient, float64 or class weights in every column: these get more registers.
ROOMY_DEPTH = {1: 4, 2: 2, 3: 2}
SCALAR_DEPTH = {1: 8, 2: 4, 3: 4}
# For a gradient, a deeper batch may halve a team that would be partly idle: each such depth, and
# the fewest lanes of a team that gains by it.
STRETCHED_DEPTHS = {1: {5: 8, 6: 32}, 2: {5: 8, 6: 32}, 3: {3: 8}}
# Past these a row is streamed. A team that waits for all of it would leave memory idle meanwhile.
MAX_SHORT_LANES = {1: 64, 2: 256, 3: 512}
# Without a gradient nothing need stay in registers, so past these lanes a team would rather take
# several batches each than spend its time on merging.
MAX_READING_LANES = {1: 4, 2: 2, 3: 16}
READING_BATCHES = {1: 4, 2: 8, 3: 8}
# Merging and finishing cost more in float64, so its lanes take this many times as much each.
DOUBLE_SHARE = 4
# A narrow team reads only parts of cache lines, so its lanes take fewer packs each.
NARROW_TEAM_PACKS, NARROW_TEAM_LANES = 8, 16
# A team of more lanes than this loses more at the end of each row, so it needs this many batches.
WIDE_TEAM_LANES, WIDE_TEAM_BATCHES = 64, 16
MIN_LONG_LANES, LONG_LANES = 4, 256
# Arithmetic bounds the reading of one 16-bit input, and idle lanes waste it. So a row of whole
# vectors that would not fill a team gets this deeper batch, and this many lanes.
UNEVEN_DEPTH, UNEVEN_LANES = 6, 2
# One lane alone writes half a sector at a time. From this many stores on, that costs more than
# a second lane does.
MIN_PAIRED_PACKS = 4
# A row is peeled to the start of a cache line at most.
MAX_ALIGNED_PACKS = 8
# Blocks for each multiprocessor: below the first rows are split, until there are the second.
MIN_BLOCKS, SPLIT_BLOCKS = 4, 16
# For each lane. A shorter row is done before the host could launch the merge of its parts.
MIN_SPLIT_ROW_BYTES = 512
# A lane's running sum takes at most this many batches, which bounds its rounding error.
MAX_BATCHES = 256
# The share of its time for which a grid of wide teams should have enough rows to go round.
MIN_EVENNESS = 0.9


class Team(NamedTuple):
    """How a row, or each part of one, is shared out."""

    lanes: int
    depth: int
    part_columns: int
    is_long: bool = False
    is_roomy: bool = False
    stashed: int = 0
    """The packs that wait in shared memory."""
    cluster: int = 1
    is_second_pass: bool = False


def choose(layout: RowLayout, least: int, *, is_whole_vectors: bool) -> Team:
    """Return a team of at least `least` lanes."""
    width = layout.width
    is_read = layout.reads == len(layout.streams) == 1 and width == VECTOR_BYTES // 2
    is_uneven = is_read and is_whole_vectors and (layout.length // width).bit_count() > 1
    team = _short_team(layout, least, is_uneven=is_uneven) or _cluster_team(layout)
    team = team or _long_team(layout, UNEVEN_LANES if is_uneven else MIN_LONG_LANES)
    if layout.outputs and team.cluster * team.part_columns < layout.length:
        # With nothing to sum, a part is one batch, and its block is as quick as one of a copy.
        lanes, depth = layout.builder.threads(), _depth(layout, DEPTH)
        return Team(lanes, depth, lanes * depth * width, is_second_pass=True)
    return team


def _depth(layout: RowLayout, of_vectors: dict[int, int]) -> int:
    return (SCALAR_DEPTH if layout.width == 1 else of_vectors)[layout.reads]


def _roomy_depth(layout: RowLayout) -> int:
    """Three inputs that are shifted against their gradients would spill at the full depth."""
    accesses = [
        layout.pack_access(slot, layout.width, layout.columns, layout.axes, lead)
        for slot in layout.builder.inputs
        for lead in layout.outputs[:1]
    ]
    return _depth(layout, LONG_DEPTH if accesses.count(Access.SHIFTED) > 2 else ROOMY_DEPTH)


def _spare_lanes(layout: RowLayout, packs: int) -> int:
    """With threads to spare, a row is done sooner by more of them."""
    builder = layout.builder
    if builder.is_one_block:
        return 1
    spare = resident_tasks(builder.device, 1) // max(layout.rows, 1)
    return min(floor_power_of_two(spare), ceil_power_of_two(packs), builder.threads())


def _short_team(layout: RowLayout, least: int, *, is_uneven: bool) -> Team | None:
    """A team that holds a row in one batch, unless the row is long."""
    is_roomy = layout.builder.problem.weighs_columns and layout.width > 1
    device = roomy(layout.builder.device) if is_roomy else layout.builder.device
    packs = layout.length // layout.width
    if is_uneven:
        depth, most = UNEVEN_DEPTH, UNEVEN_LANES
    else:
        depth = WEIGHING_DEPTH if is_roomy else _depth(layout, DEPTH)
        most = (MAX_SHORT_LANES if layout.outputs else MAX_READING_LANES)[layout.reads]
    if ceil_div(packs, depth) > min(most, device.max_threads):
        return None
    if packs > 1 and packs * len(layout.outputs) >= MIN_PAIRED_PACKS:
        least = max(least, 2)
    least = max(_spare_lanes(layout, packs), least)
    lanes = max(ceil_div(packs, depth), least)
    lanes = ceil_power_of_two(lanes) if lanes <= device.wave else round_up(lanes, device.wave)
    if layout.outputs and lanes.bit_count() == 1:
        for deeper, fewest in STRETCHED_DEPTHS[layout.reads].items():
            if lanes >= max(fewest, 2 * least) and depth < deeper and 2 * packs <= lanes * deeper:
                return Team(lanes // 2, deeper, max(layout.length, 1), is_roomy=layout.reads > 1)
    return Team(lanes, depth, max(layout.length, 1), is_roomy=is_roomy)


def _long_team(layout: RowLayout, least: int) -> Team:
    builder, width = layout.builder, layout.width
    problem, packs = builder.problem, layout.length // width
    is_roomy = bool(layout.outputs) or problem.real == FLOAT64 or problem.weighs_columns
    device = roomy(builder.device) if is_roomy else builder.device
    depth = _roomy_depth(layout) if is_roomy else _depth(layout, LONG_DEPTH)
    lanes = min(LONG_LANES, device.max_threads)
    if not layout.outputs:
        lanes = min(_reading_lanes(layout, packs, depth, least), lanes)
    part_columns = _part_columns(layout, lanes, lanes * depth * width)
    if part_columns < layout.length or not layout.outputs:
        return Team(lanes, depth, part_columns, is_long=True, is_roomy=is_roomy)

    if not builder.is_one_block:
        lanes = min(max(device.wave, _spare_lanes(layout, packs) // 2), lanes)
    row_bytes = layout.length * layout.column_bytes
    batch_bytes = depth * width * layout.column_bytes
    while lanes < device.max_threads:
        if row_bytes <= lanes * batch_bytes + spare_shared(device, lanes):
            break
        lanes *= 2
    stashed = _stashed(layout, lanes, depth, layout.length)
    return Team(lanes, depth, part_columns, is_long=True, is_roomy=True, stashed=stashed)


def _cluster_team(layout: RowLayout) -> Team | None:
    size, width = clusters.choose_size(layout), layout.width
    lanes, depth = roomy(layout.builder.device).max_threads, _roomy_depth(layout)
    part_columns = round_up(ceil_div(layout.length, size), MAX_ALIGNED_PACKS * width)
    if size == 1 or part_columns > MAX_BATCHES * lanes * depth * width:
        return None
    stashed = _stashed(layout, lanes, depth, layout.length - (size - 1) * part_columns)
    return Team(
        lanes, depth, part_columns, is_long=True, is_roomy=True, stashed=stashed, cluster=size
    )


def _stashed(layout: RowLayout, lanes: int, depth: int, columns: int) -> int:
    """How many packs of a row, or of its shortest part, wait in shared memory."""
    width = layout.width
    room = spare_shared(roomy(layout.builder.device), lanes) // (width * layout.column_bytes)
    # However a row is peeled, its last batch stays in registers.
    surely_whole = max(columns // width - MAX_ALIGNED_PACKS - 1, 0)
    return min(room, surely_whole) // (lanes * depth) * lanes * depth


def _reading_lanes(layout: RowLayout, packs: int, depth: int, least: int) -> int:
    """The lanes that a long row wants when it is only read."""
    narrow = min(len(layout.builder.inputs) * packs // NARROW_TEAM_PACKS, NARROW_TEAM_LANES)
    wanted = max(packs // (depth * READING_BATCHES[layout.reads]), narrow)
    if layout.builder.problem.real == FLOAT64 and layout.reads == 1:
        wanted //= DOUBLE_SHARE
    spare = _spare_lanes(layout, packs // 2)
    most = max(WIDE_TEAM_LANES, packs // (depth * WIDE_TEAM_BATCHES), spare)
    lanes = floor_power_of_two(min(max(wanted, least, 2 * spare), most))
    # Smaller tasks leave less of the GPU idle while the last of them run.
    device = layout.builder.device
    load = layout.rows / resident_tasks(device, min(lanes, RESIDENT_THREADS))
    is_uneven = 1 < load < MIN_EVENNESS * rounds(device, layout.rows, lanes)
    return 2 * lanes if is_uneven and lanes >= WIDE_TEAM_LANES else lanes


def _part_columns(layout: RowLayout, lanes: int, batch: int) -> int:
    builder, device = layout.builder, layout.builder.device
    row_bytes = layout.length * layout.column_bytes
    # A split row is read twice for its gradient, so a whole one is worth some idle hardware.
    keeps_whole = (
        bool(layout.outputs)
        and row_bytes <= 4 * device.shared_per_block
        and 2 * layout.rows >= device.multiprocessors
    )
    parts = ceil_div(layout.length, MAX_BATCHES * batch)
    is_few = layout.rows < MIN_BLOCKS * device.multiprocessors
    if is_few and row_bytes >= MIN_SPLIT_ROW_BYTES * lanes and not keeps_whole:
        parts = max(parts, ceil_div(SPLIT_BLOCKS * device.multiprocessors, max(layout.rows, 1)))
    return layout.part_columns(1 if builder.is_one_block else parts, batch)
