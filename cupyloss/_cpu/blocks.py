"""Cut arrays into blocks whose temporaries stay in the processor's cache."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from cupyloss._layout import Shape

NDArray = np.ndarray[Any, np.dtype[Any]]
Block = tuple[slice, ...]

BLOCK_ELEMENTS = 1 << 15


def blocks(shape: Shape, row_length: int = 1) -> Iterator[Block]:
    """Cover `shape` in C order, where each position stands for `row_length` elements."""
    if 0 in shape:
        return
    room = max(BLOCK_ELEMENTS // max(row_length, 1), 1)
    steps: list[int] = []
    for length in reversed(shape):
        steps.insert(0, min(length, room))
        room = max(room // length, 1)
    yield from product(
        *(
            [slice(start, start + step) for start in range(0, length, step)]
            for length, step in zip(shape, steps, strict=True)
        )
    )


def part(array: NDArray, block: Block) -> NDArray:
    """Return the view of `array` in `block`. Axes along which it broadcasts stay whole."""
    cuts = zip(block, array.shape, strict=False)
    return array[tuple(slice(None) if length == 1 else cut for cut, length in cuts)]
