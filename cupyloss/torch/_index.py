"""An index in the terms that a custom operator can take: a string, integers and tensors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cupyloss._core.selection import INTEGERS, ONE_ARRAY, Item, Mask, Slice

NEW_AXIS, ELLIPSIS, SLICE, INTEGER, TENSOR = "n", "e", "s", "i", "t"
_LONG_LIST = 32


def encode(index: Any, device: torch.device) -> tuple[str, list[int], list[Tensor]]:
    """Return a letter for each item of `index`, and the integers and tensors among them."""
    kinds, numbers, tensors = "", [], []
    for item in _items(index):
        if item is None or item is Ellipsis:
            kinds += NEW_AXIS if item is None else ELLIPSIS
        elif isinstance(item, slice):
            kinds += SLICE
            # PyTorch has no negative steps, so these defaults always hold.
            for bound, default in ((item.start, 0), (item.stop, sys.maxsize), (item.step, 1)):
                bound = default if bound is None else bound
                numbers.append(bound if isinstance(bound, int) else bound.__index__())
        elif isinstance(item, (int, np.integer)) and not isinstance(item, bool):
            kinds += INTEGER
            numbers.append(item if isinstance(item, int) else int(item))
        else:
            kinds += TENSOR
            tensors.append(_as_tensor(item, device))
    return kinds, numbers, tensors


def _items(index: Any) -> tuple[Any, ...]:
    """PyTorch takes a short list for a tuple, unless it holds numbers alone."""
    kinds = (Tensor, Sequence, np.ndarray, slice, EllipsisType, NoneType)
    if (
        isinstance(index, list)
        and len(index) < _LONG_LIST
        and any(isinstance(x, kinds) for x in index)
    ):
        return tuple(index)
    return index if isinstance(index, tuple) else (index,)


def _as_tensor(item: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(item, device=device)
    # PyTorch reads uint8 as a mask, where NumPy reads it as positions.
    if tensor.dtype in (torch.bool, torch.uint8):
        return tensor.bool()
    return tensor if isinstance(item, Tensor) else tensor.long()


def decode(kinds: str, numbers: Sequence[int], arrays: Sequence[Any]) -> tuple[Any, ...]:
    index: list[Any] = []
    number, array = iter(numbers), iter(arrays)
    for kind in kinds:
        if kind == SLICE:
            index.append(slice(next(number), next(number), next(number)))
        elif kind in (INTEGER, TENSOR):
            index.append(next(number) if kind == INTEGER else next(array))
        else:
            index.append(None if kind == NEW_AXIS else Ellipsis)
    return tuple(index)


def pattern_of(index: Sequence[Any]) -> tuple[Item, ...]:
    """Say a decoded index in the terms of `getitem_backward`."""

    def item(x: Any) -> Item:
        if isinstance(x, Tensor):
            return Mask(tuple(x.shape)) if x.dtype is torch.bool else INTEGERS
        return Slice(x.start, x.stop, x.step) if isinstance(x, slice) else x

    pattern = tuple(map(item, index))
    return ONE_ARRAY if pattern == ONE_ARRAY else pattern


def gathers(item: object) -> bool:
    """Whether PyTorch copies for this item. A 0-d integer tensor selects a view, as an int does."""
    return isinstance(item, Tensor) and (item.ndim > 0 or item.dtype is torch.bool)


def to_numpy_order(result: Tensor, rank: int, index: Sequence[Any]) -> Tensor:
    """View PyTorch's ``x[index]``, for an `x` of `rank`, with its axes as NumPy orders them.

    Both put the axes of the index arrays first if something parts these arrays. But NumPy counts
    integers among them, and lets an ellipsis part them even if it stands for no axis.
    """
    advanced = [i for i, item in enumerate(index) if isinstance(item, (int, Tensor))]
    if advanced[-1] - advanced[0] < len(advanced):
        return result
    used = sum(
        item.ndim if isinstance(item, Tensor) and item.dtype is torch.bool else 1
        for item in index
        if item is not None and item is not Ellipsis
    )
    spare = rank - used
    kept = [
        spare if item is Ellipsis else int(item is None or isinstance(item, slice))
        for item in index
    ]
    places = {sum(kept[:i]) for i, item in enumerate(index) if gathers(item)}
    if len(places) > 1:
        return result
    start = places.pop()
    count = result.ndim - sum(kept) - (0 if any(item is Ellipsis for item in index) else spare)
    return result.movedim(tuple(range(start, start + count)), tuple(range(count)))
