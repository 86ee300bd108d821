"""The bounded cache of prepared calls and their shortcuts, shared by all operators."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_CAPACITY = 2048
_inserting = threading.Lock()

PLANS: dict[Hashable, Any] = {}
"""Read without a lock. A hit does no bookkeeping: the oldest entry goes, however well used."""


def remember(key: Hashable, prepared: _T) -> _T:
    with _inserting:
        if len(PLANS) >= _CAPACITY:
            del PLANS[next(iter(PLANS))]
        PLANS[key] = prepared
    return prepared
