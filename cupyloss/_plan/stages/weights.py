"""Plan the launches that find the divisor of a mean from the labels."""

from __future__ import annotations

from cupyloss._core.layout import axes_of, ceil_div, count, merge_axes, sort_axes
from cupyloss._core.slots import CLASS_WEIGHT, LABELS
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Skeleton
from cupyloss._plan.packing import space

DEPTH = 8


def plan(builder: Builder) -> None:
    device, labels, weight = (
        builder.device,
        builder.layouts[LABELS],
        builder.layouts.get(CLASS_WEIGHT),
    )
    axes = merge_axes(sort_axes(axes_of(labels.shape, [labels.strides]), [0]), 1)
    # One block needs no second launch, which is worth a second batch.
    is_few = count(axes) <= 2 * DEPTH * device.max_threads
    threads = device.max_threads if is_few else device.block()
    tasks = 1 if is_few else ceil_div(count(axes), threads * DEPTH)
    blocks = builder.blocks(tasks, sums=True, per_multiprocessor=builder.tuning.element_blocks[1])
    builder.reserve("weight", builder.problem.real.itemsize)
    builder.launch(
        "sum the labels' weights",
        Skeleton("stages/weights", "LabelWeights"),
        builder.scalar_access(LABELS, CLASS_WEIGHT),
        {
            "labels": builder.labels,
            "weight_step": weight.strides[0] if weight else 0,
            "rows": space(axes),
        },
        blocks,
        (threads, 1),
        has_functor=False,
        Index=device.index_type(count(axes)),
        kRank=len(axes),
        kDepth=DEPTH,
        kIgnores=builder.problem.ignore_index is not None,
    )
    builder.finish_sum(blocks, of_weights=True)
