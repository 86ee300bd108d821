"""Plan the launch that looks for an index of `getitem_backward` that is out of range."""

from __future__ import annotations

from cupyloss._getitem.problem import ScatterProblem
from cupyloss._layout import ceil_div
from cupyloss._plan import Device, Plan
from cupyloss._planners.scatter_builder import ScatterBuilder

DEPTH = 8


def plan(problem: ScatterProblem, device: Device) -> Plan:
    builder = ScatterBuilder(problem, device)
    keys, config = builder.keys
    builder.launch(
        "check the indices, while the host waits",
        ("scatter_check", "CheckIndices"),
        keys,
        ceil_div(problem.entry_count, builder.threads * DEPTH),
        **config,
        kDepth=DEPTH,
    )
    return builder.plan("check")
