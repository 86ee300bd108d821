"""Cut arrays into blocks whose temporaries stay in the processor's cache."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from cupyloss._core.layout import Shape

NDArray = np.ndarray[Any, np.dtype[Any]]
Block = tuple[slice, ...]
"""A cut of each leading axis. With none, it is the whole array."""

BLOCK_ELEMENTS = 1 << 17


def blocks(shape: Shape, row_length: int = 1) -> Iterable[Block]:
    """Cover `shape` in C order, where each position stands for `row_length` elements."""
    warm_allocator()
    size, room = prod(shape), BLOCK_ELEMENTS // (row_length or 1) or 1
    if size <= room:
        return [()] if size else []
    cuts: list[list[slice]] = []
    for length in reversed(shape):
        cuts.insert(0, [slice(start, start + room) for start in range(0, length, room)])
        room = max(room // length, 1)
    return product(*cuts)


def part(array: NDArray, block: Block) -> NDArray:
    """Return the view of `array` in `block`. Axes along which it broadcasts stay whole."""
    if not block:
        return array
    if 1 not in array.shape[: len(block)]:
        return array[block]
    cuts = zip(block, array.shape, strict=False)
    return array[tuple(slice(None) if length == 1 else cut for cut, length in cuts)]


def first_set(flags: NDArray, block: Block) -> Shape:
    """Return where in the whole array the first true one of a block's `flags` lies."""
    position = np.unravel_index(flags.argmax(), flags.shape)
    starts = [cut.start for cut in block] or [0] * flags.ndim
    return tuple(start + int(i) for start, i in zip(starts, position, strict=True))


@cache
def warm_allocator() -> None:
    """Stop glibc from returning each block's temporaries to the system, to be faulted in again.

    It keeps up to twice the largest allocation that it has seen freed. No page of this is touched.
    """
    np.empty(16 * BLOCK_ELEMENTS)
