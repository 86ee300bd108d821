"""Plan the launch that looks for an index of `getitem_backward` that is out of range."""

from __future__ import annotations

from cupyloss._core.layout import ceil_div
from cupyloss._core.scatter import ScatterProblem
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Plan, Skeleton
from cupyloss._plan.scatter.builder import ScatterBuilder

DEPTH = 8


def plan(problem: ScatterProblem, device: Device) -> Plan:
    builder = ScatterBuilder(problem, device, checks=True)
    keys, config = builder.keys(checking=True)
    builder.launch(
        "check the indices, while the host waits",
        Skeleton("scatter/check", "CheckIndices"),
        keys,
        ceil_div(problem.entry_count, builder.threads * DEPTH),
        **config,
        kDepth=DEPTH,
    )
    return builder.plan("check")
