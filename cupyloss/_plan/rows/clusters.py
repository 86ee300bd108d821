"""Decide how many blocks should hold a long row between them, so that it is read only once."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div
from cupyloss._plan.device import Device
from cupyloss._plan.rows.layout import RowLayout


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
        row_bytes < tuning.min_cluster_row_bytes
        or (row_bytes <= kept and rows >= device.multiprocessors)
        or layout.builder.is_one_block
        or not (layout.outputs and rows)
    ):
        return 1
    busy = tuning.saturating_share * device.multiprocessors

    def cost(size: int) -> float:
        part = row_bytes / size
        each = 2 * part + tuning.reread_cost * max(part - kept, 0)
        each += tuning.barrier_cost * size * layout.reads
        return each * max(ceil_div(rows, resident(device, size)), rows * size / busy)

    best = min((1 << bits for bits in range(device.cluster_blocks.bit_length())), key=cost)
    return best if cost(best) < 3 * rows * row_bytes / busy + tuning.launch_cost else 1
