"""Choose the team of lanes that reads a row straight into registers."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.dtypes import FLOAT64
from cupyloss._core.layout import (
    VECTOR_BYTES,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from cupyloss._plan.packing import Access
from cupyloss._plan.rows import clusters
from cupyloss._plan.rows.layout import MAX_BATCHES, RowLayout

EDGES = (1, 4)
"""Of the columns before and after a row's whole packs, a lane takes one of these numbers."""

UNEVEN_DEPTH = 6
"""The packs in a lane's batch, for one 16-bit input whose rows would otherwise leave lanes idle."""
COSTLY_MERGE_DEPTH = 8
"""The packs in a lane's batch, for the gradient of a loss whose sums are costly to merge."""
MAX_HOLDING_LANES = (64, 256, 512)
"""The largest team that holds a row at once, by the number of inputs. Memory idles as it merges."""
MAX_READING_LANES = (4, 2, 16)
"""The largest such team without a gradient, where a lane would rather take several batches."""
READING_BATCHES = (4, 8, 8)
"""The batches that a lane takes of a long row that is only read."""
NARROW_TEAM_LANES = 16
"""A smaller team reads parts of cache lines, so its lanes take fewer packs."""
WIDE_TEAM_LANES = 64
"""A larger one loses more at the end of each row, so its lanes take more."""
SPLITTING_BLOCKS = (4, 16)
"""Blocks to a multiprocessor. With fewer than the first, rows are split to give the second."""
MIN_SPLIT_LANE_BYTES = 512
"""A shorter row is done before the host could launch the merge of its parts."""
MISALIGNED_PACKS = (2, 2, 4)
"""Rows of so few packs are read misaligned. In a tile they would lie in few banks."""


class Team(NamedTuple):
    """How a row, or each part of one, is shared out."""

    lanes: int
    depth: int
    part_columns: int
    is_long: bool = False
    """Whether a row is streamed in batches, and not held at once."""
    has_more_registers: bool = False
    stashed: int = 0
    """The packs that wait in shared memory."""
    cluster: int = 1
    is_second_pass: bool = False


def peeled_slot(layout: RowLayout) -> int | None:
    """The operand to whose alignment the ends of rows are peeled, or None for whole packs."""
    packs, rest = divmod(layout.length, layout.width)
    if layout.width == 1:
        return None
    # Stores gain more from alignment than loads, whose misalignment the cache absorbs.
    lead = next(filter(layout.is_adjacent, (*layout.outputs, *layout.inputs)))
    is_tiny = not layout.outputs and packs <= layout.tuned(MISALIGNED_PACKS)
    is_aligned = layout.access_along(lead, layout.width) == Access.VECTOR
    return None if not rest and (is_tiny or is_aligned) else lead


def line_packs(layout: RowLayout) -> int:
    """A row is peeled to the start of a cache line at most."""
    return layout.tuning.line_bytes // VECTOR_BYTES


def choose(layout: RowLayout) -> Team:
    team = (
        _holding_team(layout)
        or _writing_team(layout)
        or _cluster_team(layout)
        or _streaming_team(layout)
    )
    if layout.outputs and team.cluster * team.part_columns < layout.length:
        return second_pass(layout)
    return team


