"""Run a loss for a caller that owns all the memory and the stream, and knows only addresses."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from struct import Struct

from cupyloss._call.cache import PLANS, remember
from cupyloss._core.layout import Layout
from cupyloss._core.problem import Form, problem_type
from cupyloss._core.slots import WORKSPACE
from cupyloss._cpu.losses import CpuCall
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan import losses as planner
from cupyloss._plan.builder import numbers_format


class Prepared:
    """A call whose layouts are all given, those of its results too. The caller keeps them apart."""

    def __init__(self, form: Form, layouts: Mapping[int, Layout], runtime: Runtime | None) -> None:
        self.problem = problem = problem_type(form.request.spec.functor)(form, layouts)
        problem.overlap = None
        self.workspace_nbytes, self.shares_workspace = 0, False
        if runtime is None:
            self.on_cpu = CpuCall(problem, tuple(layouts)).run
            return
        plan = planner.plan(problem, runtime.device(runtime.current_device()))
        self.workspace_nbytes, self.shares_workspace = plan.workspace.nbytes, plan.shares_workspace
        order = [*layouts, WORKSPACE]
        addresses = "".join("Q" if s in order else "8x" for s in range(problem.spec.slot_count))
        self._by_slot = itemgetter(*map(order.index, sorted(order)))
        self._pack, self._launch = (
            Struct(addresses + numbers_format(problem)).pack,
            runtime.load(plan),
        )

    def launch(self, addresses: list[int], numbers: tuple[float, ...], stream: int) -> None:
        """Take the addresses in the order of the layouts, and then an aligned workspace's."""
        self._launch(self._pack(*self._by_slot(addresses), *numbers), stream)


def prepare(form: Form, layouts: Mapping[int, Layout], runtime: Runtime | None) -> Prepared:
    """On a GPU, the call is for the current device."""
    key = (Prepared, form, runtime, runtime and runtime.current_device(), *layouts.items())
    return PLANS.get(key) or remember(key, Prepared(form, layouts, runtime))
