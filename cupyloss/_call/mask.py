"""Find the positions at which a boolean mask is set."""

from __future__ import annotations

from functools import partial

import numpy as np

from cupyloss._call.cache import PLANS, remember
from cupyloss._call.classes import BySize, Sizes
from cupyloss._call.library import Kind, Library, describe, library_of
from cupyloss._core.operands import Array
from cupyloss._gpu.launcher import Program
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.scatter import mask as mask_planner


def positions(mask: Array, runtime: Runtime | None) -> Array:
    """The flat positions at which `mask` is set. On the GPU this waits for their number."""
    if runtime is None or isinstance(mask, np.ndarray):
        return np.flatnonzero(mask)
    if not mask.size:
        return np.empty(0, np.int64)
    if runtime.is_capturing():
        raise TypeError(
            "index holds a boolean mask, whose count a graph cannot wait for: find its positions "
            "with cupy.nonzero before the capture, and pass those"
        )
    described, library = describe({0: mask}, runtime), library_of(runtime)
    assert described
    kinds, sizes = described
    if (searches := PLANS.get(key := (positions, kinds, library))) is None:
        searches = remember(PLANS, key, BySize(partial(_prepare, kinds, library)))
    tiles, count, write = searches[sizes]
    counts = runtime.array_type((tiles,), np.int64)
    count(mask_planner.ARGUMENTS.pack(mask.data.ptr, counts.data.ptr, 0))
    ends = np.cumsum(runtime.download(counts))
    starts = runtime.upload(np.concatenate([[0], ends[:-1]]))
    found = runtime.array_type((int(ends[-1]),), np.int64)
    addresses = (mask.data.ptr, starts.data.ptr, found.data.ptr)
    write(mask_planner.ARGUMENTS.pack(*addresses))
    return found


def _prepare(
    kinds: tuple[Kind, ...], library: Library, sizes: Sizes
) -> tuple[int, Program, Program]:
    layout, runtime = library.layouts(kinds, sizes, {0: "index"}, "grad_output")[0], library.runtime
    assert runtime
    tiles, counting, writing = mask_planner.plans(layout, runtime.device(library.device))
    return tiles, runtime.load(counting), runtime.load(writing)
