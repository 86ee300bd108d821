"""The dtypes that cupyloss takes, and how they combine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from cupyloss._core.layout import DType

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FLOATS: dict[DType, str] = {
    np.dtype(np.float16): "f16",
    np.dtype(ml_dtypes.bfloat16): "bf16",
    FLOAT32: "float",
    FLOAT64: "double",
}
_REAL = "float16, bfloat16, float32, float64, integer or bool"


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    """Bool counts as an integer."""
    return dtype.kind in "biu"


def holds(dtype: DType, integer: int) -> bool:
    if not is_integer(dtype):
        with np.errstate(over="ignore"):
            return float(np.array(float(integer)).astype(dtype)) == integer
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= integer <= high


def holds_text(name: str) -> TypeError:
    return TypeError(
        f"{name} must be {_REAL}, got text. To number classes from 0, use "
        f"numpy.unique({name}, return_inverse=True)[1] or scikit-learn's LabelEncoder"
    )


def check_real(name: str, dtype: DType) -> None:
    if not (is_float(dtype) or is_integer(dtype)):
        if dtype.kind in "UST":
            raise holds_text(name)
        raise TypeError(f"{name} must be {_REAL}, got {dtype}")


def floating(dtype: DType) -> DType:
    """The dtype of results that come from an input of `dtype`."""
    return dtype if is_float(dtype) else FLOAT64


def arithmetic(dtype: DType) -> DType:
    return FLOAT64 if floating(dtype) == FLOAT64 else FLOAT32


def promote(dtypes: Iterable[DType]) -> DType:
    """The narrowest float that holds them all. Neither 16-bit type holds the other."""
    distinct = set(map(floating, dtypes))
    if len(distinct) == 1:
        return distinct.pop()
    return FLOAT64 if FLOAT64 in distinct else FLOAT32


def device_name(dtype: DType) -> str:
    """The type's name in the kernel sources."""
    if dtype.kind == "b":
        return "Bool"
    return _FLOATS.get(dtype) or f"{dtype.kind}{8 * dtype.itemsize}"


def all_below(values: np.ndarray[Any, Any], end: int) -> bool:
    """Whether some integers all lie in [0, end)."""
    if values.dtype == np.int64:
        # Read without their sign, negative ones are huge, so one pass does for both ends.
        return int(np.maximum.reduce(values.view(np.uint64), None)) < end
    return int(values.min()) >= 0 and int(values.max()) < end
