"""Decide how many blocks should hold a long row between them, so that it is read only once.

Costs are in the bytes that one multiprocessor moves in the same time.
"""

from __future__ import annotations

from cupyloss._layout import ceil_div
from cupyloss._plan import Device
from cupyloss._planners.row_layout import RowLayout

# A cluster cannot span two groups of multiprocessors, which leaves some of each group unused.
# By size, the share that is used however a chip's 132 lie in groups of at most 18.
USABLE = {1: 1, 2: 1, 4: 0.88, 8: 0.79}
# This share of the multiprocessors is enough to keep memory busy.
SATURATING = 0.9
# What a block keeps of a row besides its shared memory: in registers, and in the L2 cache.
CACHED_BYTES = 64 * 1024
# The cost of a cluster's barriers for each of its blocks and inputs, and that of the launches
# which a split row adds.
BARRIER_COST, SPLIT_COST = 6 * 1024, 160 * 1024
# A block overlaps its second read with nothing, so each byte of that costs this much.
REREAD_COST = 1.2
MIN_ROW_BYTES = 128 * 1024


def resident(device: Device, size: int) -> int:
    """How many clusters run at once, if each of their blocks fills a multiprocessor."""
    return max(int(USABLE[size] * device.multiprocessors / size), 1)


def choose_size(layout: RowLayout) -> int:
    """Return 1 where a row is better left to one block, or split over launches."""
    builder, device, rows = layout.builder, layout.builder.device, layout.rows
    row_bytes, kept = layout.length * layout.column_bytes, device.shared_per_block + CACHED_BYTES
    is_easy = row_bytes < MIN_ROW_BYTES or (row_bytes <= kept and rows >= device.multiprocessors)
    if is_easy or builder.is_one_block or not layout.outputs or not rows:
        return 1
    busy = SATURATING * device.multiprocessors

    def cost(size: int) -> float:
        part = row_bytes / size
        each = 2 * part + REREAD_COST * max(part - kept, 0) + BARRIER_COST * size * layout.reads
        return each * max(ceil_div(rows, resident(device, size)), rows * size / busy)

    best = min((size for size in USABLE if size <= device.cluster_blocks), key=cost)
    return best if cost(best) < 3 * rows * row_bytes / busy + SPLIT_COST else 1
