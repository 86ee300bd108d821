"""Plan a copy of `getitem_backward` between two arrays that disagree on the fast axis."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._core.layout import (
    Axis,
    Layout,
    ceil_div,
    ceil_power_of_two,
    count,
    floor_power_of_two,
)
from cupyloss._core.scatter import SOURCE, TARGET
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import (
    operand,
    scalar_access,
    space,
)
from cupyloss._plan.scatter.builder import ScatterBuilder

# A tile's elements for each thread, and its side unless an array is shorter that way.
DEPTH, SIDE = 16, 64


def plan(
    builder: ScatterBuilder,
    purpose: str,
    along: Sequence[Axis],
    across: Sequence[Axis],
    source: Layout,
    target: Layout,
    starts: tuple[int, int],
    to: int = TARGET,
) -> None:
    """`along` is fast in the source, and `across` in the target. The two have one dtype."""
    lengths, itemsize = (count(along), count(across)), source.dtype.itemsize
    short, long = _tile(builder, min(lengths), itemsize)
    tile_along, tile_across = (short, long) if lengths[0] < lengths[1] else (long, short)
    tiles = [
        Axis(ceil_div(lengths[0], tile_along), (tile_along, 0)),
        Axis(ceil_div(lengths[1], tile_across), (0, tile_across)),
    ]
    builder.launch(
        purpose,
        Skeleton("scatter/transpose", "Transpose"),
        {"start": starts, "along": space(along), "across": space(across), "tiles": space(tiles)},
        count(tiles),
        # `Transpose::Tile`
        shared=tile_across * (tile_along * itemsize + max(itemsize, 4)),
        Index=builder.device.index_type(*lengths, count(tiles)),
        Source=operand(source.dtype, scalar_access(source)),
        Target=operand(target.dtype, scalar_access(target)),
        kFrom=SOURCE,
        kTo=to,
        kAlongRank=len(along),
        kAcrossRank=len(across),
        kAlong=tile_along,
        kAcross=tile_across,
    )


def _tile(builder: ScatterBuilder, shorter: int, itemsize: int) -> tuple[int, int]:
    """A tile's sides, the first for the `shorter` length. Neither exceeds a block's threads."""
    threads, room = builder.threads, builder.device.shared_per_block // 2
    depth = min(DEPTH, floor_power_of_two(room // (threads * itemsize)))
    side = min(ceil_power_of_two(shorter), SIDE, threads)
    return side, min(depth * threads // side, threads)
