"""Plan rows that pass through tiles in shared memory, for the layouts that gain by it."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import (
    VECTOR_BYTES,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
)
from cupyloss._plan import tiles
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import in_steps, space
from cupyloss._plan.rows import across, records
from cupyloss._plan.rows.layout import RowLayout, Walk
from cupyloss._plan.rows.teams import peeled_slot

MAX_TEAM_ROWS, MIN_LANE_COLUMNS = 4, 4
# How much larger than usual a tile may be to give long runs, and to save the gradient a read.
RUN_GROWTH, RESIDENT_GROWTH = 2, 4

RAGGED_ROW_BYTES = (192, 512)
"""Shorter rows that are not whole vectors go through a tile. The second is for 16-bit reads."""
MEDIUM_ROW_BYTES = 704
"""Ragged rows up to this size go through a tile too, if they fall on different banks."""
COSTLY_ROW_BYTES = 640
"""Rows that are costly to merge gain from a tile's few lanes up to here."""
DOUBLE_ROW_BYTES = 4096
"""A gradient in float64 gains from a tile for rows up to this size."""
BUSY_BYTES = 128 * 1024
"""For each multiprocessor. A call that reads less is bound by the wait for a tile."""
TILED_READ_COLUMNS = (80, 80, 64)
"""Without a gradient, a longer slow axis is read sooner straight across."""
LOW_TILES = ((64, 4), (32, 8))
"""The bytes of a run and the growth of a tile that still beat a second read, best first."""
STREAMING_BLOCKS = (3, 8)
"""Blocks to a multiprocessor. With fewer than the first, rows are split to give the second."""


class Tile(NamedTuple):
    shape: tiles.TileShape
    tiling: tiles.Tiling
    parts: int = 1


def choose(layout: RowLayout) -> Tile | None:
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
            return tiler.for_slow_axis() if across.choose(layout) else tiler.for_mixed_layouts()

    lead = layout.streams[0]
    has_height = len(layout.axes) == 1 or layout.axes[0].length >= tiles.MIN_SIDE
    if not (has_height and layout.is_adjacent(lead)):
        return None
    tiler = _Tiler(layout, 0, layout.itemsize(lead))
    return tiler.resident(1, 1) if _is_short(layout) else tiler.for_medium_rows()


def plan(layout: RowLayout, tile: Tile) -> Walk:
    shape, tiling, parts = tile
    groups = [in_steps(shape.rows, shape.height), *shape.outer]
    is_resident, teams = shape.width >= layout.length, shape.threads // shape.lanes
    is_second_pass = bool(layout.outputs) and not is_resident and layout.may_take_two_passes
    # With few rows the lanes would change with the batch size, and each would be compiled.
    is_few = layout.rows < 2 * shape.height * layout.device.multiprocessors
    is_few = is_few or layout.builder.is_one_block
    return Walk(
        Skeleton("rows/tiled", "RowsTiled"),
        tiling.access,
        {
            "groups": space(groups),
            "row_stride": shape.rows.strides,
            "rows": shape.rows.length,
            "tile_rows": shape.height,
            "tile_columns": shape.width,
            "tile": tiling.geometry,
        },
        {
            "kRank": len(groups),
            "kResident": is_resident,
            "kLanes": 0 if is_resident and is_few and shape.lanes > 1 else shape.lanes,
            "kByRows": tiling.by_rows,
            "kRowsPerTeam": shape.room // teams,
        },
        groups=count(groups),
        threads=(shape.lanes, teams),
        shared=tiling.nbytes,
        part_columns=shape.width if is_second_pass else layout.part_columns(parts, shape.width),
        holds_rows=is_resident,
        is_second_pass=is_second_pass,
    )


def _is_short(layout: RowLayout) -> bool:
    """Whether contiguous rows are too short for a team to read them well."""
    itemsize, writes = layout.itemsize(layout.streams[0]), bool(layout.outputs)
    row_bytes, problem = layout.length * itemsize, layout.builder.problem
    is_costly = (problem.weighs_columns or problem.variant.has_costly_rows) and not writes
    if (is_costly or itemsize == 8) and row_bytes < COSTLY_ROW_BYTES:
        return True
    if peeled_slot(layout) is not None:
        return row_bytes < RAGGED_ROW_BYTES[itemsize == 2 and not writes]
    # An odd number of vectors splits sectors between rows. 16-bit rows lose more by a tile.
    if itemsize == 4 and row_bytes > VECTOR_BYTES and row_bytes // VECTOR_BYTES % 2:
        return row_bytes < RAGGED_ROW_BYTES[0]
    # A lane would have too little in flight, but a gradient soon costs more to pass through a tile.
    is_tiny = layout.length * layout.column_bytes < 2 * VECTOR_BYTES
    return is_tiny and not (writes and layout.length >= 2 * MIN_LANE_COLUMNS)


