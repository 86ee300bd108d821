"""Check the arrays that a caller gives to be written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import Layout


def check_out(name: str, given: Layout, shape: tuple[int, ...], *dtypes: np.dtype[Any]) -> None:
    if given.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {given.shape}")
    if given.dtype not in dtypes:
        wanted = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise TypeError(f"{name} must have dtype {wanted}, got {given.dtype}")
    if given.may_overlap_itself:
        raise ValueError(
            f"{name} overlaps itself (shape {given.shape}, strides {given.strides}): "
            f"pass an array in which every element has its own memory"
        )


def check_workspace(given: Layout, nbytes: int, least: int | None = None) -> None:
    """`nbytes` is what `workspace_size` says, and `least` what a slower plan can do with."""
    if given.dtype != np.uint8:
        raise TypeError(f"workspace must have dtype uint8, got {given.dtype}")
    low, high = given.extent
    if low or high != given.size or given.may_overlap_itself:
        raise ValueError(f"workspace must be contiguous, got strides {given.strides}")
    if given.size < (nbytes if least is None else least):
        raise ValueError(
            f"workspace must have at least {nbytes} bytes, as workspace_size() says, "
            f"got {given.size}"
        )


def check_writable(name: str, array: NDArray) -> None:
    """No layout says this, so it is checked at every call."""
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only: pass a writable array, or None to allocate one")
