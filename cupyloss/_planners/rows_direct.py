"""Plan rows that are read straight into registers. This regime takes any layout."""

from __future__ import annotations

from cupyloss._dtypes import FLOAT64
from cupyloss._layout import (
    VECTOR_BYTES,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from cupyloss._plan import Device
from cupyloss._planners.occupancy import (
    RESIDENT_THREADS,
    resident_blocks,
    roomy,
    snug_threads,
    spare_shared,
)
from cupyloss._planners.packing import Access, pack_access, space
from cupyloss._planners.row_layout import Regime, RowLayout
from cupyloss._spec import CLASS_WEIGHT, LABELS

# Packs in a lane's registers, by the number of inputs. Long rows hold a second batch in flight.
DEPTH = {1: 4, 2: 2, 3: 2}
LONG_DEPTH = {1: 4, 2: 2, 3: 1}
# For a long row's gradient, float64 or class weights in every column: these get more registers.
ROOMY_DEPTH = {1: 4, 2: 2, 3: 2}
SCALAR_DEPTH = {1: 8, 2: 4, 3: 4}
# For the gradient of one input, a deeper batch may halve a team that would be partly idle: each
# such depth, and the fewest lanes of a team that gains by it.
STRETCHED_DEPTHS = {5: 8, 6: 32}
# Past these a row is streamed. A team that waits for all of it would leave memory idle meanwhile.
MAX_SHORT_LANES = {1: 64, 2: 512, 3: 512}
# Without a gradient nothing need stay in registers, so past these lanes a team would rather take
# several batches each than spend its time on merging.
MAX_READING_LANES = {1: 4, 2: 16, 3: 16}
READING_BATCHES = {1: 4, 2: 8, 3: 8}
# A narrow team reads only parts of cache lines, so its lanes take fewer packs each.
NARROW_TEAM_PACKS, NARROW_TEAM_LANES = 8, 16
MIN_LONG_LANES, LONG_LANES = 4, 256
# Arithmetic bounds the reading of one 16-bit input, and idle lanes waste it. So a row of whole
# vectors that would not fill a team gets this deeper batch, and this many lanes.
UNEVEN_DEPTH, UNEVEN_LANES = 6, 2
# One lane alone writes half a sector at a time. From this many stores on, that costs more than
# a second lane does.
MIN_PAIRED_PACKS = 4
# Of the columns before and after a row's whole packs, a lane takes one of these numbers.
EDGES = (1, 4)
MAX_ALIGNED_PACKS = 8  # A cache line.
# In a row of this many packs, nearly all batches can skip the comparisons with the label.
RARE_LABEL_PACKS = 1024
# From here on, a store of its own for the label's gradient beats looking for it in each column.
MIN_MENDED_ROW_BYTES = 512
# Grids that sum, in blocks that run at once. Ending a sum costs a block as much as a short row
# does, but stores even out better among more blocks: this many for each byte of an element.
READING_WAVES, WRITING_WAVES = 1, 2
# Blocks for each multiprocessor: below the first rows are split, until there are the others.
MIN_BLOCKS, SPLIT_BLOCKS, SPLIT_BLOCKS_WRITING = 4, 16, 32
# For each lane. A shorter row is done before the host could launch the merge of its parts.
MIN_SPLIT_ROW_BYTES = 512
# A lane's running sum takes at most this many batches, which bounds its rounding error.
MAX_BATCHES = 256


def vector_width(layout: RowLayout) -> int:
    if not layout.is_adjacent(layout.streams[0]):
        return 1
    return VECTOR_BYTES // max(map(layout.itemsize, layout.streams))


def is_whole_vectors(layout: RowLayout) -> bool:
    """Whether the leading operand's rows begin and end on the boundaries of packs."""
    width = vector_width(layout)
    return width == 1 or (
        layout.length % width == 0 and _access(layout, width)[_leading(layout)] == Access.VECTOR
    )


def _leading(layout: RowLayout) -> int:
    """Stores gain more from alignment than loads, whose misalignment the cache absorbs."""
    builder = layout.builder
    return next(slot for slot in (*builder.outputs, *builder.inputs) if layout.is_adjacent(slot))


def choose(layout: RowLayout) -> Regime:
    builder, device = layout.builder, layout.builder.device
    width, inputs = vector_width(layout), layout.reads
    aligned = None if is_whole_vectors(layout) else _leading(layout)
    packs = layout.length // width

    is_uneven = _is_uneven(layout)
    depth = UNEVEN_DEPTH if is_uneven else (DEPTH if width > 1 else SCALAR_DEPTH)[inputs]
    least = 1 if aligned is None else ceil_div(2 * width, max(EDGES))
    if packs > 1 and packs * len(builder.outputs) >= MIN_PAIRED_PACKS:
        least = max(least, 2)
    most = (MAX_SHORT_LANES if builder.outputs else MAX_READING_LANES)[inputs]
    is_long = ceil_div(packs, depth) > min(UNEVEN_LANES if is_uneven else most, device.max_threads)
    part_columns, stashed = max(layout.length, 1), 0
    if not is_long:
        lanes, depth = _short_team(layout, packs, depth, least)
    else:
        problem = builder.problem
        is_roomy = builder.outputs or problem.real == FLOAT64 or problem.weighs_columns
        device = roomy(device) if is_roomy else device
        if width > 1:
            depth = (ROOMY_DEPTH if is_roomy else LONG_DEPTH)[inputs]
        lanes, part_columns, stashed = _long_team(layout, device, width, depth)
    teams = 1 if stashed else max(min(builder.threads(), device.max_threads) // lanes, 1)
    edges = 1 if aligned is None else min(n for n in EDGES if n * lanes >= 2 * width)

    # The gradients of three peeled inputs would spill at the registers of the largest block.
    is_small = not (is_long or builder.is_one_block) and lanes <= device.wave
    is_crowded = inputs == 3 and builder.outputs and is_small and aligned is not None
    kind = "long" if is_long else "block" if lanes > device.wave else "wave"
    return Regime(
        name=f"rows, {kind}" + ("" if aligned is None else ", peeled"),
        skeleton=("rows_direct", "RowsDirect"),
        access=_access(layout, width, aligned, with_weights=True),
        geometry=[space(layout.axes), stashed, _alignment(lanes * edges, width)],
        groups=layout.rows,
        groups_per_block=teams,
        threads=(lanes, teams),
        shared=stashed * width * layout.column_bytes,
        part_columns=part_columns,
        most_blocks=_most_blocks(layout, device, lanes * teams, stashes=stashed > 0),
        max_threads=snug_threads(device) if is_crowded else device.max_threads,
        config={
            "kWidth": width,
            "kDepth": depth,
            "kLong": is_long,
            "kStashes": stashed > 0,
            "kLabelIsRare": packs >= RARE_LABEL_PACKS and LABELS in builder.layouts,
            "kMends": _mends(layout, lanes),
            "kEdges": edges,
            "kAlignedSlot": -1 if aligned is None else aligned,
        },
    )


def _is_uneven(layout: RowLayout) -> bool:
    width = vector_width(layout)
    is_read = layout.reads == len(layout.streams) == 1 and width == VECTOR_BYTES // 2
    return is_read and is_whole_vectors(layout) and (layout.length // width).bit_count() > 1


def _mends(layout: RowLayout, lanes: int) -> bool:
    """The kernel finds the label's lane with a mask, which takes a power of two."""
    builder = layout.builder
    is_long = layout.length * layout.column_bytes >= MIN_MENDED_ROW_BYTES
    has_label = bool(builder.outputs) and LABELS in builder.layouts
    return has_label and is_long and lanes.bit_count() == 1


def _alignment(edges: int, width: int) -> int:
    """As far as a team's `edges` reach, so that its waves do not share sectors or cache lines."""
    return width * min(floor_power_of_two(edges // width - 1), MAX_ALIGNED_PACKS)


def _most_blocks(layout: RowLayout, device: Device, threads: int, *, stashes: bool) -> int | None:
    builder = layout.builder
    if stashes:  # Each row overlaps with the next, so a block should have many.
        return resident_blocks(device, threads) * device.multiprocessors
    waves = WRITING_WAVES * sum(map(layout.itemsize, builder.outputs)) or READING_WAVES
    blocks = waves * max(RESIDENT_THREADS // threads, 1) * device.multiprocessors
    return blocks if builder.sums else None


def _spare_lanes(layout: RowLayout, packs: int) -> int:
    """With threads to spare, a row is done sooner by more of them."""
    builder = layout.builder
    if builder.is_one_block:
        return 1
    spare = builder.device.multiprocessors * RESIDENT_THREADS // max(layout.rows, 1)
    return min(floor_power_of_two(spare), ceil_power_of_two(packs), builder.threads())


def _short_team(layout: RowLayout, packs: int, depth: int, least: int) -> tuple[int, int]:
    """Return the lanes, and the packs of each."""
    device, least = layout.builder.device, max(_spare_lanes(layout, packs), least)
    lanes = max(ceil_div(packs, depth), least)
    lanes = ceil_power_of_two(lanes) if lanes <= device.wave else round_up(lanes, device.wave)
    if layout.reads == 1 and layout.builder.outputs and lanes.bit_count() == 1:
        for deeper, fewest in STRETCHED_DEPTHS.items():
            if lanes >= max(fewest, 2 * least) and depth < deeper and 2 * packs <= lanes * deeper:
                return lanes // 2, deeper
    return lanes, depth


def _long_team(layout: RowLayout, device: Device, width: int, depth: int) -> tuple[int, int, int]:
    """Return the lanes, the columns of a part, and the packs that wait in shared memory."""
    builder = layout.builder
    lanes, packs = min(LONG_LANES, device.max_threads), layout.length // width
    if not builder.outputs:
        inputs = layout.reads
        narrow = min(inputs * packs // NARROW_TEAM_PACKS, NARROW_TEAM_LANES)
        wanted = floor_power_of_two(max(packs // (depth * READING_BATCHES[inputs]), narrow))
        least = UNEVEN_LANES if _is_uneven(layout) else MIN_LONG_LANES
        lanes = min(max(wanted, least, 2 * _spare_lanes(layout, packs // 2)), lanes)
    row_bytes, batch = layout.length * layout.column_bytes, lanes * depth * width

    # A split row is read twice for its gradient, so a whole one is worth some idle hardware.
    keeps_whole = (
        bool(builder.outputs)
        and row_bytes <= 4 * device.shared_per_block
        and 2 * layout.rows >= device.multiprocessors
    )
    parts = ceil_div(layout.length, MAX_BATCHES * batch)
    is_few = layout.rows < MIN_BLOCKS * device.multiprocessors
    if is_few and row_bytes >= MIN_SPLIT_ROW_BYTES * lanes and not keeps_whole:
        blocks = SPLIT_BLOCKS_WRITING if builder.outputs else SPLIT_BLOCKS
        parts = max(parts, ceil_div(blocks * device.multiprocessors, max(layout.rows, 1)))
    part_columns = layout.part_columns(1 if builder.is_one_block else parts, batch)
    if part_columns < layout.length or not builder.outputs:
        return lanes, part_columns, 0

    if not builder.is_one_block:
        lanes = min(max(device.wave, _spare_lanes(layout, packs) // 2), lanes)
    batch_bytes = depth * width * layout.column_bytes
    while lanes < device.max_threads:
        if row_bytes <= lanes * batch_bytes + spare_shared(device, lanes):
            break
        lanes *= 2
    # However a row is peeled, its last batch stays in registers.
    surely_whole = (packs - MAX_ALIGNED_PACKS - 1) * width * layout.column_bytes
    batches = min(spare_shared(device, lanes), max(surely_whole, 0)) // (lanes * batch_bytes)
    return lanes, part_columns, batches * lanes * depth


def _access(
    layout: RowLayout, width: int, aligned: int | None = None, *, with_weights: bool = False
) -> dict[int, Access]:
    """With rows peeled to suit the operand `aligned`, others gain only if they are in step."""
    layouts = layout.builder.layouts

    def starts(slot: int) -> list[int]:
        return [layouts[slot].phase, *(axis.strides[slot] for axis in layout.axes)]

    access = {}
    for slot in (*layout.streams, *[CLASS_WEIGHT] * (with_weights and CLASS_WEIGHT in layouts)):
        offsets = starts(slot)
        if aligned is not None:
            own, lead = layout.itemsize(slot), layout.itemsize(aligned)
            offsets = [a - b // lead * own for a, b in zip(offsets, starts(aligned), strict=True)]
        access[slot] = pack_access(layouts[slot], width, layout.columns.strides[slot], offsets)
    return access
