"""The shapes and dtypes of a loss's results, from lengths that may be PyTorch's symbolic ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyloss._core import dtypes, options
from cupyloss._core.functor import Variant
from cupyloss._core.layout import DType, Shape, broadcast
from cupyloss._core.operands import Direction
from cupyloss._core.spec import Spec


class Outline(NamedTuple):
    """What follows from the shapes and dtypes of a call's predictions."""

    shape: Shape
    """That of the call, to which the predictions broadcast."""
    axis: int | None
    """Counted from the start."""
    loss_axes: Shape
    """The axes of the call that the unreduced loss keeps."""
    loss_shape: Shape
    value_shape: Shape
    value_dtype: DType
    real: DType
    """The dtype of the arithmetic."""


def outline(
    spec: Spec,
    variant: Variant,
    reduction: str,
    dtype: DType | None,
    inputs: Mapping[int, tuple[Shape, DType]],
) -> Outline:
    """`inputs` has the shape and the dtype of each prediction at least, by slot."""
    options.check_reduction(reduction)
    slots, is_reduced = spec.slots_with(Direction.PREDICTION), reduction != "none"
    shape, axis = _common_shape({spec.names[slot]: inputs[slot][0] for slot in slots}, variant)
    samples = (variant.functor or spec.functor).samples(variant, shape, axis)
    own = [inputs[slot][1] for slot in slots]
    dtype = value_dtype(own, dtype, is_wide=is_reduced or len(spec.values) > 1)
    real = dtypes.arithmetic(dtypes.promote([*own, dtype]))
    lengths = tuple(samples.values())
    return Outline(shape, axis, tuple(samples), lengths, () if is_reduced else lengths, dtype, real)


def checked_dtype(dtype: Any, name: str = "dtype") -> DType | None:
    if dtype is None:
        return None
    try:
        if dtypes.is_float(own := np.dtype(dtype)):
            return own
    except TypeError:
        pass
    raise TypeError(f"{name} must be float16, bfloat16, float32, float64 or None, got {dtype!r}")


def value_dtype(predictions: Sequence[DType], dtype: DType | None, *, is_wide: bool) -> DType:
    """A value that `is_wide`, as a sum is, has at least float32 unless the caller says so."""
    if dtype is not None:
        return dtype
    own = dtypes.promote(predictions)
    return dtypes.arithmetic(own) if is_wide else own


def _common_shape(predictions: Mapping[str, Shape], variant: Variant) -> tuple[Shape, int | None]:
    """Return the shape of a call, and its axis counted from the start."""
    (leader, first), *others = predictions.items()
    axis = None if variant.axis is None else checked_axis(leader, first, variant.axis)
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


def checked_axis(leader: str, shape: Shape, axis: int) -> int:
    if not shape:
        raise ValueError(f"{leader} must have at least one axis, got a 0-d array")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis must be in [{-len(shape)}, {len(shape) - 1}] for {leader} of shape {shape}, "
            f"got {axis}"
        )
    return axis % len(shape)
