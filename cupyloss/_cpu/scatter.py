"""`getitem_backward` on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from cupyloss._cpu.blocks import BLOCK_ELEMENTS, NDArray, blocks, part
from cupyloss._getitem.index import Selection
from cupyloss._getitem.problem import ScatterProblem

# With this many keys to an entry, sorting the entries costs less than a sum for every key.
_SPARSE = 4
# From this row length on, one NumPy call per row beats one index per element.
_WIDE = 512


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
    entry_axes = range(selection.entry_axis, selection.entry_axis + len(selection.entry_shape))
    source = np.broadcast_to(source, selection.result_shape)
    source = np.moveaxis(source, entry_axes, range(len(entry_axes)))[None]
    keys = _keys(selection, indices)[None]
    with np.errstate(all="ignore"):
        if problem.key_count > _SPARSE * keys.size or problem.width >= _SPARSE:
            addressed, rows = _compact(keys, problem.key_count)
            sums = _sum(source, rows, len(addressed), problem.width)
        elif problem.accumulate:
            addressed = _compact(keys, problem.key_count)[0]
            sums = _sum(source, keys, problem.key_count, problem.width)[addressed]
        else:
            sums = _sum(source, keys, problem.key_count, problem.width)
            target[...] = sums.reshape(target.shape).astype(problem.real, copy=False)
            return out
        _write(target, addressed, sums, problem)
    return out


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
    return np.moveaxis(out[tuple(cuts) or ...], indexed, range(len(indexed)))[None]


def _keys(selection: Selection, indices: Sequence[NDArray]) -> NDArray:
    keys: NDArray = np.zeros((), np.intp)
    for which, (index, extent) in enumerate(zip(indices, selection.extents, strict=True)):
        index = index.astype(np.intp, copy=False)
        if index.min() < 0:
            index = index + extent * (index < 0)
        keys = keys * extent + index if which else index
    return np.broadcast_to(keys, selection.entry_shape)


def _compact(keys: NDArray, key_count: int) -> tuple[NDArray, NDArray]:
    """Return the keys that occur, and each entry's place among them."""
    if key_count > 16 * _SPARSE * keys.size:
        addressed, rows = np.unique(keys, return_inverse=True)
        return addressed, rows.reshape(keys.shape)
    occurs = np.zeros(key_count, bool)
    occurs[keys] = True
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[keys]


def _sum(source: NDArray, rows: NDArray, count: int, width: int) -> NDArray:
    """Add each entry of `source` to its row of a new (count, width) array."""
    sums = np.zeros((count, width))
    for block in blocks(rows.shape, width):
        own = part(rows, block).reshape(-1, 1)
        values = part(source, block).reshape(-1, width).astype(np.float64, copy=False)
        if width >= _WIDE:
            for row, value in zip(own.ravel().tolist(), values, strict=True):
                sums[row] += value
        else:
            # Only in one dimension does add.at take its fast loop.
            cells = own if width == 1 else own * width + np.arange(width)
            np.add.at(sums.reshape(-1), cells.ravel(), values.ravel())
    return sums


def _write(target: NDArray, keys: NDArray, sums: NDArray, problem: ScatterProblem) -> None:
    rank = 1 + sum(map(len, problem.selection.indexed))
    step = max(BLOCK_ELEMENTS // prod(target.shape[rank:]), 1)
    for first in range(0, len(keys), step):
        cells = np.unravel_index(keys[first : first + step], target.shape[:rank])
        values = sums[first : first + step].reshape(-1, *target.shape[rank:])
        if problem.accumulate:
            values = values + target[cells].astype(np.float64)
        target[cells] = values.astype(problem.real, copy=False)
