"""Weights, masks and reductions around the NumPy maths of a loss that fits no skeleton."""

from __future__ import annotations

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.problem import Problem
from cupyloss._core.slots import DIVISOR, SAMPLE_WEIGHT, gradient_slot


class OwnCall:
    """The maths takes this, its numbers and its flags. It writes the gradients that are wanted,
    and returns each result unreduced and for a weight of 1."""

    def __init__(
        self, problem: Problem, operands: dict[int, NDArray], numbers: tuple[float, ...]
    ) -> None:
        self.problem, self.operands, self._numbers = problem, operands, numbers[2:]
        divisor = np.float64(operands.get(DIVISOR, 1))
        self._weight, self._scale = self._per_sample(SAMPLE_WEIGHT), numbers[0] / divisor
        self._is_weightless = (self._weight == 0) | problem.form.masks_all
        upstreams = [self._per_sample(slot) for slot in problem.spec.upstreams]
        are_zero = [self._is_weightless | (numbers[1] == 0) | (x == 0) for x in upstreams]
        factor = numbers[1] / divisor * self._weight
        self.upstreams = [
            np.where(is_zero, 0, factor * x) for is_zero, x in zip(are_zero, upstreams, strict=True)
        ]
        """The factor of each sample's gradient, for each result. A 0 must win over NaN."""
        has_value = any(slot in operands for slot in problem.spec.values)
        self.is_masked = self._is_weightless if has_value else np.logical_and.reduce(are_zero)
        """Whether no result depends on a sample. Its labels are then unchecked."""

    def gradient(self, slot: int) -> NDArray | None:
        """Where the gradient of the input in `slot` goes, if it is wanted."""
        return self.operands.get(gradient_slot(slot))

    def run(self) -> None:
        problem = self.problem
        results = problem.functor.numpy(self, *self._numbers, *problem.variant.flags)
        for slot, values in zip(problem.spec.values, results, strict=True):
            if slot in self.operands:
                weighed = values * self._weight
                if problem.reduced:
                    total = np.where(self._is_weightless, 0, weighed).sum() * self._scale
                else:
                    total = np.where(self._is_weightless, 0, weighed * self._scale)
                self.operands[slot][...] = total

    def _per_sample(self, slot: int) -> NDArray:
        values = np.asarray(self.operands.get(slot, 1), np.float64)
        return np.broadcast_to(values, self.problem.loss_shape)
