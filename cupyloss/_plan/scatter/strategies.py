"""Plan `getitem_backward`, and bound its workspace."""

from __future__ import annotations

from dataclasses import replace

from cupyloss._core.scatter import ScatterProblem
from cupyloss._core.workspace import Workspace
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Strategy, plan_with_first
from cupyloss._plan.scatter import (
    across,
    assign,
    atomics,
    buckets,
    check,
    dealt,
    local,
    pad,
    sorted_sums,
    table,
)
from cupyloss._plan.scatter.builder import ScatterBuilder, ScatterPlan

STRATEGIES: list[Strategy[ScatterBuilder, None]] = [
    Strategy("scatter, pad", pad.choose, pad.plan),
    Strategy("scatter, copy", assign.is_plain_copy, assign.copy),
    Strategy("scatter, local", local.choose, local.plan),
    Strategy("scatter, unique", lambda builder: builder.problem.has_unique_keys, assign.copy_rows),
    Strategy("scatter, table", table.choose, table.plan),
    Strategy("scatter, atomics", atomics.applies, atomics.plan),
    Strategy("scatter, dealt", dealt.choose, dealt.plan),
    Strategy("scatter, across", across.choose, across.plan),
    Strategy("scatter, buckets", buckets.choose, buckets.plan),
    Strategy("scatter, sorted", lambda _: True, sorted_sums.plan),
]


def plan(problem: ScatterProblem, device: Device, *, checks: bool = False) -> ScatterPlan:
    """With `checks` there are two stages, of which the first looks for an index out of range."""
    room = problem.room
    has_room = room is None or room >= workspace_bound(problem, device).caller_nbytes
    builder = ScatterBuilder(problem, device, has_room=has_room, checks=checks)
    planned = builder.plan(plan_with_first(STRATEGIES, builder)[0])
    if not checks or planned.cuts:
        return planned
    first = check.plan(problem, device).launches
    return replace(planned, launches=first + planned.launches, cuts=(len(first),))


def workspace_bound(problem: ScatterProblem, device: Device, *, least: bool = False) -> Workspace:
    """The `least` looks at sizes alone, and serves any layout, but not in every strategy."""
    if not problem.indices or not problem.width:
        return Workspace({})
    builder = ScatterBuilder(problem, device, has_room=not least)
    sizes = sorted_sums.buffer_sizes(builder)
    if across.choose(builder) or across.is_in_least_workspace(builder):
        sizes |= across.buffer_sizes(builder)
    bounds = [Workspace(sizes | atomics.buffer_sizes(builder))]
    if choice := buckets.choose(builder):
        bounds.append(Workspace(buckets.buffer_sizes(builder, choice)))
    if small := table.choose(builder):
        bounds.append(Workspace(small.parts.buffer_sizes(builder)))
    elif large := dealt.choose(builder):
        bounds.append(Workspace(dealt.buffer_sizes(builder, large)))
    return max(bounds, key=lambda bound: bound.nbytes)
