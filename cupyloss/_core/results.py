"""The shape and dtype of a loss. PyTorch asks here too, with lengths that may be symbolic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cupyloss._core import dtypes
from cupyloss._core.functor import Variant
from cupyloss._core.layout import DType, Shape, broadcast


def checked_dtype(dtype: Any) -> DType | None:
    """Read the keyword `dtype`."""
    if dtype is None:
        return None
    try:
        if dtypes.is_float(own := np.dtype(dtype)):
            return own
    except TypeError:
        pass
    raise TypeError(f"dtype must be float16, bfloat16, float32, float64 or None, got {dtype!r}")


def value_dtype(predictions: Sequence[DType], dtype: DType | None, *, is_wide: bool) -> DType:
    """A value that `is_wide`, as a sum is, has at least float32 unless the caller says so."""
    if dtype is not None:
        return dtype
    own = dtypes.promote(predictions)
    return dtypes.arithmetic(own) if is_wide else own


def common_shape(predictions: Mapping[str, Shape], variant: Variant) -> tuple[Shape, int | None]:
    """Return the shape of a call, and its axis counted from the start."""
    (leader, first), *others = predictions.items()
    axis = None if variant.axis is None else _checked_axis(leader, first, variant.axis)
    if axis is not None and variant.length is not None and first[axis] != variant.length:
        raise ValueError(
            f"{leader} must have length {variant.length} along axis {variant.axis}, "
            f"got shape {first}"
        )
    common = first
    for name, shape in others:
        if len(shape) != len(first) or (axis is not None and shape[axis] != first[axis]):
            along = "" if axis is None else f" and its length along axis {axis}"
            raise ValueError(
                f"{name} must have the rank of {leader} {first}{along}, got shape {shape}"
            )
        if (joint := broadcast([common, shape])) is None:
            raise ValueError(
                f"{name} must broadcast with the inputs before it, of shape {common}, got {shape}"
            )
        common = joint
    return common, axis


def _checked_axis(leader: str, shape: Shape, axis: int) -> int:
    if not shape:
        raise ValueError(f"{leader} must have at least one axis, got a 0-d array")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis must be in [{-len(shape)}, {len(shape) - 1}] for {leader} of shape {shape}, "
            f"got {axis}"
        )
    return axis % len(shape)
