"""Plan an elementwise loss."""

from __future__ import annotations

from cupyloss._plan.builder import Builder
from cupyloss._plan.elements import packs, patches, tiled
from cupyloss._plan.elements.layout import ElementLayout
from cupyloss._plan.launches import Plan, Strategy, plan_with_first
from cupyloss._plan.stages import fold, weights

STRATEGIES: list[Strategy[ElementLayout, None]] = [
    Strategy("elements, patches", patches.choose, patches.plan),
    Strategy("elements, tiled", ElementLayout.find_plane, tiled.plan),
    Strategy("elements, packs", packs.choose, packs.plan),
]


def plan(builder: Builder) -> Plan:
    layout, name = ElementLayout(builder), "fold"
    if builder.problem.mean_by_weight:
        weights.plan(builder)
    if layout.written or builder.sums:
        name, _ = plan_with_first(STRATEGIES, layout)
    for slot in builder.problem.folded:
        fold.plan_elements(builder, slot, layout.read)
    return builder.plan(name, layout.axes)
