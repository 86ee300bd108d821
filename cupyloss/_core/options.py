"""Checks of scalar options. Each returns a plain Python value or raises."""

from __future__ import annotations

import math
import os
from collections.abc import Container
from typing import Any

import ml_dtypes
import numpy as np

REDUCTIONS = ("none", "sum", "mean")
_WITHOUT_ITEM = (ml_dtypes.bfloat16, np.longdouble)
_CHECK = "CUPYLOSS_CHECK"
# A miss in os.environ raises twice inside, which would be a tenth of a warm call. CPython keeps
# the variables in a plain dict that is quicker to ask.
_ENVIRONMENT: Container[object] = getattr(os.environ, "_data", os.environ)
_CHECK_KEY = _CHECK if _ENVIRONMENT is os.environ else os.environ.encodekey(_CHECK)


def plain(value: Any) -> Any:
    """Unwrap a NumPy scalar or 0-d array, and leave anything else as it is."""
    if not (isinstance(value, np.generic) or (type(value) is np.ndarray and value.ndim == 0)):
        return value
    return float(value) if isinstance(value, _WITHOUT_ITEM) else value.item()


def is_number(value: Any) -> bool:
    # The compiler of PyTorch 2.9 traces this, and knows no union of types.
    return isinstance(plain(value), (int, float))


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, hint: str = ""
) -> float:
    """Return `value` as a finite float in [low, high]."""
    # An option on a schedule comes here at every step.
    if type(value) is float and low <= value <= high and math.isfinite(value):
        return value
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number{hint}, got {value!r}")
    if not (low <= value <= high and math.isfinite(value)):
        if high < math.inf:
            wanted = f"in [{low:g}, {high:g}]"
        else:
            wanted = f"finite and at least {low:g}" if low > -math.inf else "finite"
        raise ValueError(f"{name} must be {wanted}{hint}, got {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    if (own := number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return own


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    value = plain(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_reduction(value: Any) -> None:
    if not isinstance(value, str) or value not in REDUCTIONS:
        raise ValueError(f'reduction must be "none", "sum" or "mean", got {value!r}')


def checking(check: Any = False) -> bool:
    """Whether labels and indices on the GPU are to be checked, by request or by environment."""
    if check is not False and flag("check", check):
        return True
    return _CHECK_KEY in _ENVIRONMENT and os.environ[_CHECK] not in ("", "0")
