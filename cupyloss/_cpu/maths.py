"""Pieces of maths that several losses share, safe at the infinities."""

from __future__ import annotations

from functools import cache, cached_property, lru_cache
from math import isnan

import numpy as np
from numpy.lib.introspect import opt_func_info

from cupyloss._core.blocks import BLOCK_ELEMENTS, NDArray
from cupyloss._core.layout import DType, Shape

# A running float32 sum of this many terms is about as accurate as a pairwise one.
_RUN = 32
# Along adjacent elements, einsum extends its running sum once for this many terms, or products.
_SUM_STEP, _PRODUCT_STEP = 16, 4
# NumPy's maximum has a cost per row, which up to this length is more than that of transposing.
_SHORT_ROW = 48


def times(weight: NDArray | float, value: NDArray) -> NDArray:
    """Multiply, with a zero weight winning over an infinite value."""
    product: NDArray = weight * value
    has_nan = isnan(np.maximum.reduce(product, None, initial=0))
    return np.where(weight == 0, 0, product) if has_nan else product


def reciprocal_or_zero(values: NDArray) -> NDArray:
    return np.where(values == 0, 0, 1 / values)


def unless_nan(source: NDArray, values: NDArray | float) -> NDArray:
    """Return `values`, with a NaN wherever `source` has one."""
    return np.where(np.isnan(source), source, values)


def exp_remainder(z: NDArray) -> NDArray:
    """``(exp(z) - 1 - z) / z**2`` by its series, which is exact to rounding for ``|z| < 0.5``."""
    total = np.zeros_like(z)
    for order in range(16 if z.dtype == np.float64 else 9, 1, -1):
        total = (total * z + 1) / order
    return total


def is_within(values: NDArray, low: float, high: float) -> bool:
    """Whether all values lie strictly between the bounds. NaN does not."""
    return bool(low < np.minimum.reduce(values, None) and np.maximum.reduce(values, None) < high)


def positive_part(values: NDArray) -> NDArray:
    """Raise negative values to 0 in place, keeping NaN. `np.maximum` is slow with a scalar."""
    if values.flags.c_contiguous and values.size <= BLOCK_ELEMENTS:
        return np.maximum(values, _zeros(values.shape, values.dtype), out=values)
    return values.clip(0, np.inf, out=values)


@lru_cache(maxsize=4)
def _zeros(shape: Shape, dtype: DType) -> NDArray:
    return np.zeros(shape, dtype)


def row_sum(values: NDArray) -> NDArray:
    """Sum the last axis in runs, and then the runs.

    NumPy's own sum is slow on short rows, and pairwise only along the fastest axis.
    """
    length, run = values.shape[-1], _run_length(values, _SUM_STEP)
    if length <= run:
        return np.einsum("...i->...", values)[..., None]
    count = length // run
    runs = values[..., : count * run].reshape(*values.shape[:-1], count, run)
    total = row_sum(row_sum(runs)[..., 0])
    return total + row_sum(values[..., count * run :]) if length % run else total


def row_sum_of_squares(values: NDArray) -> NDArray:
    if values.shape[-1] > _run_length(values, _PRODUCT_STEP):
        return row_sum(np.square(values))
    return np.einsum("...i,...i->...", values, values)[..., None]


def _run_length(values: NDArray, step: int) -> int:
    return _RUN * step if values.strides[-1] == values.itemsize else _RUN


def row_max(values: NDArray) -> NDArray:
    if values.shape[-1] <= _SHORT_ROW:
        values = by_columns(values, values.dtype)
    return np.maximum.reduce(values, -1, keepdims=True, initial=-np.inf)


def by_columns(values: NDArray, dtype: DType) -> NDArray:
    """Return `values` laid out so that NumPy's inner loops run across rows, not along them."""
    if values.ndim == 1 or values.strides[-2] == values.itemsize:
        return values.astype(dtype, copy=False)
    last = values.ndim - 1
    columns = np.ascontiguousarray(values.transpose(last, *range(last)), dtype)
    return columns.transpose(*range(1, last + 1), 0)


@cache
def _has_fast_log1p(dtype: DType) -> bool:
    """NumPy vectorises it only for AVX-512. Otherwise it takes four times as long as a log."""
    loop = opt_func_info("^log1p$").get("log1p", {}).get(2 * dtype.char)
    return loop is not None and not loop["current"].startswith("baseline")


class Logistic:
    """A logit folded onto its positive side, where nothing overflows or cancels.

    A small call pays for each array operation and for each array that stays in the cache, so what
    the value needs only once, or not at all, comes on demand.
    """

    def __init__(self, x: NDArray) -> None:
        self.x = x
        self.size: NDArray = np.abs(x)
        odds = -self.size
        self.odds: NDArray = np.exp(odds, odds)
        """Of the side that the logit speaks against."""

    def upper(self) -> NDArray:
        return (self.x >= 0).astype(self.x.dtype)

    def tail(self) -> NDArray:
        if _has_fast_log1p(self.x.dtype):
            return np.log1p(self.odds)
        total = self.odds + 1
        # The second term is what `total` lost.
        return np.log(total) + (self.odds - (total - 1)) / total

    @cached_property
    def sign(self) -> NDArray:
        return 2 * self.upper() - 1

    @cached_property
    def likely(self) -> NDArray:
        return 1 / (self.odds + 1)

    @cached_property
    def unlikely(self) -> NDArray:
        return self.odds * self.likely
