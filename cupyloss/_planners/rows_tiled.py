"""Plan rows that pass through tiles in shared memory, for the layouts that gain by it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cupyloss._layout import (
    VECTOR_BYTES,
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
)
from cupyloss._planners import rows_across, rows_direct, tile_teams, tiles
from cupyloss._planners.occupancy import overlaps
from cupyloss._planners.packing import Words, divisor, space
from cupyloss._planners.row_layout import Regime, RowLayout, most_parts
from cupyloss._planners.tile_teams import Teams

THREADS, MAX_THREADS = 128, 256
# For a tile whose runs are skewed, or which has a multiprocessor to itself.
MAX_LONE_THREADS = 512
TILE_BYTES = 24 * 1024
# Rows that are not whole vectors are tiled up to this size, or the second if they are 16-bit and
# only read.
MAX_RAGGED_ROW_BYTES, MAX_RAGGED_READ_BYTES = 192, 512
# They are up to this size too, unless their length makes more lanes than this meet in a bank. The
# others have their ends peeled.
MAX_SPREAD_ROW_BYTES, MAX_CONFLICTS = 704, 2
# Those of several inputs are peeled too if their packs fill this share of a team.
MIN_TEAM_FILL = 0.8
# Rows of whole vectors are tiled if their inputs take less than this, where a lane would have too
# little in flight. But from the second length on, a gradient costs more to pass through a tile.
MIN_DIRECT_ROW_BYTES, MIN_DIRECT_GRADIENT_LENGTH = 32, 8
# Where merging or ending a row is dear, as in float64 or with class weights in every column, it
# gains more from a tile's few lanes. A gradient in float64 does so up to the second size.
MAX_DEAR_ROW_BYTES, MAX_DOUBLE_GRADIENT_BYTES = 640, 4096
# For each multiprocessor. A call that reads less is bound by the wait for a tile, unless its rows
# are short.
MIN_LOAD_BYTES = 128 * 1024
ROWS_PER_TEAM = 4
# What a tile takes of each column when the class axis is strided.
RUN_BYTES = 128
ACROSS_GROWTH = 2
# Without a gradient, longer rows are read sooner straight across, and so are several 32-bit inputs.
MAX_READ_COLUMNS, MAX_READ_COLUMN_BYTES = {1: 80, 2: 80, 3: 64}, 8
# A store to a part of a sector costs several whole ones. Runs that end in such should be longer.
SKEWED_RUN_BYTES = (512, 256)
# A tile that holds whole rows saves the gradient a second read, so it may be this much larger.
RESIDENT_GROWTH = 4
# Where operands disagree, only some have these short runs, so even they beat a second read: the
# bytes of a run and the growth of the tile, best first.
LOW_TILES = ((64, RESIDENT_GROWTH), (32, 2 * RESIDENT_GROWTH))
# A streamed tile is this much larger if it is written too.
WRITING_GROWTH = 2
# It must still leave room for this many blocks on a multiprocessor.
STREAMING_BLOCKS = 4
MIN_BLOCKS, SPLIT_BLOCKS = 3, 8


def choose(layout: RowLayout) -> Regime | None:
    """Return None where rows are better read directly, along or across."""
    if not layout.rows or not layout.length or len(layout.axes) > tiles.MAX_RANK:
        return None
    axes = [layout.columns, *layout.axes]
    for slot in layout.streams:
        fast = tiles.fast_axis(axes, slot)
        if fast and layout.length > 1 and layout.columns.strides[slot]:
            if axes[fast].length < tiles.MIN_SIDE:
                return None
            tiler = _Tiler(layout, fast - 1, layout.itemsize(slot))
            return tiler.short_across() if rows_across.suits(layout) else tiler.across()

    lead = layout.streams[0]
    has_bands = len(layout.axes) == 1 or layout.axes[0].length >= tiles.MIN_SIDE
    if not (has_bands and layout.is_adjacent(lead)):
        return None
    tiler = _Tiler(layout, 0, layout.itemsize(lead))
    return tiler.resident(1, 1) if _is_short(layout) else tiler.of_medium_rows()


def _is_short(layout: RowLayout) -> bool:
    itemsize, writes = layout.itemsize(layout.streams[0]), bool(layout.outputs)
    row_bytes = layout.length * itemsize
    problem = layout.builder.problem
    is_dear = itemsize == 8 or ((problem.weighs_columns or problem.has_dear_rows) and not writes)
    if is_dear and row_bytes < MAX_DEAR_ROW_BYTES:
        return True
    if not rows_direct.is_whole_vectors(layout):
        is_read = itemsize == 2 and not writes
        return row_bytes < (MAX_RAGGED_READ_BYTES if is_read else MAX_RAGGED_ROW_BYTES)
    # An odd number of vectors splits sectors between rows. 16-bit rows lose more by a tile.
    if itemsize == 4 and row_bytes > VECTOR_BYTES and row_bytes // VECTOR_BYTES % 2:
        return row_bytes < MAX_RAGGED_ROW_BYTES
    if writes and layout.length >= MIN_DIRECT_GRADIENT_LENGTH:
        return False
    return layout.length * layout.column_bytes < MIN_DIRECT_ROW_BYTES


class _Tiler:
    def __init__(self, layout: RowLayout, axis: int, itemsize: int) -> None:
        self.layout, self.builder, self.device = layout, layout.builder, layout.builder.device
        self.itemsize, self.rows = itemsize, layout.axes[axis]
        self.outer = [other for i, other in enumerate(layout.axes) if i != axis]
        self.is_skewed = any(map(layout.is_skewed, layout.outputs))

    def of_medium_rows(self) -> Regime | None:
        """A tile only for many rows, on which a team of lanes would waste much."""
        layout, row_bytes = self.layout, self.layout.length * self.itemsize
        load = layout.rows * layout.length * layout.column_bytes
        if load < MIN_LOAD_BYTES * self.device.multiprocessors:
            return None
        if self.itemsize == 8 and layout.outputs and row_bytes <= MAX_DOUBLE_GRADIENT_BYTES:
            return self.resident(1, 1)
        if row_bytes > MAX_SPREAD_ROW_BYTES or rows_direct.is_whole_vectors(layout):
            return None
        packs = layout.length // layout.width
        if len(self.builder.inputs) > 1 and packs >= MIN_TEAM_FILL * ceil_power_of_two(packs):
            return None
        tiled = self.resident(1, 1)
        lanes = tiled.threads[0] if tiled else 1
        conflicts = tiles.bank_conflicts(row_bytes, self.itemsize, lanes, self.itemsize)
        return tiled if conflicts <= MAX_CONFLICTS else None

    def short_across(self) -> Regime | None:
        """A tile only if it is small, and its runs are long."""
        layout = self.layout
        is_long = layout.length > MAX_READ_COLUMNS[layout.reads]
        if (is_long or layout.column_bytes > MAX_READ_COLUMN_BYTES) and not layout.outputs:
            return None
        for run_bytes in SKEWED_RUN_BYTES if self.is_skewed else ():
            tiled = self.resident(run_bytes // self.itemsize, RESIDENT_GROWTH)
            if tiled and overlaps(self.device, tiled.shared):
                return tiled
        height = RUN_BYTES // self.itemsize
        # Larger tiles leave fewer threads to wait for class weights.
        is_plain = not (self.is_skewed or self.builder.problem.weighs_columns)
        growth = RESIDENT_GROWTH if layout.outputs and is_plain else ACROSS_GROWTH
        tiled = self.resident(height, growth) if self.rows.length >= height else None
        return tiled if tiled and overlaps(self.device, tiled.shared) else None

    def across(self) -> Regime | None:
        lower = LOW_TILES if self.layout.outputs else ()
        for run_bytes, growth in ((RUN_BYTES, ACROSS_GROWTH), *lower):
            if tiled := self.resident(run_bytes // self.itemsize, growth):
                return tiled
        return self._streaming(RUN_BYTES // self.itemsize)

    def resident(self, least_height: int, most_growth: int) -> Regime | None:
        """The tallest tile of whole rows that fits, or None if it has under `least_height`."""
        layout, device = self.layout, self.device
        least_height = min(least_height, ceil_power_of_two(self.rows.length))
        row_bytes = layout.length * layout.column_bytes
        growth = min(ceil_power_of_two(ceil_div(least_height * row_bytes, TILE_BYTES)), most_growth)
        most = MAX_LONE_THREADS if self.is_skewed or growth > RESIDENT_GROWTH else MAX_THREADS
        threads = self.builder.threads(min(THREADS * growth, most))
        budget = min(TILE_BYTES * max(threads // THREADS, growth), device.shared_per_block)
        height = min(floor_power_of_two(budget // row_bytes), threads * ROWS_PER_TEAM)
        height = min(height, ceil_power_of_two(self.rows.length))
        if not self.builder.is_one_block:
            # With multiprocessors to spare, smaller tiles are done sooner.
            spread = floor_power_of_two(layout.rows // device.multiprocessors)
            height = min(height, max(spread, least_height, tiles.MIN_SIDE))
        while height >= least_height:
            for tiled in self._resident_tiles(threads, height, least_height):
                if tiled.shared <= min(2 * budget, device.shared_per_block):
                    return tiled
            height //= 2
        return None

    def _streaming(self, height: int) -> Regime | None:
        layout, device = self.layout, self.device
        growth = WRITING_GROWTH if layout.outputs else 1
        threads = min(THREADS * growth, device.max_threads)
        height = min(height, threads, ceil_power_of_two(self.rows.length))

        def bands() -> int:
            return ceil_div(self.rows.length, height) * count(self.outer)

        enough, most = MIN_BLOCKS * device.multiprocessors, most_parts(self.builder.problem)
        while height > tiles.MIN_SIDE and bands() * most < enough:
            height //= 2
        is_few = bands() < enough and not self.builder.is_one_block
        parts = ceil_div(SPLIT_BLOCKS * device.multiprocessors, bands()) if is_few else 1
        is_second_pass = bool(layout.outputs) and layout.may_take_two_passes
        budget = min(TILE_BYTES * growth, device.shared_per_multiprocessor // STREAMING_BLOCKS)
        width = floor_power_of_two(budget // (height * layout.column_bytes))
        while width:
            part_columns = width if is_second_pass else layout.part_columns(parts, width)
            tiled = self._regime(self._teams(threads, height, width), height, width, part_columns)
            if tiled.shared <= device.shared_per_block:
                return replace(tiled, is_second_pass=is_second_pass)
            width //= 2
        return None

    def _teams(self, threads: int, height: int, width: int) -> Teams:
        is_few = self.layout.rows < 2 * height * self.device.multiprocessors
        is_few = is_few or self.builder.is_one_block
        return tile_teams.share_out(self.device, threads, height, width, is_few=is_few)

    def _resident_tiles(self, threads: int, height: int, least_height: int) -> Iterator[Regime]:
        """Of about this height, best first."""
        length = self.layout.length
        teams = self._teams(threads, height, length)
        # Many rows on a single axis leave only the last tile short.
        if self.outer and not teams.is_few:
            fitted = tile_teams.fitted(self.device, teams, self.rows.length, self.itemsize)
            if fitted and 2 * fitted.height > least_height:
                yield self._regime(fitted, fitted.height, length, length)
        yield self._regime(teams, height, length, length)

    def _regime(self, teams: Teams, height: int, width: int, part_columns: int) -> Regime:
        layout, lanes = self.layout, teams.lanes
        shape = tiles.TileShape(
            self.rows,
            layout.columns,
            self.outer,
            height,
            width,
            teams.height,
            teams.number * lanes,
            lanes,
        )
        return regime(layout, shape, teams, part_columns)


def regime(
    layout: RowLayout,
    shape: tiles.TileShape,
    teams: Teams,
    part_columns: int,
    slab_rows: Axis | None = None,
) -> Regime:
    """With `slab_rows`, the rows of a tile are slabs."""
    tiling = tiles.lay_out(layout.builder, shape, layout.builder.inputs, layout.outputs)
    bands = [tiles.in_steps(shape.rows, shape.height), *shape.outer]
    width = layout.length if slab_rows else shape.width
    is_resident = width >= layout.length
    gap = shape.height // teams.rows
    slabs: Words = (divisor(slab_rows.length), slab_rows.strides, gap) if slab_rows else ()
    kind = "slabs" if slab_rows else "tiles" if is_resident else "streamed tiles"
    return Regime(
        name=f"rows, {kind}",
        skeleton=("rows_tiled", "RowsTiled"),
        access=tiling.access,
        geometry=[
            *(space(bands), shape.rows.strides, shape.rows.length, shape.height, width),
            tiling.words,
            slabs,
        ],
        groups=count(bands),
        groups_per_block=1,
        threads=(teams.lanes, teams.number),
        shared=tiling.nbytes,
        part_columns=part_columns,
        config={
            "kRank": len(bands),
            "kResident": is_resident,
            "kLanes": 0 if is_resident and teams.is_few and teams.lanes > 1 else teams.lanes,
            "kByRows": tiling.by_rows,
            "kLeaps": False,
            "kSlabs": slab_rows is not None,
            "kRowsPerTeam": teams.rows,
        },
    )
