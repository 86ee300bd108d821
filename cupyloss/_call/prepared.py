"""The one prepared call of a loss. It serves every array library, and any sizes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cupyloss._call.cache import PLANS, remember
from cupyloss._call.classes import BySize, Sizes
from cupyloss._call.library import Allocation, Kind, Library
from cupyloss._call.numbers import Numbers
from cupyloss._core.buffers import check_workspace
from cupyloss._core.layout import Layout
from cupyloss._core.operands import Array
from cupyloss._core.problem import Form, Problem, problem_type
from cupyloss._core.slots import WORKSPACE
from cupyloss._cpu.losses import CpuCall
from cupyloss._gpu.call import GpuCall, Slots
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan import losses as planner
from cupyloss._plan.builder import numbers_format


class Prepared(NamedTuple):
    """A call at one size. Its arrays are those that were given, and then the `fresh` results."""

    call: Any
    """A `GpuCall` or a `CpuCall`."""
    fresh: tuple[Allocation, ...]
    per_count: float

    def run(self, arrays: list[Array], numbers: Numbers) -> Any:
        """For NumPy and CuPy. A framework brings its own workspace and stream."""
        call, fresh, per_count = self
        for allocate, arguments in fresh:
            arrays.append(allocate(*arguments))
        return call.run(arrays, numbers.for_kernel(per_count))


class Calls:
    """Those of one form on arrays of the same kinds."""

    def __init__(self, form: Form, kinds: tuple[Kind, ...], library: Library) -> None:
        self.form, self.kinds, self.library = form, kinds, library
        self.prepared = BySize(self._prepare)
        self.problems = BySize(self.problem)
        """For the checks of labels and targets."""

    def problem(self, sizes: Sizes) -> Problem:
        spec = self.form.request.spec
        layouts = self.library.layouts(self.kinds, sizes, spec.names, spec.leader)
        problem = problem_type(spec.functor)(self.form, layouts)
        if WORKSPACE in layouts:
            check_workspace(layouts[WORKSPACE], workspace_nbytes(problem, self.library.runtime))
        if self.library.is_framework:
            problem.overlap = None
            for slot in problem.fresh:
                shape, _, dtype, _ = problem.layouts[slot]
                if slot in spec.values and len(shape) < len(problem.shape):
                    problem.layouts[slot] = Layout.dense(shape, dtype)
        return problem

    def _prepare(self, sizes: Sizes) -> Prepared:
        problem, (runtime, device, allocation, _) = self.problem(sizes), self.library
        order = tuple(kind[0] for kind in self.kinds)
        fresh: tuple[Allocation, ...] = ()
        if allocation:
            fresh = tuple(allocation(problem.layouts[slot]) for slot in problem.fresh)
            order, problem.fresh = order + problem.fresh, ()
        per_count = 1.0 / problem.count if problem.count else math.inf
        if runtime is None:
            return Prepared(CpuCall(problem, order), fresh, per_count)
        slots = Slots(
            problem.spec.slot_count,
            numbers_format(problem),
            order,
            WORKSPACE,
            problem.request.structure,
            problem.rereads_inputs,
        )
        with runtime.made_current(device):
            plan = planner.plan(problem, runtime.device(device))
            return Prepared(GpuCall.of(runtime, plan, slots, problem.overlap), fresh, per_count)


def calls_of(form: Form, kinds: tuple[Kind, ...], library: Library) -> Calls:
    key = (form, kinds, library)
    return PLANS.get(key) or remember(PLANS, key, Calls(form, kinds, library))


def workspace_nbytes(problem: Problem, runtime: Runtime | None) -> int:
    return planner.workspace_bound(problem).caller_nbytes if runtime else 0
