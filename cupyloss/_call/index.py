"""Take a NumPy index apart into its pattern and its arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from cupyloss._call import arrays as _arrays
from cupyloss._core.operands import Array
from cupyloss._core.selection import INTEGERS, ONE_ARRAY, Item, Mask, Slice
from cupyloss._gpu.runtime import Runtime


def split(index: Any, runtime: Runtime | None) -> tuple[tuple[Item, ...], list[Array]]:
    """Return the hashable pattern of `index`, and its arrays, wherever they live."""
    ready = runtime.array_type if runtime else np.ndarray
    if type(index) is ready and index.dtype.kind != "b":
        return ONE_ARRAY, [index]
    pattern: list[Item] = []
    arrays = []
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) is not ready:
            if item is None or item is Ellipsis:
                pattern.append(item)
                continue
            if isinstance(item, slice):
                pattern.append(Slice(_bound(item.start), _bound(item.stop), _bound(item.step)))
                continue
            if isinstance(item, int | np.integer) and not isinstance(item, bool):
                pattern.append(int(item))
                continue
            item = _as_index_array(item, runtime)
        pattern.append(Mask(item.shape) if item.dtype.kind == "b" else INTEGERS)
        arrays.append(item)
    return tuple(pattern), arrays


def _bound(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(f"index: slices take integers or None, got {value!r}") from None


def _as_index_array(item: Any, runtime: Runtime | None) -> Array:
    array, home = _arrays.as_array("index", item)
    if home is not None:
        return _arrays.place("index", array, runtime, "grad_output")
    if array.dtype == object and hasattr(item, "__index__"):
        return np.asarray(operator.index(item))
    # NumPy makes floats of an empty list, yet takes it as an index.
    return array.astype(np.intp) if not array.size and isinstance(item, list | tuple) else array
