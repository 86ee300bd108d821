"""The end of every call on a GPU: allocate, pack the addresses, and launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from struct import Struct
from typing import Any, NamedTuple

from cupyloss._core.layout import Layout
from cupyloss._core.operands import Array
from cupyloss._core.overlap import OverlapCheck
from cupyloss._core.request import Structure, assembler
from cupyloss._core.workspace import align
from cupyloss._gpu.lifetimes import owned_by_graph
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.launches import Plan


class Operands(NamedTuple):
    """A call's arrays, by slot. Its kernels take an address for each slot, and then its numbers."""

    slots: int
    numbers: str
    """Their format, for `struct`."""
    given: Sequence[int]
    fresh: Mapping[int, Layout]
    workspace: int
    returned: Structure
    overlap: OverlapCheck | None
    rereads_inputs: bool = False


def packing(
    order: Sequence[int], slots: int, numbers: str
) -> tuple[Callable[[list[int]], Any], Callable[..., bytes]]:
    """Return what sorts addresses that come in `order` by slot, and what packs them and numbers."""
    addresses = "".join("Q" if slot in order else "8x" for slot in range(slots))
    return itemgetter(*map(order.index, sorted(order))), Struct(addresses + numbers).pack


class GpuCall:
    """All that the calls with one set of layouts have in common."""

    def __init__(self, runtime: Runtime, plan: Plan, operands: Operands) -> None:
        self._runtime, self._operands, self._launch = runtime, operands, runtime.load(plan)
        self._overlap = operands.overlap
        self._allocators = list(map(runtime.allocator, operands.fresh.values()))
        self._scratch = 0 if operands.workspace in operands.given else plan.workspace.caller_nbytes

        order = [*operands.given, *operands.fresh, *[operands.workspace] * (self._scratch > 0)]
        self._assemble = assembler(operands.returned, order.index)
        self._by_slot, self._pack = packing(order, operands.slots, operands.numbers)

    def run(self, arrays: list[Array], numbers: tuple[float, ...] = ()) -> Any:
        """Take the arrays in the order of `Operands.given`, launch, and return the results."""
        for allocate in self._allocators:
            arrays.append(allocate())
        addresses = [array.data.ptr for array in arrays]
        if self._overlap:
            self._guard(self._overlap, arrays, addresses)
        if self._scratch:
            scratch = self._runtime.scratch(self._scratch)
            addresses.append(align(scratch.ptr))
        stream = self._launch(self._pack(*self._by_slot(addresses), *numbers))
        if (owned := owned_by_graph(stream)) is not None:
            # A graph goes on writing to a result that the caller has no use for.
            owned.append(arrays)
        return self._assemble(arrays)

    def _guard(self, overlap: OverlapCheck, arrays: list[Array], addresses: list[int]) -> None:
        """Do what a caller's own `out` or `workspace` needs."""
        given = self._operands.given
        overwritten = overlap(dict(zip(given, addresses)))  # noqa: B905 (fresh results follow)
        for place in map(given.index, overwritten) if self._operands.rereads_inputs else ():
            arrays[place] = self._runtime.snapshot(arrays[place])
            addresses[place] = arrays[place].data.ptr
        if self._operands.workspace in given:
            place = given.index(self._operands.workspace)
            addresses[place] = align(addresses[place])
