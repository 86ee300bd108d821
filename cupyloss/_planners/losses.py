"""Plan a loss, and bound the workspace of any plan for the same arguments."""

from __future__ import annotations

from math import prod

from cupyloss._plan import Device, Plan
from cupyloss._planners import elements, fold, row_layout, rows
from cupyloss._planners.builder import ARRIVALS_BYTES, MAX_TOTALS, TOTALS_BYTES, Builder
from cupyloss._problem import Problem
from cupyloss._spec import Role
from cupyloss._workspace import Workspace


def plan(problem: Problem, options: int, device: Device) -> Plan:
    builder = Builder(problem, options, device)
    return elements.plan(builder) if problem.axis is None else rows.plan(builder)


def workspace_bound(problem: Problem) -> Workspace:
    """This looks at the inputs alone, since a method, `wrt` or `out` may change the regime."""
    differentiable = problem.spec.slots_with(Role.PREDICTION, Role.TARGET)
    may_fold = any(map(problem.is_broadcast, differentiable))
    samples, real = prod(problem.loss_shape), problem.real.itemsize
    partials = min(fold.MAX_PARTS, prod(problem.shape)) * real if may_fold else 0
    states = arrivals = 0
    if problem.axis is not None:
        parts, record = row_layout.most_parts(problem), row_layout.record_bytes(problem)
        partials = max(partials, samples * parts * record if parts > 1 else 0)
        keeps_states = may_fold or row_layout.has_room_for_states(problem)
        states = row_layout.states_bytes(problem) if keeps_states else 0
        arrivals = ARRIVALS_BYTES if parts > 1 and problem.reduced else 0
    return Workspace(
        {
            "weight": real if problem.mean_by_weight else 0,
            "totals": min(samples, MAX_TOTALS) * TOTALS_BYTES if problem.reduced else 0,
            "partials": partials,
            "states": states,
            "arrivals": arrivals,
        }
    )