def second_pass(layout: RowLayout) -> Team:
    """With nothing to sum, a part is one batch, and its block is as quick as one of a copy."""
    depth = _depth(layout)
    wanted = ceil_power_of_two(layout.length // (depth * layout.width))
    lanes = min(layout.builder.threads(), max(wanted, layout.device.wave))
    return Team(lanes, depth, lanes * depth * layout.width, is_second_pass=True)


def _depth(layout: RowLayout, *, has_two_batches: bool = False) -> int:
    if layout.width == 1:
        return 2 * layout.tuned(layout.tuning.row_depth)
    return layout.tuned(
        layout.tuning.streaming_depth if has_two_batches else layout.tuning.row_depth
    )


def _holding_depth(layout: RowLayout) -> int:
    """Fewer lanes take more each where merging is costly, as class weights make it."""
    problem = layout.builder.problem
    if layout.width == 1 or layout.reads == 3:
        return _depth(layout)
    if problem.functor.has_costly_merge and layout.outputs:
        return COSTLY_MERGE_DEPTH
    return _depth(layout) * (1 + problem.weighs_columns)


def _long_gradient_depth(layout: RowLayout) -> int:
    """Three inputs that are shifted against their gradients would spill at the full depth."""
    lead = layout.outputs[0]
    accesses = [layout.access_along(slot, layout.width, lead) for slot in layout.inputs]
    return _depth(layout, has_two_batches=accesses.count(Access.SHIFTED) > 2)


def _is_uneven(layout: RowLayout) -> bool:
    """Arithmetic bounds the reading of one 16-bit input, and a team of 2^n lanes may waste it."""
    is_read = layout.reads == len(layout.streams) == 1 and layout.width == VECTOR_BYTES // 2
    is_whole = peeled_slot(layout) is None
    return is_read and is_whole and (layout.length // layout.width).bit_count() > 1


def _spare_lanes(layout: RowLayout, packs: int) -> int:
    """With threads to spare, a row is done sooner by more of them."""
    if layout.builder.is_one_block:
        return 1
    spare = layout.device.resident_tasks(1) // max(layout.rows, 1)
    return min(floor_power_of_two(spare), ceil_power_of_two(packs), layout.builder.threads())


def _holding_team(layout: RowLayout) -> Team | None:
    """A team that holds a row in one batch, unless the row is long."""
    tuning, packs = layout.tuning, layout.length // layout.width
    depth = _holding_depth(layout)
    is_deep = depth > _depth(layout)
    device = layout.device.with_registers() if is_deep else layout.device
    most = layout.tuned(MAX_HOLDING_LANES if layout.outputs else MAX_READING_LANES)
    if _is_uneven(layout):
        depth, most = UNEVEN_DEPTH, 2
    if ceil_div(packs, depth) > min(most, device.max_threads):
        return None
    least = 1 if peeled_slot(layout) is None else ceil_div(2 * layout.width, max(EDGES))
    # One lane alone would write parts of sectors.
    if packs > 1 and packs * len(layout.outputs) * VECTOR_BYTES >= 2 * tuning.sector_bytes:
        least = max(least, 2)
    lanes = max(ceil_div(packs, depth), least, _spare_lanes(layout, packs))
    lanes = ceil_power_of_two(lanes) if lanes <= device.wave else round_up(lanes, device.wave)
    return Team(lanes, depth, max(layout.length, 1), has_more_registers=is_deep)


def _writing_team(layout: RowLayout) -> Team | None:
    """A loss that reads only the label's column has nothing to keep for its gradient."""
    if layout.builder.problem.functor.reads_columns:
        return None
    depth = _depth(layout)
    if not layout.outputs:
        return Team(ceil_div(2 * VECTOR_BYTES, max(EDGES)), depth, layout.length, True)
    lanes = second_pass(layout).lanes
    return Team(lanes, depth, _part_columns(layout, lanes, depth), True)


def _cluster_team(layout: RowLayout) -> Team | None:
    if (size := clusters.choose_size(layout)) == 1:
        return None
    lanes, depth = layout.device.with_registers().max_threads, _long_gradient_depth(layout)
    part_columns = round_up(ceil_div(layout.length, size), line_packs(layout) * layout.width)
    if part_columns > MAX_BATCHES * lanes * depth * layout.width:
        return None
    stashed = _stashed(layout, lanes, depth, layout.length - (size - 1) * part_columns)
    return Team(lanes, depth, part_columns, True, True, stashed, cluster=size)


def _is_heavy(layout: RowLayout) -> bool:
    """Whether reading a long row would spill at the registers of the largest block."""
    problem = layout.builder.problem
    return problem.real == FLOAT64 or problem.weighs_columns or problem.functor.has_costly_merge


def _streaming_team(layout: RowLayout) -> Team:
    if not layout.outputs:
        is_heavy = _is_heavy(layout)
        depth = _depth(layout, has_two_batches=not is_heavy)
        lanes = min(_reading_lanes(layout, depth), layout.device.block())
        return Team(lanes, depth, _part_columns(layout, lanes, depth), True, is_heavy)

    device, depth = layout.device.with_registers(), _long_gradient_depth(layout)
    lanes = device.block()
    part_columns = _part_columns(layout, lanes, depth)
    if part_columns < layout.length:
        return Team(lanes, depth, part_columns, True, True)
    # The smallest team whose registers and shared memory hold the row.
    if not layout.builder.is_one_block:
        spare = _spare_lanes(layout, layout.length // layout.width) // 2
        lanes = min(max(device.wave, spare), lanes)
    while lanes < device.max_threads:
        in_shared = (layout.length - lanes * depth * layout.width) * layout.column_bytes
        if in_shared <= device.spare_shared(lanes):
            break
        lanes *= 2
    return Team(
        lanes, depth, part_columns, True, True, _stashed(layout, lanes, depth, layout.length)
    )


def _stashed(layout: RowLayout, lanes: int, depth: int, columns: int) -> int:
    """How many packs of a row, or of its shortest part, wait in shared memory."""
    room = layout.device.with_registers().spare_shared(lanes) // (
        layout.width * layout.column_bytes
    )
    # However a row is peeled, its last batch stays in registers.
    surely_whole = max(columns // layout.width - line_packs(layout) - 1, 0)
    return min(room, surely_whole) // (lanes * depth) * lanes * depth


def _reading_lanes(layout: RowLayout, depth: int) -> int:
    """The lanes that a long row wants when it is only read."""
    packs = layout.length // layout.width
    narrow = min(len(layout.inputs) * packs // line_packs(layout), NARROW_TEAM_LANES)
    wanted = max(packs // (depth * layout.tuned(READING_BATCHES)), narrow)
    if layout.builder.problem.real == FLOAT64 and layout.reads == 1:
        # Merging and finishing cost so much more in float64.
        wanted //= 4
    spare = _spare_lanes(layout, packs // 2)
    most = max(WIDE_TEAM_LANES, packs // (depth * 16), spare)
    least = 2 if _is_uneven(layout) else 4
    return floor_power_of_two(min(max(wanted, least, 2 * spare), most))


def _part_columns(layout: RowLayout, lanes: int, depth: int) -> int:
    device, (fewest, enough) = layout.device, SPLITTING_BLOCKS
    row_bytes, batch = layout.length * layout.column_bytes, lanes * depth * layout.width
    # A split row is read twice for its gradient, so a whole one is worth some idle hardware.
    keeps_whole = (
        bool(layout.outputs)
        and row_bytes <= 4 * device.shared_per_block
        and 2 * layout.rows >= device.multiprocessors
    )
    parts = ceil_div(layout.length, MAX_BATCHES * batch)
    is_long = row_bytes >= MIN_SPLIT_LANE_BYTES * lanes
    if layout.rows < fewest * device.multiprocessors and is_long and not keeps_whole:
        parts = max(parts, ceil_div(enough * device.multiprocessors, max(layout.rows, 1)))
    return layout.part_columns(parts, batch)
