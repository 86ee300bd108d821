"""The base of the problems whose labels are a padded list for each sample."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np

from cupyloss._core import dtypes
from cupyloss._core.blocks import Block, NDArray, first_set, part
from cupyloss._core.problem import Problem
from cupyloss._core.slots import LABELS

Fetch: TypeAlias = Callable[[int], NDArray]
"""Returns the array in a slot on the host, which may mean a wait for the GPU."""


class ListProblem(Problem, ABC):
    """Whatever follows the end of a list is padding, and may hold anything."""

    @abstractmethod
    def check_lists(self, slot: int, fetch: Fetch) -> None:
        """Raise for the first bad value in a sample that is not masked."""

    def _check_integers(self, slot: int) -> None:
        if not dtypes.is_integer(dtype := self.layouts[slot].dtype) and self.layouts[slot].size:
            name = self.names[slot]
            raise TypeError(
                f"{name} must have an integer dtype, got {dtype}; pass {name}.astype(int), or "
                f"{name}.long() for a PyTorch tensor"
            )

    def _refuse(self, slot: int, is_bad: NDArray, block: Block, fetch: Fetch, wanted: str) -> None:
        """`is_bad` has the axes of the unreduced loss, and then one along the lists."""
        if self.form.masks_all or not is_bad.any():
            return
        for mask in self.masks:
            counts = reduce(np.logical_or, [np.asarray(fetch(slot)) != 0 for slot in mask])
            is_bad = is_bad & part(np.broadcast_to(counts, self.loss_shape), block)[..., None]
        if is_bad.any():
            at, values = first_set(is_bad, block and (*block, slice(0, None))), fetch(slot)
            if slot != LABELS:
                at = at[:1] if values.size > 1 else (0,) * values.ndim
            name = self.names[slot]
            raise IndexError(f"{name}{list(at) or ''} is {values[at]}, but it must be {wanted}")
