"""Plan rows that come in groups with some inputs in common."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.dtypes import FLOAT32
from cupyloss._core.layout import VECTOR_BYTES, Axis, ceil_div, ceil_power_of_two, count, round_up
from cupyloss._core.slots import LABELS, gradient_slot
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import divisor, in_steps, slot_mask, space, widest_pack
from cupyloss._plan.rows import records
from cupyloss._plan.rows.layout import RowLayout, Walk
from cupyloss._plan.stages import fold

# Narrower teams read parts of cache lines, and shorter shares do not pay for the held inputs.
MIN_LANES, MIN_TEAM_ROWS = 4, 4
# The most packs of a lane. With a gradient, more than half would spill.
MAX_DEPTH = 16
# Of a lane's running sum. Equal terms all round the same way, and 128 of them lose 1e-6 in float32.
# Other results are coarser than their arithmetic, or allowed more of its ulps.
MAX_FLOAT32_TERMS, MAX_TERMS = 128, 4096

LANE_BYTES = (128, 64)
"""A lane's widened share of a row: without a gradient, and with one."""
MIN_LOAD = 0.3
"""With less of the GPU at work, reading the inputs twice is quicker."""


class _Groups(NamedTuple):
    along: Axis
    others: list[Axis]
    held: list[int]
    """The inputs that do not change along a group."""
    summed: tuple[int, ...]
    """Those of them whose gradients are sums over a group and nothing else."""


class _Team(NamedTuple):
    lanes: int
    depth: int
    width: int
    max_threads: int
    """As many as a multiprocessor has registers for."""


class Sharing(NamedTuple):
    groups: _Groups
    team: _Team
    teams: int
    """Of a block."""
    sharers: int
    """Those among them that take the same part of a group."""
    part_rows: int
    shared: int


def choose(layout: RowLayout) -> Sharing | None:
    if (groups := _find_groups(layout)) and (team := _choose_team(layout, groups)):
        return _share_out(layout, groups, team)
    return None


def plan(layout: RowLayout, sharing: Sharing) -> Walk:
    groups, team, teams, sharers, part_rows, shared = sharing
    tasks = [in_steps(groups.along, part_rows), *groups.others]
    results = [*map(gradient_slot, groups.summed)]
    return Walk(
        Skeleton("rows/grouped", "RowsGrouped"),
        {slot: layout.access_along(slot, team.width) for slot in (*layout.streams, *results)},
        {
            "tasks": space(tasks),
            "row_stride": groups.along.strides,
            "rows": groups.along.length,
            "part_rows": part_rows,
            "sharers": divisor(sharers),
        },
        {
            "kRank": len(tasks),
            "kWidth": team.width,
            "kDepth": team.depth,
            "kLanes": team.lanes if team.lanes <= layout.device.wave else 0,
            "kHeldSlots": slot_mask(groups.held),
            "kSummedSlots": slot_mask(results),
        },
        groups=count(tasks),
        groups_per_block=teams // sharers,
        threads=(team.lanes, teams),
        shared=shared,
        part_columns=layout.length,
        max_threads=team.max_threads,
        summed=groups.summed,
        summing_tasks=tasks,
    )


def _find_groups(layout: RowLayout) -> _Groups | None:
    def held_along(axis: Axis) -> list[int]:
        return [slot for slot in layout.inputs if not axis.strides[slot]]

    along = max(layout.axes, key=lambda axis: (len(held_along(axis)), axis.length))
    held, others = held_along(along), [axis for axis in layout.axes if axis is not along]
    if (
        layout.rows < 2
        or not 0 < len(held) < len(layout.inputs)
        or not all(layout.is_adjacent(slot) for slot in layout.streams if slot not in held)
        or LABELS in layout.per_row
        or layout.builder.problem.weighs_columns
    ):
        return None

    def is_summed(slot: int) -> bool:
        result = gradient_slot(slot)
        keeps_others = all(x.strides[result] for x in (layout.columns, *others))
        return slot in held and keeps_others and not along.strides[result]

    summed = tuple(filter(is_summed, layout.folded))
    # With one input held, reading it from the cache for each row is as quick.
    return _Groups(along, others, held, summed) if summed or len(held) > 1 else None


