"""Repeat a call of a loss straight from its arguments, as the caller wrote them.

A small call is bound by Python, and half of that is spent on sorting out the arguments. So a call
that passed its checks leaves a shortcut. Its key holds all that the checks look at, but for the
arrays' sizes and the values of numbers. Those two are checked again whenever they change.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from cupyloss._call.cache import SHORTCUTS, remember
from cupyloss._call.numbers import Numbers, numbers_of
from cupyloss._core.functor import Variant
from cupyloss._core.layout import VECTOR_BYTES
from cupyloss._core.operands import Array
from cupyloss._core.options import checking
from cupyloss._core.spec import Call

Key: TypeAlias = tuple[object, ...]
Lookup: TypeAlias = tuple[Key, list[Array]]
"""A call's key, and its arrays in the order of the key."""
_Target = TypeVar("_Target")

NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64, np.int32))
_PLAIN = frozenset((NoneType, str, bool, type))


class Shortcut(Generic[_Target]):
    """Leads to what has been prepared for the calls that share a key."""

    def __init__(self) -> None:
        self.targets: dict[Variant, _Target] = {}
        """A number can choose another kernel, as a temperature of 1 does."""
        self.last: tuple[object, Any] = (None, None)
        """The numbers that were given last, and what `follow` made of them."""

    def follow(self, given: object, call: Call, upstream: Array) -> tuple[_Target, Numbers] | None:
        if (target := self.targets.get(call.settings.variant)) is None:
            return None
        self.last = given, (found := (target, numbers_of(call, upstream)))
        return found


def leave(key: Key, call: Call, target: object) -> None:
    shortcut = SHORTCUTS.get(key) or remember(SHORTCUTS, key, Shortcut[object]())
    shortcut.targets[call.settings.variant] = target


def find(head: Any, values: tuple[Any, ...], array_type: type) -> tuple[Any, Any]:
    """Return the shortcut of the call with these `values`, if any, and what was looked up."""
    arrays: list[Array] = []
    sizes: list[Any] = []
    given: list[float] = []
    if (key := _describe(head, values, array_type, arrays, sizes, given)) is None:
        return None, None
    if (shortcut := SHORTCUTS.get(key)) and not checking():
        last, found = shortcut.last
        if given != last:
            count = head[3]
            call = head[0].spec.bind(
                values[:count], dict(zip(head[4:], values[count + 1 :], strict=True))
            )
            found = shortcut.follow(given, call, values[count])
        if found:
            calls, numbers = found
            prepared = calls.prepared[tuple(sizes)]
            return lambda arrays: prepared.run(arrays, numbers), (key, arrays)
    return None, (key, arrays)


def _describe(
    key: Key,
    values: Iterable[Any],
    array_type: type,
    arrays: list[Array],
    sizes: list[Any],
    numbers: list[float],
) -> Key | None:
    """Extend `key` by `values`, and collect the rest of them. Return None if any is unusual."""
    for value in values:
        kind = type(value)
        if kind is array_type:
            if kind is np.ndarray:
                key += (value.dtype, value.ndim)
            else:
                data = value.data
                key += (value.dtype, value.ndim, data.ptr % VECTOR_BYTES, data.device_id)
            arrays.append(value)
            sizes += (value.shape, value.strides)
        elif kind in _PLAIN:
            key += (kind, value)
        elif kind in NUMBERS:
            # A weight of 0 masks, and the sign of a zero shows in a quotient.
            key += (kind, bool(value) or repr(value))
            numbers.append(value)
        elif kind is tuple:
            longer = _describe((*key, kind, len(value)), value, array_type, arrays, sizes, numbers)
            if longer is None:
                return None
            key = longer
        elif isinstance(value, np.dtype):
            key += (kind, value)
        else:
            return None
    return key
