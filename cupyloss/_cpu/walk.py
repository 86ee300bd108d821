"""How the NumPy path walks a loss's operands: all that the calls of one problem have in common."""

from __future__ import annotations

from math import prod

from cupyloss._core import blocks
from cupyloss._core.layout import Shape
from cupyloss._core.problem import Problem
from cupyloss._core.replay import Sized
from cupyloss._core.slots import CLASS_WEIGHT, DIVISOR, VALUE, WORKSPACE, gradient_slot

# NumPy pays for each run of adjacent elements, so transposing gains if short runs become long.
_SHORT_RUN, _LONG_RUN = 12, 64
# A row in pieces is read several times, so it is kept whole up to the largest vocabularies.
_BLOCKS_PER_ROW = 2


class BlockWalk(Sized):
    def __init__(self, problem: Problem) -> None:
        blocks.warm_allocator()
        axis = problem.axis if problem.functor.reduces_rows else None
        room, strides = blocks.BLOCK_ELEMENTS, problem.strides(problem.spec.slots[0])
        order = sorted(range(len(strides)), key=lambda i: (i == axis, -abs(strides[i])))
        self.order = tuple(order) or (0,)
        """The axes from slowest to fastest, and the row's last."""
        shape = tuple(problem.shape[i] for i in order) or (1,)
        self.rows, self.row_length = (shape, 1) if axis is None else (shape[:-1], shape[-1])
        self.cuts = [slice(None)]
        """The pieces of a row."""
        if self.row_length > _BLOCKS_PER_ROW * room:
            self.cuts = [slice(start, start + room) for start in range(0, self.row_length, room)]

        whole = (CLASS_WEIGHT, DIVISOR, WORKSPACE, *([VALUE] if problem.reduced else []))
        self.shapes = {s: problem.full_shape(s) or (1,) for s in problem.layouts if s not in whole}
        """Of the operands that are cut into blocks."""
        self.folds = tuple(map(gradient_slot, problem.folded))
        self.sweeps: dict[Shape, list[int]] = {}
        """By the axes that their gradients are summed over, the results of each walk."""
        for slot in self.folds:
            own = [self.shapes[slot][i] for i in self.order]
            summed = tuple(i for i, length in enumerate(self.rows) if own[i] != length)
            self.sweeps.setdefault(summed, []).append(slot)
        first = self.sweeps.setdefault(next(iter(self.sweeps), ()), [])
        first += [slot for slot in problem.request.results if slot not in self.folds]
        self.is_one_block = not self.folds and 0 < prod(shape) <= room
        """Such a call is spared the walk, which would take a third of its time."""

        is_strided = axis is not None and any(0 < abs(s) < abs(strides[axis]) for s in strides)
        rows_in_block = min(prod(self.rows), room // (self.row_length or 1))
        is_short = 1 < self.row_length <= _SHORT_RUN
        self.by_columns = rows_in_block >= _LONG_RUN and (is_strided or is_short)
