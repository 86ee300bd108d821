"""Plan rows that are read straight into registers. This regime takes any layout."""

from __future__ import annotations

from cupyloss._dtypes import FLOAT32
from cupyloss._layout import ceil_div, floor_power_of_two
from cupyloss._plan import Device
from cupyloss._planners import clusters, row_teams
from cupyloss._planners.occupancy import resident_blocks, resident_tasks, roomy, snug_threads
from cupyloss._planners.packing import Access, space
from cupyloss._planners.row_layout import Regime, RowLayout
from cupyloss._planners.row_teams import MAX_ALIGNED_PACKS, WEIGHING_DEPTH, Team
from cupyloss._spec import CLASS_WEIGHT, LABELS

# Of the columns before and after a row's whole packs, a lane takes one of these numbers.
EDGES = (1, 4)
# Rows of so few packs, by the number of inputs, are read misaligned. In a tile they would lie a
# power of two apart, and so in few banks.
MAX_MISALIGNED_PACKS = {1: 2, 2: 2, 3: 4}
# In a row of this many packs, nearly all batches can skip the comparisons with the label.
RARE_LABEL_PACKS = 1024
# From here on, a store of its own for the label's gradient beats looking for it in each column.
MIN_MENDED_ROW_BYTES = 512
# Holding the label back until a row's loads are issued slows short rows that are only read, unless
# they have no more than these packs.
MAX_TINY_PACKS = 2
# Grids that sum, in blocks that run at once. Ending a sum costs a block as much as a short row
# does, but stores even out better among more blocks: this many for each byte of an element.
READING_WAVES, WRITING_WAVES = 1, 2


def is_whole_vectors(layout: RowLayout) -> bool:
    """Whether rows are whole packs, which are aligned in the leading operand or need not be."""
    width = layout.width
    packs, rest = divmod(layout.length, width)
    if width == 1 or rest:
        return not rest
    is_tiny = not layout.outputs and packs <= MAX_MISALIGNED_PACKS[layout.reads]
    return is_tiny or _access(layout, width)[_leading(layout)] == Access.VECTOR


def _leading(layout: RowLayout) -> int:
    """Stores gain more from alignment than loads, whose misalignment the cache absorbs."""
    builder = layout.builder
    return next(slot for slot in (*layout.outputs, *builder.inputs) if layout.is_adjacent(slot))


def choose(layout: RowLayout) -> Regime:
    builder, width = layout.builder, layout.width
    aligned = None if is_whole_vectors(layout) else _leading(layout)
    least = 1 if aligned is None else ceil_div(2 * width, max(EDGES))
    team = row_teams.choose(layout, least, is_whole_vectors=aligned is None)
    device, lanes = roomy(builder.device) if team.is_roomy else builder.device, team.lanes
    teams = 1 if team.stashed else max(min(builder.threads(), device.max_threads) // lanes, 1)
    edges = 1 if aligned is None else min(n for n in EDGES if n * lanes >= 2 * width)

    # The gradients of three peeled inputs would spill at the registers of the largest block.
    is_small = not (team.is_long or builder.is_one_block) and lanes <= device.wave
    is_crowded = layout.reads == 3 and layout.outputs and is_small and aligned is not None
    is_rare = team.is_long and layout.length // width >= RARE_LABEL_PACKS
    is_long = team.is_long or team.is_second_pass
    loads_first = is_long or bool(layout.outputs) or layout.length <= MAX_TINY_PACKS * width
    kind = "long" if is_long else "block" if lanes > device.wave else "wave"
    access = _access(layout, width, aligned, with_weights=True)
    return Regime(
        name=f"rows, {kind}" + ("" if aligned is None else ", peeled"),
        skeleton=("rows_direct", "RowsDirect"),
        access=access,
        geometry=[space(layout.axes), team.stashed, _alignment(lanes * edges, width)],
        groups=layout.rows,
        groups_per_block=teams,
        threads=(lanes, teams),
        shared=team.stashed * width * layout.column_bytes,
        part_columns=team.part_columns,
        most_blocks=_most_blocks(layout, device, team, lanes * teams),
        max_threads=snug_threads(device) if is_crowded else device.max_threads,
        cluster=team.cluster,
        is_second_pass=team.is_second_pass,
        config={
            "kWidth": width,
            "kDepth": team.depth,
            "kLong": team.is_long,
            "kStashes": team.stashed > 0,
            "kPrefetches": _prefetches(layout, team),
            "kLabelIsRare": is_rare and LABELS in builder.layouts,
            "kLoadsFirst": LABELS in builder.layouts and loads_first,
            "kWeighsLate": _weighs_late(layout, team, access),
            "kMends": _mends(layout, lanes),
            "kEdges": edges,
            "kAlignedSlot": -1 if aligned is None else aligned,
        },
    )


def _prefetches(layout: RowLayout, team: Team) -> bool:
    """Whether the threads are so few that their loads cannot keep memory busy.

    So they are beside a stash, or where class weights take half of a 16-bit batch. With several
    inputs there are no registers to spare for it, and in float64 no time.
    """
    builder = layout.builder
    is_weighed = team.is_roomy and not layout.outputs and layout.column_bytes == 2
    is_light = len(builder.inputs) == 1 and builder.problem.real == FLOAT32
    return is_light and (team.stashed > 0 or is_weighed)


def _weighs_late(layout: RowLayout, team: Team, access: dict[int, Access]) -> bool:
    """Whether class weights would crowd a batch, and are better read from the cache when used.

    Beside a stash there is too little cache left for that.
    """
    if not layout.builder.problem.weighs_columns or (team.is_long and layout.outputs):
        return False
    own, lead = layout.itemsize(CLASS_WEIGHT), layout.itemsize(layout.streams[0])
    is_deep = team.depth > WEIGHING_DEPTH
    return layout.width > 1 and (access[CLASS_WEIGHT] == Access.ADJACENT or own > lead or is_deep)


def _mends(layout: RowLayout, lanes: int) -> bool:
    """The kernel finds the label's lane with a mask, which takes a power of two."""
    builder = layout.builder
    is_long = layout.length * layout.column_bytes >= MIN_MENDED_ROW_BYTES
    has_label = bool(layout.outputs) and LABELS in builder.layouts
    return has_label and is_long and lanes.bit_count() == 1


def _alignment(edges: int, width: int) -> int:
    """As far as a team's `edges` reach, so that its waves do not share sectors or cache lines."""
    return width * min(floor_power_of_two(edges // width - 1), MAX_ALIGNED_PACKS)


def _most_blocks(layout: RowLayout, device: Device, team: Team, threads: int) -> int | None:
    builder = layout.builder
    # Each stashed row overlaps with the next, so a block should have many.
    if team.cluster > 1:
        return team.cluster * clusters.resident(device, team.cluster)
    if team.stashed:
        return resident_blocks(device, threads) * device.multiprocessors
    waves = WRITING_WAVES * sum(map(layout.itemsize, layout.outputs)) or READING_WAVES
    return waves * resident_tasks(device, threads) if builder.sums else None


def _access(
    layout: RowLayout, width: int, aligned: int | None = None, *, with_weights: bool = False
) -> dict[int, Access]:
    weighs = with_weights and CLASS_WEIGHT in layout.builder.layouts
    slots = (*layout.streams, *[CLASS_WEIGHT] * weighs)
    return {s: layout.pack_access(s, width, layout.columns, layout.axes, aligned) for s in slots}
