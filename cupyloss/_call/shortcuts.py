"""Repeat a call straight from its arguments, as the caller wrote them.

A small call is bound by Python, and half of that is spent on sorting out the arguments. So a call
that passed its checks leaves a shortcut. Its key holds every array's layout and every other value
with its type, so a call that finds it would have passed the same checks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from cupyloss._call.cache import PLANS, remember
from cupyloss._core.layout import VECTOR_BYTES
from cupyloss._core.operands import Array
from cupyloss._core.options import checking

Key = tuple[object, ...]
Lookup = tuple[Key | None, list[Array]]
"""A call's key, if it can have one, and its arrays in the order of the key."""
Shortcut = Callable[[list[Array]], Any]

_PLAIN = frozenset((NoneType, str, bool, int, EllipsisType))


def find(head: Key, values: Iterable[Any], array_type: type) -> tuple[Shortcut | None, Lookup]:
    """Return the shortcut of the call with these `values`, if any, and what was looked up."""
    arrays: list[Array] = []
    key = _describe(head, values, array_type, arrays)
    shortcut = PLANS.get(key)
    return shortcut if shortcut and not checking() else None, (key, arrays)


def _describe(key: Key, values: Iterable[Any], array_type: type, arrays: list[Array]) -> Key | None:
    """Extend `key` by `values` and collect their `arrays`, or return None if any is unusual."""
    for value in values:
        kind = type(value)
        if kind is array_type:
            if kind is np.ndarray:
                key += (value.shape, value.strides, value.dtype)
            else:
                data = value.data
                phase = data.ptr % VECTOR_BYTES
                key += (value.shape, value.strides, value.dtype, phase, data.device_id)
            arrays.append(value)
        elif kind in _PLAIN:
            key += (kind, value)
        elif kind is float:
            key += (kind, value.hex())  # Unlike the number, this tells the zeros apart.
        elif kind is tuple or kind is slice:
            parts = value if kind is tuple else (value.start, value.stop, value.step)
            if (longer := _describe((*key, kind, len(parts)), parts, array_type, arrays)) is None:
                return None
            key = longer
        elif kind is type or isinstance(value, np.dtype):
            key += (kind, value)
        else:
            return None
    return key


def leave(
    lookup: Lookup, run: Callable[..., Any], operands: list[Array], numbers: tuple[float, ...] = ()
) -> None:
    """Cache ``run(operands, numbers)`` as a function of the call's arrays, if they are the same."""
    key, arrays = lookup
    if key is None:
        return
    place_of = {id(array): place for place, array in enumerate(arrays)}
    if len(place_of) < len(arrays) or sorted(place_of) != sorted(map(id, operands)):
        return
    places = [place_of[id(array)] for array in operands]
    if places == sorted(places):
        remember(key, lambda given: run(given, numbers))
    else:
        remember(key, lambda given: run([given[place] for place in places], numbers))
