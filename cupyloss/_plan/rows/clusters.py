"""Decide how many blocks should hold a long row between them, so that it is read only once."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div
from cupyloss._plan.device import Device
from cupyloss._plan.rows.layout import RowLayout

MIN_CLUSTER_ROW_BYTES = 128 * 1024
"""A shorter row is left to one block."""
SATURATING_SHARE = 0.9
"""This share of the multiprocessors is enough to keep memory busy."""

# A cost is the bytes that a multiprocessor moves in the same time.
BARRIER_COST = 6 * 1024
"""Of a cluster's barriers, for each of its blocks and inputs."""
LAUNCH_COST = 160 * 1024
"""Of the launches that a split row adds."""
REREAD_COST = 1.2
"""Of each byte that a block reads again, which overlaps with nothing."""


def resident(device: Device, size: int) -> int:
    """How many clusters run at once, if each of their blocks fills a multiprocessor."""
    share = device.tuning.cluster_shares[size.bit_length() - 1]
    return max(int(share * device.multiprocessors / size), 1)


def choose_size(layout: RowLayout) -> int:
    """Return 1 where a row is better left to one block, or split over launches."""
    device, tuning, rows = layout.device, layout.tuning, layout.rows
    row_bytes = layout.length * layout.column_bytes
    kept = device.shared_per_block + tuning.cached_bytes
    if (
        row_bytes < MIN_CLUSTER_ROW_BYTES
        or (row_bytes <= kept and rows >= device.multiprocessors)
        or layout.builder.is_one_block
        or not (layout.outputs and rows)
    ):
        return 1
    busy = SATURATING_SHARE * device.multiprocessors

    def cost(size: int) -> float:
        part = row_bytes / size
        each = 2 * part + REREAD_COST * max(part - kept, 0)
        each += BARRIER_COST * size * layout.reads
        return each * max(ceil_div(rows, resident(device, size)), rows * size / busy)

    best = min((1 << bits for bits in range(device.cluster_blocks.bit_length())), key=cost)
    return best if cost(best) < 3 * rows * row_bytes / busy + LAUNCH_COST else 1
