"""Plan the launch that finishes the runs of equal keys that go on from one chunk to the next."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._core.layout import ceil_div, ceil_power_of_two, count
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import (
    divisor,
)
from cupyloss._plan.scatter.builder import ScatterBuilder, Sides

# A team reads a cache line of a row of sums. The smaller it is, the more share a hot key's run.
MAX_LANES = 8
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
    lanes = min(builder.tuning.line_bytes // pack_bytes, ceil_power_of_two(packs), MAX_LANES)
    strips = ceil_div(packs, lanes)
    apart = ceil_div(chunks, min(builder.threads // lanes, MAX_BLOCK_CHUNKS))
    layout, ranks = sides.layout(packed.axes)
    builder.launch(
        "finish the runs that cross chunks",
        Skeleton("scatter/carries", "ScatterCarries"),
        {
            "layout": layout,
            "strips": divisor(strips),
            "chunks": chunks,
            "apart": apart,
            "keys": buffers[0],
            "sums": buffers[1],
        },
        strips * apart,
        lanes=lanes,
        shared=builder.threads // builder.device.wave * lanes * pack_bytes,
        **ranks,
        Target=packed.config["Target"],
        kWidth=packed.width,
        kLanes=lanes,
        kDepth=DEPTH,
        kAccumulates=sides.accumulate,
    )
