"""Run a call for a caller that owns all the memory and the stream, and knows only addresses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from cupyloss._call.cache import PLANS, remember
from cupyloss._core.layout import Layout
from cupyloss._core.problem import Form, problem_type
from cupyloss._core.scatter import FIRST_INDEX, SCRATCH, ScatterProblem
from cupyloss._core.slots import WORKSPACE
from cupyloss._cpu.losses import CpuCall
from cupyloss._gpu.call import packing
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan import losses as planner
from cupyloss._plan.builder import numbers_format
from cupyloss._plan.launches import Plan
from cupyloss._plan.scatter import strategies as scatter_planner


class Loaded:
    """A plan on the current GPU. Its addresses come in the `order` of slots, the workspace last."""

    def __init__(
        self, runtime: Runtime, plan: Plan, order: Sequence[int], slots: int, numbers: str = ""
    ) -> None:
        self.workspace_nbytes, self.shares_workspace = plan.workspace.nbytes, plan.shares_workspace
        self._by_slot, self._pack = packing(order, slots, numbers)
        self._launch = runtime.load(plan)

    def launch(self, addresses: list[int], numbers: tuple[float, ...], stream: int) -> None:
        """The workspace must be aligned."""
        self._launch(self._pack(*self._by_slot(addresses), *numbers), stream)


class Prepared:
    """A loss whose layouts are all given, those of its results too. The caller keeps them apart."""

    def __init__(self, form: Form, layouts: Mapping[int, Layout], runtime: Runtime | None) -> None:
        self.problem = problem = problem_type(form.request.spec.functor)(form, layouts)
        problem.overlap = None
        if runtime is None:
            self.on_cpu = CpuCall(problem, tuple(layouts)).run
            return
        plan = planner.plan(problem, runtime.device(runtime.current_device()))
        order, slots = (*layouts, WORKSPACE), problem.spec.slot_count
        self.on_gpu = Loaded(runtime, plan, order, slots, numbers_format(problem))


def load_scatter(problem: ScatterProblem, order: Iterable[int], runtime: Runtime) -> Loaded:
    """No index is checked: one out of range adds to no cell."""
    plan = scatter_planner.plan(problem, runtime.device(runtime.current_device()))
    return Loaded(runtime, plan, (*order, SCRATCH), FIRST_INDEX + len(problem.indices))


def prepare(form: Form, layouts: Mapping[int, Layout], runtime: Runtime | None) -> Prepared:
    """On a GPU, the call is for the current device."""
    key = (Prepared, form, runtime, runtime and runtime.current_device(), *layouts.items())
    return PLANS.get(key) or remember(key, Prepared(form, layouts, runtime))
