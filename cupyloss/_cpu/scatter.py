"""`getitem_backward` on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from cupyloss._cpu.blocks import BLOCK_ELEMENTS, NDArray, blocks, part
from cupyloss._getitem.index import Selection
from cupyloss._getitem.problem import ScatterProblem

# Finding the keys that occur costs about as much, per entry, as this many idle sums.
_COMPACTING = 12
# With this many keys to an entry, sorting the entries costs less than a mark for every key.
_SPARSE = 64
# Up to this row length, one NumPy call per column beats one index per element.
_NARROW = 8
# From this row length on, one NumPy call per row beats one index per element.
_WIDE = 512


@np.errstate(all="ignore")
def run(
    problem: ScatterProblem, source: NDArray, indices: Sequence[NDArray], out: NDArray | None
) -> NDArray:
    selection = problem.selection
    if out is None:
        out = np.zeros(problem.target.shape, problem.target.dtype)
    elif not problem.accumulate:
        out[...] = 0
    if not problem.width or not problem.entry_count:
        return out

    target = _view(out, selection)
    if source.shape != selection.result_shape:
        source = np.broadcast_to(source, selection.result_shape)
    first = selection.entry_axis
    source = _bring_forward(source, range(first, first + len(selection.entry_shape)))
    keys, key_count, width = _keys(selection, indices)[None], problem.key_count, problem.width
    if key_count * width > keys.size * (_COMPACTING + width // 2):
        addressed, rows = _compact(keys, key_count)
        _write(target, addressed, _sum(source, rows, len(addressed), width), problem)
    elif problem.accumulate:
        addressed = _occurring(keys, key_count)
        _write(target, addressed, _sum(source, keys, key_count, width)[addressed], problem)
    else:
        sums = _sum(source, keys, key_count, width).reshape(target.shape)
        target[...] = sums if target.dtype == problem.real else sums.astype(problem.real)
    return out


def _bring_forward(array: NDArray, axes: Sequence[int]) -> NDArray:
    """View `array` as (1, `axes`..., other axes...)."""
    return array.transpose(*axes, *[i for i in range(array.ndim) if i not in axes])[None]


def _view(out: NDArray, selection: Selection) -> NDArray:
    """View `out` as (1, indexed axes..., kept axes...)."""
    cuts = [slice(first, first + 1) for first in selection.origin]
    indexed = [axis for axes in selection.indexed for axis in axes]
    for axis in indexed:
        cuts[axis] = slice(None)
    for kept_axis, length, step in selection.kept:
        if kept_axis is not None:
            stop = selection.origin[kept_axis] + length * step
            cuts[kept_axis] = slice(selection.origin[kept_axis], stop if stop >= 0 else None, step)
    return _bring_forward(out[tuple(cuts) or ...], indexed)


def _keys(selection: Selection, indices: Sequence[NDArray]) -> NDArray:
    """Join the indices into one, in which negative keys count from the end."""
    keys = indices[0].astype(np.intp, copy=False) if indices else np.zeros((), np.intp)
    for index, extent in zip(indices[1:], selection.extents[1:], strict=True):
        keys = keys * extent + _from_start(index.astype(np.intp, copy=False), extent)
    return keys


def _from_start(index: NDArray, extent: int) -> NDArray:
    return index + extent * (index < 0) if index.min() < 0 else index


def _occurring(keys: NDArray, key_count: int) -> NDArray:
    occurs = np.zeros(key_count, bool)
    occurs[keys] = True
    return occurs.nonzero()[0]


def _compact(keys: NDArray, key_count: int) -> tuple[NDArray, NDArray]:
    """Return the keys that occur, and each entry's place among them."""
    if key_count > _SPARSE * keys.size:
        addressed, rows = np.unique(_from_start(keys, key_count), return_inverse=True)
        return addressed, rows.reshape(keys.shape)
    addressed, places = _occurring(keys, key_count), np.empty(key_count, np.intp)
    places[addressed] = np.arange(len(addressed))
    return addressed, places[keys]


def _sum(source: NDArray, rows: NDArray, count: int, width: int) -> NDArray:
    """Add each entry of `source` to its row of a new (count, width) array."""
    sums = np.zeros((count, width))
    for block in blocks(rows.shape, width):
        own = part(rows, block).ravel()
        values = part(source, block).reshape(-1, width).astype(np.float64, copy=False)
        # Only in one dimension does add.at take its fast loop.
        if width <= _NARROW:
            for column in range(width):
                np.add.at(sums[:, column], own, values[:, column])
        elif width < _WIDE:
            cells = (own * width)[:, None] + np.arange(width)
            np.add.at(sums.reshape(-1), cells.ravel(), values.ravel())
        else:
            for row, value in zip(own.tolist(), values, strict=True):
                sums[row] += value
    return sums


def _write(target: NDArray, keys: NDArray, sums: NDArray, problem: ScatterProblem) -> None:
    rank = 1 + sum(map(len, problem.selection.indexed))
    step = max(BLOCK_ELEMENTS // prod(target.shape[rank:]), 1)
    for first in range(0, len(keys), step):
        own = keys[first : first + step]
        cells = (0, own) if rank == 2 else np.unravel_index(own, target.shape[:rank])
        values = sums[first : first + step].reshape(-1, *target.shape[rank:])
        if problem.accumulate:
            values = values + target[cells].astype(np.float64)
        target[cells] = values.astype(problem.real, copy=False)
