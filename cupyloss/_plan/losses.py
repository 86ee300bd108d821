"""Plan a loss, and bound the workspace of any plan for the same arguments."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from cupyloss._core.functor import Functor, Own
from cupyloss._core.problem import Problem
from cupyloss._core.workspace import Workspace
from cupyloss._plan.builder import ARRIVALS_BYTES, MAX_TOTALS, TOTALS_BYTES, Builder
from cupyloss._plan.device import Device
from cupyloss._plan.elements import strategies as elements
from cupyloss._plan.launches import Plan
from cupyloss._plan.rows import records
from cupyloss._plan.rows import strategies as rows
from cupyloss._plan.stages import fold


def plan(problem: Problem, device: Device) -> Plan:
    return _family(problem.functor).plan(Builder(problem, device))


def workspace_bound(problem: Problem) -> Workspace:
    """This looks at the inputs alone, since a method, `wrt` or `out` may change the strategy."""
    totals = MAX_TOTALS * TOTALS_BYTES if problem.reduced else 0
    return Workspace({"totals": totals, **_family(problem.functor).buffers(problem)})


class _Skeletons(NamedTuple):
    plan: Callable[[Builder], Plan]
    buffers: Callable[[Problem], dict[str, int]]


def _family(functor: Functor) -> Own | _Skeletons:
    return functor.own or _Skeletons((rows if functor.reduces_rows else elements).plan, _buffers)


def _buffers(problem: Problem) -> dict[str, int]:
    samples, real = prod(problem.loss_shape), problem.real.itemsize
    sizes = {
        "weight": real if problem.mean_by_weight else 0,
        "totals": min(samples, MAX_TOTALS) * TOTALS_BYTES if problem.reduced else 0,
        "partials": min(fold.MAX_PARTS, prod(problem.shape)) * real if problem.may_fold else 0,
    }
    if problem.functor.reduces_rows:
        if (parts := records.most_parts(problem)) > 1:
            sizes["partials"] = max(sizes["partials"], records.sums_bytes(problem, parts))
            sizes["arrivals"] = ARRIVALS_BYTES if problem.reduced else 0
        if problem.may_fold or records.has_room_for_states(problem):
            sizes["states"] = records.states_bytes(problem)
        sizes["priors"] = records.priors_bytes(problem)
    return sizes
