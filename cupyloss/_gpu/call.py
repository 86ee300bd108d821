"""The end of every call on a GPU: pack the addresses, and launch."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from struct import Struct
from typing import Any, NamedTuple

from cupyloss._core.operands import Array
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.request import Structure, assembler
from cupyloss._core.workspace import ALIGNMENT, align
from cupyloss._gpu.launcher import Program
from cupyloss._gpu.private import owned_by_graph
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.launches import Plan


class Slots:
    """A call's kernels take an address for each of `count` slots, and then its `numbers`.

    The addresses come in the `order` of the call's arrays, and then that of the workspace, unless
    it is among those.
    """

    def __init__(
        self,
        count: int,
        numbers: str,
        order: Sequence[int],
        workspace: int,
        returned: Structure,
        rereads_inputs: bool = False,
    ) -> None:
        self.count = count
        self.workspace_place = order.index(workspace) if workspace in order else None
        self.order = order = order if workspace in order else (*order, workspace)
        self.by_slot = itemgetter(*map(order.index, sorted(order)))
        addresses = "".join("Q" if slot in order else "8x" for slot in range(count))
        self.pack = Struct(addresses + numbers).pack
        self.assemble, self.rereads_inputs = assembler(returned, order.index), rereads_inputs


class GpuCall(NamedTuple):
    """A plan that is loaded on a GPU. It holds no buffer."""

    runtime: Runtime
    program: Program
    slots: Slots
    overlap: OverlapCheck | None
    workspace_nbytes: int
    """From an aligned address on."""
    shares_workspace: bool

    @classmethod
    def of(
        cls, runtime: Runtime, plan: Plan, slots: Slots, overlap: OverlapCheck | None
    ) -> GpuCall:
        program, nbytes = runtime.load(plan), plan.workspace.nbytes
        return cls(runtime, program, slots, overlap, nbytes, plan.shares_workspace)

    def launch(self, addresses: list[int], numbers: tuple[float, ...], stream: int) -> None:
        """For a caller that owns all the memory and the stream."""
        slots = self.slots
        self.program(slots.pack(*slots.by_slot(addresses), *numbers), stream)

    def run(self, arrays: list[Array], numbers: tuple[float, ...] = ()) -> Any:
        """Launch on CuPy's arrays and its current stream, and return the results."""
        runtime, program, slots, overlap, nbytes, _ = self
        addresses = [array.data.ptr for array in arrays]
        if overlap:
            self._guard(overlap, arrays, addresses)
        if slots.workspace_place is not None:
            addresses[slots.workspace_place] = align(addresses[slots.workspace_place])
        elif nbytes:
            scratch = runtime.scratch(nbytes + ALIGNMENT - 1)
            addresses.append(align(scratch.ptr))
        else:
            addresses.append(0)
        stream = program(slots.pack(*slots.by_slot(addresses), *numbers))
        if stream.ptr and stream.is_capturing() and (owned := owned_by_graph(stream)) is not None:
            # A graph goes on writing to a result that the caller has no use for.
            owned.append(arrays)
        return slots.assemble(arrays)

    def _guard(self, overlap: OverlapCheck, arrays: list[Array], addresses: list[int]) -> None:
        """Do what a caller's own `out` or `workspace` needs."""
        order = self.slots.order
        overwritten = overlap(dict(zip(order, addresses)))  # noqa: B905 (the workspace is to come)
        for place in map(order.index, overwritten) if self.slots.rereads_inputs else ():
            arrays[place] = self.runtime.snapshot(arrays[place])
            addresses[place] = arrays[place].data.ptr
