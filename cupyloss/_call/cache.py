"""The bounded caches that all operators share. No key holds a size, or an option's number.

They are read without a lock. A hit does no bookkeeping: the oldest entry goes, however well used.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_CAPACITY = 2048
_inserting = threading.Lock()

PLANS: dict[Hashable, Any] = {}
"""Calls that are prepared for any size, by what they compute and the kinds of their arrays."""
SHORTCUTS: dict[Hashable, Any] = {}
"""The ways to those, by the arguments as the caller wrote them."""


def remember(cache: dict[Hashable, Any], key: Hashable, value: _T) -> _T:
    with _inserting:
        if len(cache) >= _CAPACITY:
            del cache[next(iter(cache))]
        cache[key] = value
    return value


def forget() -> None:
    PLANS.clear()
    SHORTCUTS.clear()
