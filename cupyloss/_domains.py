"""The values that a target may hold. ``kernels_src/core/domain.hip`` has the same sets."""

from __future__ import annotations

from typing import Any, Protocol

import ml_dtypes
import numpy as np

NDArray = np.ndarray[Any, np.dtype[Any]]

# How far rounding may put a probability past 0 or 1: two steps of a 16-bit float. Wider targets
# often come of float32 sums, so they get 32 of its steps.
_SLACK: dict[type, float] = {np.float16: 2**-9, ml_dtypes.bfloat16: 2**-6}
_WIDE_SLACK = 2**-18


class Domain(Protocol):
    name: str
    """Of the struct in the kernel sources."""
    wanted: str
    """It completes "targets must be", in a message."""

    def is_plain(self, values: NDArray) -> bool:
        """A quick test with no temporaries. It may say no to values that are in order."""

    def is_outside(self, values: NDArray) -> NDArray:
        """NaN is not outside: it stays NaN, as in any other input."""

    def admit(self, values: NDArray) -> NDArray:
        """Return the nearest values of the domain."""


class _Probability:
    name = "Probability"
    wanted = (
        "probabilities in [0, 1]. Divide a mask of 0 and 255 by 255, turn signs of -1 and 1 into "
        "signs > 0, and class indices into one-hot rows"
    )

    def is_plain(self, values: NDArray) -> bool:
        if values.dtype.kind == "b" or not values.size:
            return True
        # Read as unsigned integers, the numbers from +0 to 1 come before all others.
        unsigned = np.dtype(f"u{values.itemsize}").newbyteorder(values.dtype.byteorder)
        return bool(values.view(unsigned).max() <= np.ones((), values.dtype).view(unsigned))

    def is_outside(self, values: NDArray) -> NDArray:
        slack, wide = _SLACK.get(values.dtype.type, _WIDE_SLACK), values.astype(np.float64)
        outside: NDArray = (wide < -slack) | (wide > 1 + slack)
        return outside

    def admit(self, values: NDArray) -> NDArray:
        nearest: NDArray = values.clip(0, 1)
        return nearest


PROBABILITY: Domain = _Probability()
