"""Plan `getitem_backward` of narrow rows into a table that fits shared memory."""

from __future__ import annotations

from typing import NamedTuple

from cupyloss._core.layout import VECTOR_BYTES, ceil_div, ceil_power_of_two, round_up
from cupyloss._plan.device import STATIC_SHARED
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.scatter import parts
from cupyloss._plan.scatter.builder import ScatterBuilder

WIDTH = 8
"""Beyond it, one pass of a sort is quicker."""
REGISTERS, MAX_DEPTH = 24, 8
"""Those that hold a thread's entries of a round, and the most entries."""
TOTAL_WORDS = 16
"""The registers for the running totals of a thread's cells."""
FLOAT_ROUNDS = 32
"""Where the totals have no room to be doubles, a block's rounds are too few for them to drift."""


class Table(NamedTuple):
    parts: parts.Parts
    threads: int
    depth: int
    shared: int
    own_cells: int
    has_double_totals: bool


def choose(builder: ScatterBuilder) -> Table | None:
    problem, device = builder.problem, builder.device
    if not parts.is_narrow(builder, WIDTH):
        return None
    cells, words = problem.key_count * problem.width, problem.real.itemsize // 4
    shared = round_up(problem.key_count * parts.key_bytes(builder), VECTOR_BYTES)
    threads = min(parts.THREADS, device.max_threads)
    if 2 * cells > TOTAL_WORDS * threads or shared > device.spare_shared(threads):
        threads = device.max_threads
    if shared > device.shared_per_block or cells * words > TOTAL_WORDS * threads:
        return None
    own_cells = int(ceil_power_of_two(ceil_div(cells, threads)))
    has_double_totals = 2 * own_cells <= TOTAL_WORDS
    depth = min(max(REGISTERS // (1 + int(problem.width) * words), 1), MAX_DEPTH)
    rounds = ceil_div(problem.entry_count, depth * threads)
    fitting = device.shared_per_multiprocessor // (shared + STATIC_SHARED) * device.multiprocessors
    blocks = min(rounds, device.resident_tasks(threads), fitting)
    if not has_double_totals:
        blocks *= ceil_div(rounds, FLOAT_ROUNDS * blocks)
    own_parts = parts.Parts(problem.key_count, blocks)
    return Table(own_parts, threads, depth, shared, own_cells, has_double_totals)


def plan(builder: ScatterBuilder, table: Table) -> None:
    (keys, of_keys), (layout, of_rows) = builder.keys(checking=True), parts.source_rows(builder)
    builder.launch(
        "each block sums some entries in fixed point",
        Skeleton("scatter/table", "TableSums"),
        {
            "keys": keys,
            "layout": layout,
            "parts": table.parts.reserve(builder),
        },
        table.parts.tables,
        threads=table.threads,
        shared=table.shared,
        is_lean=True,
        **of_keys | of_rows,
        Total="double" if table.has_double_totals else "float",
        kOwnCells=table.own_cells,
        kDepth=table.depth,
    )
    builder.end_check()
    parts.clear_the_rest(builder)
    table.parts.merge(builder)
