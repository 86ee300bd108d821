"""Plan rows that are read straight into registers. This takes any layout."""

from __future__ import annotations

from cupyloss._core.dtypes import FLOAT32
from cupyloss._core.layout import floor_power_of_two
from cupyloss._core.slots import CLASS_WEIGHT, LABELS
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Config, Skeleton
from cupyloss._plan.packing import space
from cupyloss._plan.rows import clusters
from cupyloss._plan.rows.layout import RowLayout, Walk
from cupyloss._plan.rows.teams import EDGES, Team, line_packs, peeled_slot

RARE_LABEL_PACKS = 1024
"""In so long a row, nearly all batches can skip the comparisons with the label."""
LABEL_APART_BYTES = 512
"""In so long a row, the label's gradient is quicker as a store of its own."""


def plan(layout: RowLayout, team: Team) -> Walk:
    builder, width, lanes, peeled = layout.builder, layout.width, team.lanes, peeled_slot(layout)
    device = layout.device.with_registers() if team.has_more_registers else layout.device
    teams = 1 if team.stashed else max(min(builder.threads(), device.max_threads) // lanes, 1)
    edges = 1 if peeled is None else min(n for n in EDGES if n * lanes >= 2 * width)
    # As far as a team's edges reach, so that its waves do not share sectors or cache lines.
    alignment = width * min(floor_power_of_two(lanes * edges // width - 1), line_packs(layout))
    most_blocks = _most_blocks(layout, device, team, lanes * teams)
    # The gradients of three peeled inputs would spill at the registers of the largest block.
    is_small = not (team.is_long or builder.is_one_block) and lanes <= device.wave
    if layout.reads == 3 and layout.outputs and is_small and peeled is not None:
        device = device.with_registers(4 / 3)
    slots = (*layout.streams, *[CLASS_WEIGHT] * (CLASS_WEIGHT in builder.layouts))
    return Walk(
        Skeleton("rows/direct", "RowsDirect"),
        {slot: layout.access_along(slot, width, peeled) for slot in slots},
        {"rows": space(layout.axes), "stashed_packs": team.stashed, "alignment": alignment},
        {
            "kWidth": width,
            "kDepth": team.depth,
            "kLong": team.is_long,
            "kStashes": team.stashed > 0,
            "kPrefetches": _prefetches(layout, team),
            "kEdges": edges,
            "kAlignedSlot": -1 if peeled is None else peeled,
            **_label_switches(layout, team),
        },
        groups=layout.rows,
        groups_per_block=teams,
        threads=(lanes, teams),
        shared=team.stashed * width * layout.column_bytes,
        part_columns=team.part_columns,
        most_blocks=most_blocks,
        max_threads=device.max_threads,
        cluster=team.cluster,
        is_second_pass=team.is_second_pass,
        holds_rows=not team.is_long,
    )


def _label_switches(layout: RowLayout, team: Team) -> Config:
    packs = layout.length / layout.width
    is_long = layout.length * layout.column_bytes >= LABEL_APART_BYTES
    switches = {
        "kLabelIsRare": team.is_long and packs >= RARE_LABEL_PACKS,
        # Holding the label back until the loads are issued slows short rows that are only read.
        "kLoadsFirst": team.is_long or bool(layout.outputs) or packs <= 2,
        # The kernel finds the label's lane with a mask, which takes a power of two.
        "kLabelApart": bool(layout.outputs) and is_long and team.lanes.bit_count() == 1,
    }
    return {name: is_on and LABELS in layout.per_row for name, is_on in switches.items()}


def _prefetches(layout: RowLayout, team: Team) -> bool:
    """Whether to fetch the next batch into the cache, because too few loads are in flight.

    That happens when a stash leaves room for few blocks, and when class weights take half the
    loads of a 16-bit batch. Several inputs leave no registers for the prefetch, and float64 is
    bound by its arithmetic.
    """
    is_weighed = team.has_more_registers and not layout.outputs and layout.column_bytes == 2
    is_light = len(layout.inputs) == 1 and layout.builder.problem.real == FLOAT32
    return is_light and (team.stashed > 0 or is_weighed)


def _most_blocks(layout: RowLayout, device: Device, team: Team, threads: int) -> int | None:
    # Each stashed row overlaps with the next, so a block should have many.
    if team.cluster > 1:
        return team.cluster * clusters.resident(device, team.cluster)
    if team.stashed:
        return device.resident_blocks(threads) * device.multiprocessors
    # Ending a sum costs a block as much as a short row does, but stores even out among more.
    rounds = 2 * sum(map(layout.itemsize, layout.outputs)) or 1
    return rounds * device.resident_tasks(threads) if layout.builder.sums else None
