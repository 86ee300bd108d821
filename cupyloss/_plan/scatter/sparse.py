"""Plan a sparse gradient: sort the entries, number their distinct keys, and sum those rows."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, round_up
from cupyloss._core.scatter import ScatterProblem
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import Geometry
from cupyloss._plan.scatter import sort, sorted_sums
from cupyloss._plan.scatter.builder import ScatterBuilder, ScatterPlan

DEPTH = 4
RANGES = 2
"""For each multiprocessor. Each block adds up the counts of those before its own."""


def plan(problem: ScatterProblem, device: Device) -> ScatterPlan:
    """It has two stages, whose targets are the distinct keys and their sums.

    The sums are laid out as the first rows of the problem's own target.
    """
    builder, entries = ScatterBuilder(problem, device), problem.entry_count
    items = sort.plan(builder)
    share = ceil_div(entries, RANGES * device.multiprocessors)
    length = round_up(share, DEPTH * builder.threads)
    ranges = ceil_div(entries, length)
    numbered = builder.reserve("numbered entries", entries * builder.item_bytes)
    geometry: Geometry = {
        "entries": entries,
        "range": length,
        "key_count": problem.key_count,
        "items": items,
        "counts": builder.reserve("counts of keys", ranges * builder.index_bytes),
        "numbered": numbered,
    }
    skeleton = Skeleton("scatter/distinct", "DistinctKeys")
    for purpose, numbers in (("count the distinct keys", False), ("number them", True)):
        builder.launch(purpose, skeleton, geometry, ranges, kDepth=DEPTH, kNumbers=numbers)
    builder.end_stage()
    if problem.width:
        sorted_sums.sum_runs(builder, numbered, zeroes=False)
    return builder.plan("scatter, sparse")
