"""Plan a class axis between a short fast axis and others, with several whole slabs to a tile."""

from __future__ import annotations

from cupyloss._layout import (
    Axis,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
    round_up,
)
from cupyloss._planners import tiles
from cupyloss._planners.occupancy import overlaps
from cupyloss._planners.row_layout import Regime, RowLayout
from cupyloss._planners.rows_tiled import ROWS_PER_TEAM, THREADS, TILE_BYTES, regime
from cupyloss._planners.tile_teams import MIN_LANE_COLUMNS, Teams

# Where one slab takes more than an ordinary tile. Without a gradient, it saves no second read.
MAX_TILE_BYTES, MAX_READ_BYTES, MAX_THREADS = 100 * 1024, 48 * 1024, 512
# Beside a longer fast axis, an ordinary tile has runs that are long enough. The second is for slabs
# that it would have to cut into runs that end inside sectors.
MAX_SLAB_ROWS, MAX_RAGGED_SLAB_ROWS = 255, 511
# A team's lanes lie a slab's rows apart, so they may well share a bank of shared memory, which
# costs little up to this many.
MAX_CONFLICTS = 2
# That may leave a large tile few threads. Past this much for each, rows that go in pairs are done
# sooner straight across.
MAX_THREAD_BYTES = 600
# A block may grow by this factor to leave fewer teams idle. It costs as much as so many of them.
MAX_GROWTH, BLOCK_COST = 1.5, 8


def choose(layout: RowLayout) -> Regime | None:
    """Return None unless every operand's slabs are dense and small, and keep a block busy."""
    builder, device = layout.builder, layout.builder.device
    if builder.is_one_block or not 2 <= len(layout.axes) <= tiles.MAX_RANK or layout.length < 2:
        return None
    rows, slabs, *outer = layout.axes
    slab_bytes = rows.length * layout.length * layout.column_bytes
    is_dense = all(map(layout.is_dense, layout.streams))
    is_ragged = layout.is_skewed(layout.streams[0]) and slab_bytes > TILE_BYTES
    most_rows = MAX_RAGGED_SLAB_ROWS if is_ragged else MAX_SLAB_ROWS
    most_bytes = MAX_TILE_BYTES if layout.outputs else MAX_READ_BYTES
    if not is_dense or rows.length > most_rows or slab_bytes > most_bytes:
        return None

    threads = THREADS * ceil_power_of_two(ceil_div(slab_bytes, TILE_BYTES))
    threads = min(threads, MAX_THREADS, device.max_threads)
    # With multiprocessors to spare, smaller tiles are done sooner.
    spread = min(count([slabs, *outer]) // device.multiprocessors, slabs.length)
    most = max(min(TILE_BYTES // slab_bytes, spread), 1)
    is_few = spread <= most
    lanes = _lanes(layout, threads // (most * rows.length))
    fitting = TILE_BYTES // (THREADS * layout.length * layout.column_bytes)
    each = floor_power_of_two(min(fitting, spread * rows.length // threads, spread, ROWS_PER_TEAM))

    def teams_for(gap: int) -> int:
        return round_up(gap * rows.length, device.wave // lanes)

    # The teams take `gap` slabs at a time, which should fill their last wave.
    widest = max(int(MAX_GROWTH * threads) // rows.length, 1)
    widest = min(widest, spread // each if each > 1 else most)
    gap = min(range(1, widest + 1), key=lambda gap: (teams_for(gap) + BLOCK_COST) / gap)
    teams, height = teams_for(gap), gap * each

    elements = Axis(rows.length * layout.length, rows.strides)
    shape = tiles.TileShape(
        slabs, elements, outer, height, elements.length, height, teams * lanes, rows.length
    )
    tiled = regime(layout, shape, Teams(lanes, teams, each, is_few), layout.length, rows)
    fits = teams * lanes <= device.max_threads and overlaps(device, tiled.shared)
    is_starved = tiled.shared > MAX_THREAD_BYTES * teams * lanes
    return tiled if fits and not (is_starved and rows.length % 2 == 0) else None


def _lanes(layout: RowLayout, spare: int) -> int:
    """Of a team, where a tile has `spare` threads for each row."""
    size, wave = layout.itemsize(layout.streams[0]), layout.builder.device.wave
    lanes = min(
        ceil_power_of_two(spare), floor_power_of_two(layout.length // MIN_LANE_COLUMNS), wave
    )
    while tiles.bank_conflicts(size, layout.axes[0].length * size, lanes, size) > MAX_CONFLICTS:
        lanes //= 2
    return lanes
