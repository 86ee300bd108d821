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
from cupyloss._call.numbers import Numbers, as_number, numbers_of
from cupyloss._core.layout import VECTOR_BYTES
from cupyloss._core.operands import Array
from cupyloss._core.options import checking
from cupyloss._core.request import Request
from cupyloss._core.spec import Call
from cupyloss._gpu.runtime import RUNTIMES

Key: TypeAlias = tuple[object, ...]
Lookup: TypeAlias = tuple[Key, list[Array]]
"""A call's key, and its arrays in the order of the key."""
_Target = TypeVar("_Target")

_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64, np.int32))
_PLAIN = frozenset((NoneType, str, bool, type))


class Shortcut(Generic[_Target]):
    """Leads to what has been prepared for the calls that share a key."""

    def __init__(self) -> None:
        self.targets: dict[Key, _Target] = {}
        """By `_choice`. Even a number may choose a kernel, as a temperature of 1 does."""
        self.last: tuple[object, Any] = (None, None)
        """The options that were given last, and what `follow` made of them."""

    def follow(self, given: object, call: Call, upstream: Array) -> tuple[_Target, Numbers] | None:
        if (target := self.targets.get(_choice(call))) is None:
            return None
        self.last = given, (found := (target, numbers_of(call, upstream)))
        return found


def leave(key: Key, call: Call, target: object) -> None:
    shortcut = SHORTCUTS.get(key) or remember(SHORTCUTS, key, Shortcut[object]())
    shortcut.targets[_choice(call)] = target


def _choice(call: Call) -> Key:
    return call.settings.variant, call.reduction, call.dtype, as_number(call.sample_weight) == 0


def repeat(
    request: Request, upstream: Array, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Lookup | None]:
    """Return the results of a call on arrays, or else None and what was looked up in vain."""
    array_type = type(args[0] if args else None)
    if not (runtime := RUNTIMES.get(array_type)) and array_type is not np.ndarray:
        return None, None
    head = (request, runtime, runtime and runtime.current_device(), len(args), *kwargs)
    arrays: list[Array] = []
    sizes: list[Any] = []
    given: list[float] = []
    key = _describe(head, (*args, upstream, *kwargs.values()), array_type, arrays, sizes, given)
    if (shortcut := SHORTCUTS.get(key)) and not checking():
        last, found = shortcut.last
        if given != last:
            found = shortcut.follow(given, request.spec.bind(args, kwargs), upstream)
        if found:
            calls, numbers = found
            return calls.prepared[tuple(sizes)].run(arrays, numbers), None
    return None, (key, arrays) if key else None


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
        elif kind in _NUMBERS:
            # The two zeros are equal, but their signs show in a quotient.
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
