"""Plan `getitem_backward` for an index along the fast axis, with a thread for each key."""

from __future__ import annotations

from cupyloss._getitem.problem import TARGET
from cupyloss._layout import ceil_div
from cupyloss._planners import scatter_sort
from cupyloss._planners.packing import divisor, index_type, operand, scalar_access
from cupyloss._planners.scatter_builder import ScatterBuilder

GROUPS = 8
MIN_COLUMNS_PER_MULTIPROCESSOR = 1
# One wave may have to sum all entries, so they are few: for each thread of a block, or each column.
ENTRIES_PER_THREAD, ENTRIES_PER_COLUMN = 8, 2
# With more entries to a key a thread's loop is long, and with more keys to an entry most are idle.
MAX_RATIO = 8


def pays(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    is_fast = abs(problem.cells[0].strides[0]) < abs(problem.columns[0].strides[TARGET])
    return is_fast and _suits_sizes(builder)


def _suits_sizes(builder: ScatterBuilder) -> bool:
    problem = builder.problem
    entries, keys = problem.entry_count, problem.key_count
    return (
        problem.width >= MIN_COLUMNS_PER_MULTIPROCESSOR * builder.device.multiprocessors
        and entries <= max(ENTRIES_PER_THREAD * builder.threads, ENTRIES_PER_COLUMN * problem.width)
        and max(entries, keys) <= MAX_RATIO * min(entries, keys)
    )


def buffer_sizes(builder: ScatterBuilder) -> dict[str, int]:
    """The most that `plan` reserves, besides the sort's buffers."""
    starts = builder.problem.key_count + 1 if _suits_sizes(builder) else 0
    return {"run starts": starts * builder.index_bytes}


def plan(builder: ScatterBuilder) -> None:
    problem, items = builder.problem, scatter_sort.plan(builder)
    starts = builder.reserve(*buffer_sizes(builder).popitem())
    builder.launch(
        "find where each key's run starts",
        ("scatter_across", "RunStarts"),
        [problem.entry_count, problem.key_count, items, starts],
        ceil_div(problem.key_count + 1, builder.threads),
    )
    layout, ranks = builder.layout(problem.columns)
    strips = ceil_div(problem.width, GROUPS)
    builder.launch(
        "sum each key's run",
        ("scatter_across", "ScatterAcross"),
        [layout, divisor(problem.key_count), strips, items, starts],
        ceil_div(problem.key_count * strips, builder.threads),
        is_lean=True,
        **ranks,
        Task=index_type(builder.device, problem.key_count * strips),
        Source=operand(problem.source.dtype, scalar_access(problem.source)),
        Target=operand(problem.target.dtype, scalar_access(problem.target)),
        kWidth=1,
        kGroups=GROUPS,
        kAccumulates=problem.accumulate,
    )
