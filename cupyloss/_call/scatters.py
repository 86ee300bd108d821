"""The one prepared call of `getitem_backward`. It serves every array library, and any sizes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, cast

from cupyloss._call.cache import PLANS, remember
from cupyloss._call.classes import BySize, Sizes
from cupyloss._call.library import Allocation, Kind, Library
from cupyloss._core.buffers import check_workspace
from cupyloss._core.operands import Array
from cupyloss._core.scatter import FIRST_INDEX, SCRATCH, SOURCE, TARGET, ScatterProblem, name_of
from cupyloss._core.selection import Item, with_numbers
from cupyloss._gpu.call import GpuCall, Slots
from cupyloss._gpu.launcher import Program, Step
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.scatter import strategies as planner

Form = tuple[tuple[Item, ...], int, bool, bool, bool]
"""The index without its numbers, the target's rank, `accumulate`, `deterministic`, and whether
the GPU is to check the index arrays."""


class Prepared(NamedTuple):
    call: GpuCall
    result: Allocation | None
    """Unless the caller gave one."""


class Checked(NamedTuple):
    """A program whose first stage looks at the indices. The host waits for that stage alone."""

    runtime: Runtime
    check: Program
    rest: Program
    has_out: bool

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.check.steps + self.rest.steps

    def __call__(self, packed: bytes) -> Any:
        runtime, check, rest, has_out = self
        flag = runtime.flag()
        flag.lower()
        with_flag = bytearray(packed)
        struct.pack_into("Q", with_flag, 8 * TARGET, flag.address)
        check(bytes(with_flag))
        flag.mark_launched()
        # A new result can be thrown away, so the GPU need not idle while the host looks.
        stream = None if has_out else rest(packed)
        if flag.is_raised():
            raise IndexError("index is out of range")
        return rest(packed) if has_out else stream


def raise_bad_index(
    error: IndexError, problem: ScatterProblem, indices: Sequence[Array], runtime: Runtime
) -> NoReturn:
    """The GPU tells only that some index is out of range. Say which."""
    try:
        for which, index in enumerate(indices):
            problem.selection.check_values(which, runtime.download(index))
    except IndexError as precise:
        raise precise from None
    raise error


class Scatters:
    """Those of one form on arrays of the same kinds.

    Their sizes are the target's shape, the numbers of the index, and then those of the arrays.
    """

    def __init__(self, form: Form, kinds: tuple[Kind, ...], library: Library) -> None:
        self.form, self.kinds, self.library = form, kinds, library
        self.prepared, self.problems = BySize(self._prepare), BySize(self.problem)

    def problem(self, sizes: Sizes) -> ScatterProblem:
        (pattern, _, accumulate, deterministic, _), runtime = self.form, self.library.runtime
        names = {kind[0]: name_of(kind[0]) for kind in self.kinds}
        layouts = self.library.layouts(self.kinds, sizes[2:], names, name_of(SOURCE))
        shape, index = tuple(sizes[0]), with_numbers(pattern, sizes[1])
        problem = ScatterProblem(shape, index, accumulate, deterministic, layouts)
        if SCRATCH in layouts:
            least = workspace_nbytes(problem, runtime, least=True)
            check_workspace(layouts[SCRATCH], workspace_nbytes(problem, runtime), least)
        return problem

    def _prepare(self, sizes: Sizes) -> Prepared:
        problem, (runtime, device_id, allocation, _) = self.problem(sizes), self.library
        assert runtime and allocation
        order = [kind[0] for kind in self.kinds] + [TARGET] * (not problem.has_out)
        slots = Slots(FIRST_INDEX + len(problem.indices), "", order, SCRATCH, TARGET)
        device, checks = runtime.device(device_id), self.form[-1] and problem.entry_count > 0
        plan = planner.plan(problem, device, checks=checks)
        with runtime.made_current(device_id):
            call = GpuCall.of(runtime, plan, slots, problem.overlap)
            if checks:
                check, rest = map(runtime.load, plan.stages())
                checked = Checked(runtime, check, rest, problem.has_out)
                call = call._replace(program=cast("Program", checked))
        return Prepared(call, None if problem.has_out else allocation(problem.target))


def scatters_of(form: Form, kinds: tuple[Kind, ...], library: Library) -> Scatters:
    key = (form, kinds, library)
    return PLANS.get(key) or remember(PLANS, key, Scatters(form, kinds, library))


def workspace_nbytes(
    problem: ScatterProblem, runtime: Runtime | None, *, least: bool = False
) -> int:
    if runtime is None:
        return 0
    device = runtime.device(runtime.current_device())
    return planner.workspace_bound(problem, device, least=least).caller_nbytes
