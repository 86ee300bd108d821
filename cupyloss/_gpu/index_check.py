"""Check indices that are on the GPU, at the cost of one short launch and a wait for it alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from struct import Struct
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._core.scatter import ScatterProblem
from cupyloss._gpu.launcher import Program
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.scatter import check as scatter_check


class CheckedCall:
    def __init__(
        self, runtime: Runtime, problem: ScatterProblem, run: Callable[[list[Array]], Array]
    ) -> None:
        self._runtime, self._problem, self._run = runtime, problem, run
        # The flag takes the workspace's slot, and the two before it stay empty.
        self._pack = Struct(f"16x{1 + len(problem.indices)}Q").pack

    @cached_property
    def _launch(self) -> Program:
        device = self._runtime.device(self._runtime.current_device())
        return self._runtime.load(scatter_check.plan(self._problem, device))

    def run(self, arrays: list[Array], _numbers: tuple[float, ...] = ()) -> Any:
        """Take what `GpuCall.run` takes, which ends with the index arrays."""
        problem, runtime = self._problem, self._runtime
        if runtime.is_capturing():
            return self._run(arrays)
        indices, flag = arrays[len(arrays) - len(problem.indices) :], runtime.flag()
        flag.lower()
        self._launch(self._pack(flag.address, *[index.data.ptr for index in indices]))
        flag.mark_launched()
        # A new result can be thrown away, so the GPU need not idle while the host looks.
        result = None if problem.has_out else self._run(arrays)
        if flag.is_raised():
            for which, index in enumerate(indices):
                problem.selection.check_values(which, runtime.download(index))
        return self._run(arrays) if problem.has_out else result
