"""Repeat a call of a loss straight from its arguments, as the caller wrote them.

A small call is bound by Python, and half of that is spent on sorting out the arguments. So a call
that passed its checks leaves a shortcut. Its key holds all that the checks look at, but for the
arrays' sizes and the values of numbers. Those two are checked again whenever they change.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from cupyloss._call.cache import SHORTCUTS, remember
from cupyloss._call.numbers import Numbers, factor
from cupyloss._core.layout import VECTOR_BYTES
from cupyloss._core.operands import Array
from cupyloss._core.options import checking
from cupyloss._core.request import Request
from cupyloss._core.rewrite import BOUNDS
from cupyloss._core.spec import Spec
from cupyloss._gpu.runtime import RUNTIMES

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]
Key: TypeAlias = tuple[object, ...]
Place: TypeAlias = tuple[Key, Key]
"""Where a shortcut belongs: under the key of the arguments, and of what their values choose."""
Lookup: TypeAlias = tuple[Place, list[Array]]
"""That, and a call's arrays in the order of its key."""
Found: TypeAlias = tuple[Any, Numbers]

_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64, np.int32))
_PLAIN = frozenset((NoneType, str, bool, type))


class Shortcut:
    """Leads to what has been prepared for the calls that share a key."""

    def __init__(self) -> None:
        self.targets: dict[Key, Any] = {}
        """Even a number may choose another kernel, as a temperature of 1 does."""
        self.last: tuple[object, Any] = (None, None)
        """The values that were given last, and what they found."""


def find(
    key: Key, given: object, spec: Spec, args: Args, kwargs: Keywords, upstream: Array = None
) -> tuple[Found | None, Key]:
    """Check the options of a call, whose values are `given`. Return too what they choose."""
    if shortcut := SHORTCUTS.get(key):
        last, found = shortcut.last
        if given == last:
            return found, ()
    (variant, options), get = spec.declare(*args, **kwargs), kwargs.get
    weight = factor(get("sample_weight"))
    choice = (variant, get("reduction"), get("dtype"), get(BOUNDS), weight == 0)
    if not (shortcut and (target := shortcut.targets.get(choice))):
        return None, choice
    found = target, Numbers.of(weight, factor(get("divisor")), factor(upstream), options)
    shortcut.last = given, found
    return found, choice


def leave(place: Place, target: object) -> None:
    key, choice = place
    (SHORTCUTS.get(key) or remember(SHORTCUTS, key, Shortcut())).targets[choice] = target


def repeat(
    request: Request, upstream: Array, args: Args, kwargs: Keywords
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
    if key is None or checking():
        return None, None
    found, choice = find(key, given, request.spec, args, kwargs, upstream)
    if found is None:
        return None, ((key, choice), arrays)
    calls, numbers = found
    return calls.prepared[tuple(sizes)].run(arrays, numbers), None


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
