"""The tasks of the graph of `getitem_backward`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cupyloss._call.getitem import Call, evaluate
from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._core.operands import Array
from cupyloss._core.selection import Selection
from cupyloss._dask.chunks import on_host


@dataclass(frozen=True)
class Window:
    """One chunk of the result."""

    cells: tuple[range, ...]
    selected: dict[int, range]
    """Those of its cells that slices and integers select, by axis."""

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.cells))


@dataclass(frozen=True)
class Windows:
    """Makes the window of a task, whose first arguments are its bounds along each axis."""

    rank: int
    selected: dict[int, range]

    def of(self, arguments: Sequence[Array]) -> Window:
        bounds = [pair.tolist() for pair in arguments[: self.rank]]
        selected = {axis: within(cells, *bounds[axis]) for axis, cells in self.selected.items()}
        return Window(tuple(range(*pair) for pair in bounds), selected)


def within(ascending: range, low: int, high: int) -> range:
    return ascending[bisect_left(ascending, low) : bisect_left(ascending, high)]


def zeros(windows: Windows, like: Array, *bounds: NDArray) -> Array:
    return np.zeros_like(like, order="C", shape=windows.of(bounds).shape)


def scatter(
    windows: Windows, selection: Selection, dtype: DType, deterministic: bool, *arguments: Array
) -> Array:
    """Return what one block of entries adds to one window, with a 1 for each axis of the entries.

    After the bounds come the source, in which those axes lead, and the index arrays.
    """
    window, (source, *indices) = windows.of(arguments), arguments[windows.rank :]
    shape = (1,) * len(selection.entry_shape) + window.shape
    positions = _local_positions(selection, window, indices)
    inside = np.ones((1,) * len(selection.entry_shape), bool)
    for axis, along in positions.items():
        inside = inside & (along >= 0) & (along < window.shape[axis])
    if not (inside.any() and all(window.selected.values())):
        return np.zeros_like(source, dtype, order="C", shape=shape)
    if not inside.all():
        source = np.broadcast_to(source, inside.shape + source.shape[inside.ndim :])
        source = source[inside.nonzero()]
        positions = {a: np.broadcast_to(p, inside.shape)[inside] for a, p in positions.items()}
    elif not positions:
        # Only a 0-d mask has entries that address no axis, and it has one.
        source = source[(0,) * inside.ndim + (...,)]

    slices = [
        slice(
            cells.start - window.cells[axis].start,
            cells.stop - window.cells[axis].start,
            cells.step,
        )
        for axis, cells in window.selected.items()
    ]
    result = np.empty_like(source, dtype, order="C", shape=window.shape)
    out = result.transpose((*positions, *window.selected))
    index = (*positions.values(), *slices)
    evaluate(Call(source, out.shape, index, out, False, deterministic, None, check=True))
    return result.reshape(shape)


def _local_positions(
    selection: Selection, window: Window, indices: Sequence[Array]
) -> dict[int, NDArray]:
    """Return the index along each axis that has one, counted from the start of `window`."""
    positions = {}
    for which, index in enumerate(map(on_host, indices)):
        selection.check_values(which, index)
        flat = index.astype(np.intp) % selection.extents[which]
        for axis in reversed(selection.indexed[which]):
            flat, along = np.divmod(flat, selection.shape[axis])
            positions[axis] = along - window.cells[axis].start
    return dict(sorted(positions.items()))