def _choose_team(layout: RowLayout, groups: _Groups) -> _Team | None:
    length, wave, tuning = layout.length, layout.device.wave, layout.tuning
    loaded = [slot for slot in layout.inputs if slot not in groups.held]
    lead = (*layout.outputs, *loaded)[0]
    array = layout.builder.layouts[lead]
    if length * array.dtype.itemsize < MIN_LANES * VECTOR_BYTES:
        return None
    starts = [array.phase, *(axis.strides[lead] for axis in layout.axes)]
    most = VECTOR_BYTES // max(map(layout.itemsize, layout.streams))
    width = widest_pack(array, most, length, array.dtype.itemsize, starts)

    writes = bool(groups.summed or layout.outputs)
    # However small a pack is, it takes a register.
    loaded_bytes = sum(max(width * layout.itemsize(slot), 4) for slot in loaded)
    columns = min(
        LANE_BYTES[writes] // layout.builder.problem.real.itemsize,
        max(tuning.flight_bytes // loaded_bytes, 1) * width,
        MAX_DEPTH // (1 + writes) * width,
    )
    lanes, device = max(ceil_div(length, columns), MIN_LANES), layout.device.with_registers()
    # A team of several waves pays for barriers in every row, so one wave would rather take double.
    if writes and wave < lanes <= 2 * wave:
        lanes, device = wave, device.with_registers(4)
    lanes = ceil_power_of_two(lanes) if lanes <= wave else round_up(lanes, wave)
    if lanes > (device.max_threads if groups.summed else wave):
        return None
    return _Team(lanes, ceil_div(length, width * lanes), width, device.max_threads)


def _share_out(layout: RowLayout, groups: _Groups, team: _Team) -> Sharing | None:
    rows, number, sums = groups.along.length, count(groups.others), len(groups.summed)
    problem, small = layout.builder.problem, layout.tuning.small_block_threads
    # Groups are shared out until there are teams to fill the GPU twice.
    resident = layout.device.multiprocessors * (team.max_threads // team.lanes)
    fewest_rows = MIN_TEAM_ROWS if layout.rows >= MIN_TEAM_ROWS * resident else 1
    is_tight = any(problem.layouts[slot].dtype == FLOAT32 for slot in groups.summed)
    needed = ceil_div(rows, MAX_FLOAT32_TERMS if is_tight else MAX_TERMS) if sums else 1
    wanted = max(min(ceil_div(2 * resident, number), rows // fewest_rows), needed)

    # Sums meet more cheaply within a block than in the workspace.
    is_large = sums and wanted * team.lanes > small
    teams = max((team.max_threads if is_large else min(small, team.max_threads)) // team.lanes, 1)
    divisors = [n for n in range(1, teams + 1) if teams % n == 0]
    sharers = next((n for n in divisors if n >= needed and 2 * n > wanted), teams)
    parts, shared = max(wanted // sharers, 1), 0
    if sums:
        # With no gradient left to fold, the rows' states make way in the workspace.
        spare = records.states_bytes(problem) * (sums == len(problem.folded))
        partial_sums = fold.MAX_PARTS + spare // problem.real.itemsize
        room = max(min(partial_sums // (number * layout.length), rows) // sums, 1)
        parts = max(min(parts, room), ceil_div(needed, sharers))
        least = MIN_LOAD * min(wanted, resident / number)
        shared = (
            teams * team.lanes * team.depth * team.width * problem.real.itemsize * (sharers > 1)
        )
        if parts > room or sharers * parts < least or shared > layout.device.shared_per_block:
            return None
    return Sharing(groups, team, teams, sharers, ceil_div(rows, parts), shared)
