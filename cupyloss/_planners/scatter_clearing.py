"""Plan the clearing of `getitem_backward`'s target by further blocks of the launches that sort."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._layout import ceil_div, round_up
from cupyloss._planners import scatter_assign
from cupyloss._planners.occupancy import resident_tasks
from cupyloss._planners.packing import MAX_BLOCKS, Words
from cupyloss._planners.scatter_builder import ScatterBuilder

BLOCK_BYTES = 8 * 1024


class Clearing(NamedTuple):
    """What one launch does of it."""

    blocks: int
    geometry: Words

    def describe(self, purpose: str) -> str:
        return f"{purpose}, and clear" if self.blocks else purpose


def share_out(
    builder: ScatterBuilder, launches: int, own_blocks: int, *, is_needed: bool
) -> list[Clearing]:
    """Share it among the next `launches`, or else add a launch for it."""
    problem, (begin, end) = builder.problem, builder.problem.target.extent
    share = round_up(ceil_div(end - begin, launches), BLOCK_BYTES)
    # A block starts on a vector, which may lie before the share.
    blocks = share // BLOCK_BYTES + 1
    is_dense = end - begin == problem.target.nbytes
    is_idle = own_blocks < resident_tasks(builder.device, builder.threads)
    if is_needed and not problem.accumulate:
        if is_dense and is_idle and own_blocks + blocks <= MAX_BLOCKS:
            return [
                Clearing(blocks, [own_blocks, BLOCK_BYTES, start, min(start + share, end)])
                for start in range(begin, begin + launches * share, share)
            ]
        scatter_assign.clear(builder)
    return [Clearing(0, [own_blocks, 0, 0, 0])] * launches