class _Tiler:
    def __init__(self, layout: RowLayout, axis: int, itemsize: int) -> None:
        self.layout, self.device, self.tuning = layout, layout.device, layout.tuning
        self.itemsize, self.rows = itemsize, layout.axes[axis]
        self.outer = [other for i, other in enumerate(layout.axes) if i != axis]
        self.splits_sectors = any(map(layout.splits_sectors, layout.outputs))
        self.line = self.tuning.line_bytes // itemsize

    def for_medium_rows(self) -> Tile | None:
        """A tile only for many ragged rows, on which a team of lanes would waste much."""
        layout, tuning, row_bytes = self.layout, self.tuning, self.layout.length * self.itemsize
        load = layout.rows * layout.length * layout.column_bytes
        if load < BUSY_BYTES * self.device.multiprocessors:
            return None
        if self.itemsize == 8 and layout.outputs and row_bytes <= DOUBLE_ROW_BYTES:
            return self.resident(1, 1)
        packs = layout.length // layout.width
        fills_team = len(layout.inputs) > 1 and packs >= 0.8 * ceil_power_of_two(packs)
        if row_bytes > MEDIUM_ROW_BYTES or fills_team or peeled_slot(layout) is None:
            return None
        tile, size = self.resident(1, 1), self.itemsize
        lanes = tile.shape.lanes if tile else 1
        conflicts = tiles.bank_conflicts(tuning.shared_banks, row_bytes, size, lanes, size)
        return tile if conflicts <= 2 else None

    def for_slow_axis(self) -> Tile | None:
        """A tile only if its runs are long, and it leaves room for another to load meanwhile."""
        layout = self.layout
        is_long = layout.length > layout.tuned(TILED_READ_COLUMNS)
        if self.rows.length < self.line or (
            not layout.outputs and (is_long or layout.column_bytes > 8)
        ):
            return None
        # Runs that end inside sectors should be longer.
        choices = [(lines * self.line, RESIDENT_GROWTH) for lines in (4, 2) if self.splits_sectors]
        # Larger tiles leave fewer threads to wait for class weights.
        is_plain = not (self.splits_sectors or layout.builder.problem.weighs_columns)
        choices.append((self.line, RESIDENT_GROWTH if layout.outputs and is_plain else RUN_GROWTH))
        found = filter(None, (self.resident(*choice) for choice in choices))
        half = self.device.shared_per_multiprocessor // 2
        return next((tile for tile in found if tile.tiling.nbytes <= half), None)

    def for_mixed_layouts(self) -> Tile | None:
        # Only some operands have the short runs of a low tile.
        low = LOW_TILES if self.layout.outputs else ()
        for run_bytes, growth in ((self.tuning.line_bytes, RUN_GROWTH), *low):
            if tile := self.resident(run_bytes // self.itemsize, growth):
                return tile
        return self._streamed()

    def resident(self, least_height: int, most_growth: int) -> Tile | None:
        """The tallest tile of whole rows that fits, or None if it has under `least_height`."""
        layout, device, usual = self.layout, self.device, self.tuning.row_tile_bytes
        least_height = min(least_height, ceil_power_of_two(self.rows.length))
        row_bytes, small = layout.length * layout.column_bytes, self.tuning.small_block_threads
        growth = min(ceil_power_of_two(ceil_div(least_height * row_bytes, usual)), most_growth)
        # A tile that has a multiprocessor nearly to itself needs more threads.
        most = 4 if self.splits_sectors or growth > RESIDENT_GROWTH else 2
        threads = layout.builder.threads(small * min(growth, most))
        budget = min(usual * max(threads // small, growth), device.shared_per_block)
        height = min(floor_power_of_two(budget // row_bytes), threads * MAX_TEAM_ROWS)
        height = min(height, ceil_power_of_two(self.rows.length))
        if not layout.builder.is_one_block:
            # With multiprocessors to spare, smaller tiles are done sooner.
            even_share = floor_power_of_two(layout.rows // device.multiprocessors)
            height = min(height, max(even_share, least_height, tiles.MIN_SIDE))
        while height >= least_height:
            tile = self._tile(threads, height, layout.length)
            if tile.tiling.nbytes <= min(2 * budget, device.shared_per_block):
                return tile
            height //= 2
        return None

    def _streamed(self) -> Tile | None:
        """A tile that moves along rows too long for it to hold."""
        layout, device, growth = self.layout, self.device, 1 + bool(self.layout.outputs)
        fewest, enough = (n * device.multiprocessors for n in STREAMING_BLOCKS)
        threads = min(self.tuning.small_block_threads * growth, device.max_threads)
        height = min(self.line, threads, ceil_power_of_two(self.rows.length))

        def groups() -> int:
            return ceil_div(self.rows.length, height) * count(self.outer)

        most_parts = records.most_parts(layout.builder.problem)
        while height > tiles.MIN_SIDE and groups() * most_parts < fewest:
            height //= 2
        parts = ceil_div(enough, groups()) if groups() < fewest else 1
        budget = min(self.tuning.row_tile_bytes * growth, device.shared_per_multiprocessor // 4)
        width = floor_power_of_two(budget // (height * layout.column_bytes))
        while width:
            if (
                tile := self._tile(threads, height, width)
            ).tiling.nbytes <= device.shared_per_block:
                return tile._replace(parts=parts)
            width //= 2
        return None

    def _tile(self, threads: int, height: int, width: int) -> Tile:
        layout, wave = self.layout, self.device.wave
        lanes = min(threads // height, wave, floor_power_of_two(width // MIN_LANE_COLUMNS)) or 1
        teams = max(min(threads // lanes, height), wave // lanes)
        room = teams * ceil_div(height, teams)
        axes = (self.rows, layout.columns, self.outer)
        shape = tiles.TileShape(*axes, height, width, room, teams * lanes, lanes)
        return Tile(shape, tiles.lay_out(layout.builder, shape, layout.inputs, layout.outputs))
