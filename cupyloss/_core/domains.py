"""The values that an input may hold. ``kernels_src/core/domain.hip`` has the same sets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from cupyloss._core.blocks import NDArray

# How far rounding may put a probability past 0 or 1: two steps of a 16-bit float. Wider targets
# often come of float32 sums, so they get 32 of its steps.
_SLACK: dict[type, float] = {np.float16: 2**-9, ml_dtypes.bfloat16: 2**-6}
_WIDE_SLACK = 2**-18

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


class Domain(ABC):
    """Each subclass has the name of its struct in the kernel sources."""

    wanted: str
    """It completes "targets must be", in a message."""
    judges_rows = False
    """Whether the last axis is one value, for which `is_outside` keeps a length of 1."""

    def under(self, flags: tuple[bool | int, ...]) -> Domain:
        """Return the domain of a call whose functor has these template arguments."""
        return self

    @abstractmethod
    def is_outside(self, values: NDArray) -> NDArray:
        """NaN is not outside: it stays NaN, as in any other input."""

    def is_plain(self, values: NDArray) -> bool:
        """A quick test with no temporaries. It may say no to values that are in order."""
        return False

    def admit(self, values: NDArray) -> NDArray:
        """Return the values to compute with, given that those outside the domain are masked."""
        return values


class Probability(Domain):
    wanted = (
        "probabilities in [0, 1]. Divide a mask of 0 and 255 by 255, turn signs of -1 and 1 into "
        "signs > 0, and class indices into one-hot rows"
    )

    def is_outside(self, values: NDArray) -> NDArray:
        slack, wide = _SLACK.get(values.dtype.type, _WIDE_SLACK), values.astype(np.float64)
        return (wide < -slack) | (wide > 1 + slack)

    def is_plain(self, values: NDArray) -> bool:
        if values.dtype.kind == "b" or not values.size:
            return True
        # Read as unsigned integers, the numbers from +0 to 1 come before all others.
        one = _bits_of_one(values.dtype)
        return bool(np.maximum.reduce(values.view(one.dtype), None) <= one)

    def admit(self, values: NDArray) -> NDArray:
        return values.clip(0, 1)


@cache
def _bits_of_one(dtype: np.dtype[Any]) -> NDArray:
    return np.ones((), dtype).view(np.dtype(f"u{dtype.itemsize}").newbyteorder(dtype.byteorder))


class NonNegative(Domain):
    wanted = "0 or more"

    def is_outside(self, values: NDArray) -> NDArray:
        return values < 0

    def is_plain(self, values: NDArray) -> bool:
        return not values.size or bool(values.min() >= 0)


class Mass(NonNegative):
    """The share of a class in a distribution that need not sum to 1."""

    wanted = "probabilities or counts, which are 0 or more"

    def is_outside(self, values: NDArray) -> NDArray:
        return values < -_SLACK.get(values.dtype.type, _WIDE_SLACK)

    def admit(self, values: NDArray) -> NDArray:
        return np.maximum(values, 0)


class Sign(Domain):
    wanted = "-1 or 1. Turn targets t of 0 and 1 into 2 * t - 1"

    def is_outside(self, values: NDArray) -> NDArray:
        size = np.abs(values)
        return (size < 1) | (size > 1)


class SignOrTie(Sign):
    wanted = "-1, 0 or 1"

    def is_outside(self, values: NDArray) -> NDArray:
        return super().is_outside(values) & (values != 0)


class AnySign(Domain):
    """Whatever is neither -1 nor 1 counts as 0, even NaN."""

    def is_outside(self, values: NDArray) -> NDArray:
        return np.zeros(values.shape, bool)

    def admit(self, values: NDArray) -> NDArray:
        return np.where(np.abs(values) == 1, values, 0)


class Box(Domain):
    """A box with no negative side. Its format is the functor's first template argument."""

    judges_rows = True

    def __init__(self, box_format: str = "xyxy") -> None:
        self._has_corners = box_format == "xyxy"
        others = " or ".join(f'"{x}"' for x in BOX_FORMATS if x != box_format)
        order = "x1 <= x2 and y1 <= y2" if self._has_corners else "no negative width or height"
        self.wanted = (
            f'boxes with {order}, as box_format is "{box_format}". If they are in another '
            f"format, pass box_format={others}"
        )

    def under(self, flags: tuple[bool | int, ...]) -> Domain:
        return _BOXES[flags[0]]

    def is_outside(self, values: NDArray) -> NDArray:
        x, y = (values[..., k : k + 1] if self._has_corners else 0 for k in (0, 1))
        return (values[..., 2:3] < x) | (values[..., 3:] < y)


PROBABILITY, NON_NEGATIVE, MASS = Probability(), NonNegative(), Mass()
SIGN, SIGN_OR_TIE, ANY_SIGN = Sign(), SignOrTie(), AnySign()
_BOXES = tuple(map(Box, BOX_FORMATS))
BOX = _BOXES[0]
