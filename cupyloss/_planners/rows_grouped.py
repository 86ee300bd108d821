"""Plan rows that come in groups with some inputs in common."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._dtypes import FLOAT32
from cupyloss._layout import VECTOR_BYTES, Axis, ceil_div, ceil_power_of_two, count, round_up
from cupyloss._planners import fold
from cupyloss._planners.occupancy import RESIDENT_THREADS, roomy
from cupyloss._planners.packing import divisor, slot_mask, space, widest_pack
from cupyloss._planners.row_layout import Regime, RowLayout, states_bytes
from cupyloss._spec import gradient_slot

# Narrower teams read parts of cache lines.
MIN_LANES, MIN_ROW_BYTES = 4, 64
# A lane's share of a row: in the type of arithmetic if there is a gradient and if there is none,
# and as it loads the inputs that change.
WRITING_BYTES, READING_BYTES, LOADED_BYTES = 64, 128, 64
# The most packs in that share. With a gradient, more would spill.
WRITING_DEPTH, READING_DEPTH = 8, 16
# A team of several waves pays for barriers in every row. To avoid one, a lane takes up to this
# many times its share, and has as many times the registers.
STRETCH = 2
BLOCK_THREADS = 128
# Groups are shared out until there are teams to fill the GPU this often, or each has these rows.
WAVES, MIN_TEAM_ROWS = 2, 4
# With less of the GPU at work than this, reading the inputs twice is quicker. Teams within a wave
# wait at no barriers, and so stay ahead down to the second.
MIN_LOAD, MIN_WAVE_LOAD = 0.4, 0.25
# Of a lane's running sum. Equal terms all round the same way, and 128 of them lose 1e-6 in float32.
# Other results are coarser than their arithmetic, or allowed more of its ulps.
MAX_FLOAT32_TERMS, MAX_TERMS = 128, 4096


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


class _Sharing(NamedTuple):
    teams: int
    """Of a block."""
    sharers: int
    """Those among them that take the same part of a group."""
    part_rows: int


def choose(layout: RowLayout) -> Regime | None:
    if not (
        (groups := _find_groups(layout))
        and (team := _choose_team(layout, groups))
        and (sharing := _share_out(layout, groups, team))
    ):
        return None
    builder, along, (teams, sharers, part_rows) = layout.builder, groups.along, sharing
    parts = Axis(ceil_div(along.length, part_rows), tuple(s * part_rows for s in along.strides))
    tasks, results = [parts, *groups.others], [*map(gradient_slot, groups.summed)]
    sums = teams * team.lanes * team.depth * team.width if results and sharers > 1 else 0
    if (shared := sums * builder.problem.real.itemsize) > builder.device.shared_per_block:
        return None
    return Regime(
        name="rows, grouped",
        skeleton=("rows_grouped", "RowsGrouped"),
        access={
            slot: layout.pack_access(slot, team.width, layout.columns, layout.axes)
            for slot in (*layout.streams, *results)
        },
        geometry=[space(tasks), along.strides, along.length, part_rows, divisor(sharers)],
        groups=count(tasks),
        groups_per_block=teams // sharers,
        threads=(team.lanes, teams),
        shared=shared,
        part_columns=layout.length,
        max_threads=team.max_threads,
        summed=groups.summed,
        summing_tasks=tasks,
        config={
            "kWidth": team.width,
            "kDepth": team.depth,
            "kLanes": team.lanes if team.lanes <= builder.device.wave else 0,
            "kHeldSlots": slot_mask(groups.held),
            "kSummedSlots": slot_mask(results),
        },
    )


def _find_groups(layout: RowLayout) -> _Groups | None:
    builder = layout.builder
    along = max(layout.axes, key=lambda axis: (len(layout.held_along(axis)), axis.length))
    held, others = layout.held_along(along), [axis for axis in layout.axes if axis is not along]
    if layout.rows < 2 or not 0 < len(held) < len(builder.inputs):
        return None
    if not all(layout.is_adjacent(slot) for slot in layout.streams if slot not in held):
        return None

    def is_summed(slot: int) -> bool:
        result = gradient_slot(slot)
        keeps_others = all(x.strides[result] for x in (layout.columns, *others))
        return slot in held and keeps_others and not along.strides[result]

    summed = tuple(filter(is_summed, builder.problem.folded))
    # With one input held, reading it from the cache for each row is as quick.
    return _Groups(along, others, held, summed) if summed or len(held) > 1 else None


def _choose_team(layout: RowLayout, groups: _Groups) -> _Team | None:
    builder, length, wave = layout.builder, layout.length, layout.builder.device.wave
    loaded = [slot for slot in builder.inputs if slot not in groups.held]
    lead = (*layout.outputs, *loaded)[0]
    if length * layout.itemsize(lead) < MIN_ROW_BYTES:
        return None
    starts = [builder.layouts[lead].phase, *(axis.strides[lead] for axis in layout.axes)]
    most = VECTOR_BYTES // max(map(layout.itemsize, layout.streams))
    width = widest_pack(builder.layouts[lead], most, length, layout.itemsize(lead), starts)

    writes = bool(groups.summed or layout.outputs)
    # However small a pack is, it takes a register.
    loaded_bytes = sum(max(width * layout.itemsize(slot), 4) for slot in loaded)
    columns = min(
        (WRITING_BYTES if writes else READING_BYTES) // builder.problem.real.itemsize,
        LOADED_BYTES * width // loaded_bytes,
        (WRITING_DEPTH if writes else READING_DEPTH) * width,
    )
    lanes, max_threads = (
        max(ceil_div(length, columns), MIN_LANES),
        roomy(builder.device).max_threads,
    )
    if writes and wave < lanes <= STRETCH * wave:
        lanes, max_threads = wave, min(max_threads, RESIDENT_THREADS // (2 * STRETCH))
    lanes = ceil_power_of_two(lanes) if lanes <= wave else round_up(lanes, wave)
    if lanes > (max_threads if groups.summed else wave):
        return None
    return _Team(lanes, ceil_div(length, width * lanes), width, max_threads)


def _share_out(layout: RowLayout, groups: _Groups, team: _Team) -> _Sharing | None:
    rows, number, sums = groups.along.length, count(groups.others), len(groups.summed)
    resident = layout.builder.device.multiprocessors * (team.max_threads // team.lanes)
    fewest_rows = MIN_TEAM_ROWS if layout.rows >= MIN_TEAM_ROWS * resident else 1
    wanted = min(ceil_div(WAVES * resident, number), rows // fewest_rows)
    is_tight = any(layout.builder.layouts[slot].dtype == FLOAT32 for slot in groups.summed)
    needed = ceil_div(rows, MAX_FLOAT32_TERMS if is_tight else MAX_TERMS) if sums else 1
    wanted = max(wanted, needed)

    # Sums meet more cheaply within a block than in the workspace.
    is_large = sums and wanted * team.lanes > BLOCK_THREADS
    threads = team.max_threads if is_large else min(BLOCK_THREADS, team.max_threads)
    teams = max(threads // team.lanes, 1)
    divisors = [n for n in range(1, teams + 1) if teams % n == 0]
    sharers = next((n for n in divisors if n >= needed and 2 * n > wanted), teams)
    parts = max(wanted // sharers, 1)
    if sums:
        room = max(min(_partial_sums(layout, groups) // (number * layout.length), rows) // sums, 1)
        parts = min(parts, room)
        # A last round of a few large blocks would take as long as a full one.
        if 0 < (at_once := resident // (number * sharers)) < parts:
            parts -= parts % at_once
        parts = max(parts, ceil_div(needed, sharers))
        least_load = MIN_LOAD if team.lanes > layout.builder.device.wave else MIN_WAVE_LOAD
        if parts > room or sharers * parts < least_load * min(wanted, resident / number):
            return None
    return _Sharing(teams, sharers, ceil_div(rows, parts))


def _partial_sums(layout: RowLayout, groups: _Groups) -> int:
    """How many the workspace holds. With no gradient left to fold, the rows' states make way."""
    problem = layout.builder.problem
    keeps_states = len(groups.summed) < len(problem.folded)
    return fold.MAX_PARTS + (0 if keeps_states else states_bytes(problem) // problem.real.itemsize)
