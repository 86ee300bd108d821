"""Plan the launch that finishes the runs of equal keys that go on from one chunk to the next."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._layout import ceil_div, ceil_power_of_two, count
from cupyloss._planners.packing import divisor
from cupyloss._planners.scatter_builder import ScatterBuilder, Sides

# What a team reads of a row of sums, and its most lanes. The smaller a team, the more of them there
# are to share a hot key's run.
TEAM_BYTES, MAX_LANES = 128, 8
# Rows in flight for each lane. A run through more chunks than this counts as hot.
DEPTH = 8
# A block takes its hot runs one after another, so it has no more chunks than this.
MAX_BLOCK_CHUNKS = 32


def buffer_sizes(builder: ScatterBuilder, chunks: int, width: int) -> dict[str, int]:
    carries = 2 * chunks if chunks > 1 else 0
    return {
        "carried keys": carries * builder.key_bytes,
        "carried sums": carries * width * builder.problem.real.itemsize,
    }


def plan(builder: ScatterBuilder, sides: Sides, chunks: int, buffers: Sequence[int]) -> None:
    packed = sides.packed()
    packs, pack_bytes = count(packed.axes), packed.width * builder.problem.real.itemsize
    lanes = min(TEAM_BYTES // pack_bytes, ceil_power_of_two(packs), MAX_LANES)
    strips = ceil_div(packs, lanes)
    apart = ceil_div(chunks, min(builder.threads // lanes, MAX_BLOCK_CHUNKS))
    layout, ranks = sides.layout(packed.axes)
    builder.launch(
        "finish the runs that cross chunks",
        ("scatter_carries", "ScatterCarries"),
        [layout, divisor(strips), chunks, apart, buffers],
        strips * apart,
        lanes,
        builder.threads // builder.device.wave * lanes * pack_bytes,
        **ranks,
        Target=packed.config["Target"],
        kWidth=packed.width,
        kLanes=lanes,
        kDepth=DEPTH,
        kAccumulates=sides.accumulate,
    )
