"""The divisor of a mean that depends on the labels of every block."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.operands import Array
from cupyloss._dask.chunks import on_host


def total_weight(labels: Any, weight: Any, ignore_index: int | None) -> Any:
    """Return the sum of the class weights of the labels kept, as a lazy float64 on the host."""
    axes = tuple(range(labels.ndim))
    totals = da.blockwise(
        partial(_block_weight, ignore_index),
        *(axes, labels, axes),
        *(weight, None if weight is None else (len(axes),)),
        adjust_chunks=dict.fromkeys(axes, 1),
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0,) * len(axes)),
        token="class-weight",
    )
    return totals.sum()


def _block_weight(ignore_index: int | None, labels: Array, weight: Array) -> NDArray:
    labels = on_host(labels)
    kept = labels if ignore_index is None else labels[labels != ignore_index]
    total = float(kept.size)
    if weight is not None:
        # A label that is out of range has no weight. It is for the loss itself to report.
        classes = kept[(kept >= 0) & (kept < len(weight))].astype(np.intp)
        total = on_host(weight)[classes].sum(dtype=np.float64)
    return np.full((1,) * labels.ndim, total)


def divide(total: Any, divisor: Any) -> Any:
    return da.blockwise(_divide, (), total, (), divisor, (), meta=total._meta)


def _divide(total: Array, divisor: Array) -> Array:
    with np.errstate(all="ignore"):
        return (total / options.plain(divisor)).astype(total.dtype)
