"""Plan the multi-label margin loss."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div, count, merge_axes, sort_axes
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Plan, Skeleton
from cupyloss._plan.packing import space


def plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device
    *rows, columns = builder.axes(builder.arrays)
    rows = merge_axes(sort_axes(rows, problem.spec.streams), problem.spec.slot_count)
    threads = builder.threads()
    blocks = builder.blocks(ceil_div(count(rows) * device.wave, threads), sums=builder.sums)
    builder.launch(
        "compare each label with the other classes",
        Skeleton("own/multilabel_margin", "MultilabelMargin"),
        builder.scalar_access(*builder.arrays),
        {"rows": space(rows), "step": columns.strides, "columns": columns.length},
        blocks,
        (threads, 1),
        Index=device.index_type(count(rows), columns.length),
        kRank=len(rows),
    )
    builder.finish_sum(blocks)
    return builder.plan("a wave for each row", [columns, *rows])
