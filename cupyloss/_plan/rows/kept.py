"""Plan the two passes under autograd, where the forward pass leaves each row's sums."""

from __future__ import annotations

from dataclasses import replace

from cupyloss._core.problem import Stage
from cupyloss._plan.rows import direct, records, teams
from cupyloss._plan.rows.layout import RowLayout, Walk


def applies(layout: RowLayout) -> bool:
    """Whether the rows are so long and many that a backward pass gains from not summing again."""
    problem = layout.builder.problem
    if problem.form.stage is Stage.ALONE or problem.may_fold or layout.width == 1:
        return False
    # A target's gradient may need further sums, and the forward pass cannot know that it is wanted.
    if layout.builder.differentiates_targets:
        return False
    # Both passes must number the rows alike, so the first input alone has to settle their order.
    is_ordered = not layout.builder.layouts[layout.inputs[0]].may_overlap_itself
    least = layout.tuning.kept_row_columns
    is_large = (
        layout.length >= least
        and layout.rows * layout.length >= least * layout.device.multiprocessors * 16
    )
    return is_ordered and is_large and not layout.builder.is_one_block


def plan(layout: RowLayout, _: bool) -> Walk:
    """Both passes get the walk that reads, so that the backward pass can merge its parts."""
    builder, problem, reading = layout.builder, layout.builder.problem, layout.without_outputs()
    builder.reserve("partials", records.sums_bytes(problem, records.most_parts(problem)))
    builder.reserve("states", records.states_bytes(problem))
    builder.reserve("priors", records.priors_bytes(problem))
    return replace(direct.plan(reading, teams.choose(reading)), stage=builder.share_workspace())
