"""Refuse results that share memory with other operands. Addresses change, so this is per call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cupyloss._core.layout import Layout
from cupyloss._core.replay import Sized

# Deciding overlap exactly is NP-complete. Views that people make take a handful of steps.
_MAX_WORK = 100_000


class OverlapCheck(Sized):
    """The pairs of operands that must be apart, prepared once for a plan."""

    def __init__(
        self,
        layouts: Mapping[int, Layout],
        names: Mapping[int, str],
        written: Collection[int],
        in_place: Collection[tuple[int, int]] = (),
    ) -> None:
        """`in_place` lists the (result, input) pairs that may be the very same array."""
        self._layouts, self._names = layouts, names
        extents = {slot: layout.extent for slot, layout in layouts.items() if layout.size}
        self._pairs = [
            (
                result,
                other,
                # The two extents meet when the addresses' difference lies between these.
                extents[other][0] - extents[result][1],
                extents[other][1] - extents[result][0],
                (result, other) in in_place and _same_cells(layouts[result], layouts[other]),
            )
            for result in written
            for other in extents
            if result in extents and (other not in written or other < result)
        ]

    def __call__(self, addresses: Sequence[int] | Mapping[int, int]) -> list[int]:
        """Raise `ValueError` on a harmful overlap. Return the inputs that are written in place."""
        overwritten = []
        for result, other, low, high, may_coincide in self._pairs:
            distance = addresses[result] - addresses[other]
            if distance == 0 and may_coincide:
                overwritten.append(other)
            elif low < distance < high and self._share_memory(result, other, addresses):
                raise ValueError(
                    f"{self._names[result]} overlaps {self._names[other]}: give it memory of its "
                    f"own (a result for each element may lie exactly over an input)"
                )
        return overwritten

    def on_host(self, arrays: Mapping[int, Any]) -> list[int]:
        """The same for NumPy arrays."""
        return self({slot: x.__array_interface__["data"][0] for slot, x in arrays.items()})

    def _share_memory(self, a: int, b: int, addresses: Sequence[int] | Mapping[int, int]) -> bool:
        try:
            first, second = (_stand_in(self._layouts[slot], addresses[slot]) for slot in (a, b))
            return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


def _same_cells(a: Layout, b: Layout) -> bool:
    return (
        a.shape == b.shape
        and a.dtype.itemsize == b.dtype.itemsize
        and a.broadcast_strides(a.shape) == b.broadcast_strides(b.shape)
    )


def _stand_in(layout: Layout, address: int) -> np.typing.NDArray[np.void]:
    """An array that lets NumPy reason about addresses, even a GPU's. It is never read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
