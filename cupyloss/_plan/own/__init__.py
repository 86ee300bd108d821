"""The planners of the losses that have kernels of their own. Each takes any layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cupyloss._core.own.dice import DiceProblem
from cupyloss._core.own.lists import CtcProblem, MultilabelProblem
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Plan
from cupyloss._plan.own import ctc, dice, multilabel_margin


class Planner(NamedTuple):
    plan: Callable[[Builder], Plan]
    buffers: Callable[[Any], dict[str, int]]
    """The most bytes that any method needs in each sub-buffer, on any GPU."""


OWN: dict[type, Planner] = {
    CtcProblem: Planner(ctc.plan, ctc.buffers),
    DiceProblem: Planner(dice.plan, dice.buffers),
    MultilabelProblem: Planner(multilabel_margin.plan, lambda _: {}),
}
