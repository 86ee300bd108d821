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


class Domain(ABC):
    """Each subclass has the name of its struct in the kernel sources."""

    wanted: str
    """It completes "targets must be", in a message."""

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


class Sign(Domain):
    wanted = "-1 or 1. Turn targets t of 0 and 1 into 2 * t - 1"

    def is_outside(self, values: NDArray) -> NDArray:
        size = np.abs(values)
        return (size < 1) | (size > 1)


PROBABILITY, NON_NEGATIVE, SIGN = Probability(), NonNegative(), Sign()
