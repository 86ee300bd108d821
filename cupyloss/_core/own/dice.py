"""Dice: one loss for each sample and class, summed over all other axes."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from cupyloss._core import dtypes
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import Probability
from cupyloss._core.functor import Functor, Variant
from cupyloss._core.layout import Shape
from cupyloss._core.problem import Problem
from cupyloss._core.slots import FIRST_INPUT

LOGITS, TARGETS = FIRST_INPUT, FIRST_INPUT + 2


class Activation(IntEnum):
    """Numbered as in ``kernels_src/own/dice.hip``."""

    NONE = 0
    SIGMOID = 1
    SOFTMAX = 2


class _ProbabilityOrIgnored(Probability):
    def __init__(self, ignored: int) -> None:
        self.ignored = ignored

    def is_outside(self, values: NDArray) -> NDArray:
        return super().is_outside(values) & (values.astype(np.float64) != self.ignored)


class DiceProblem(Problem):
    _ignorable = TARGETS

    @staticmethod
    def axes_of_loss(functor: Functor, variant: Variant, rank: int, axis: int | None) -> Shape:
        assert axis is not None
        _, _, per_sample = variant.flags
        if per_sample and axis == 0:
            raise ValueError(
                "axis 0 holds the samples, so it cannot hold the classes too: pass "
                "per_sample=False, or add an axis in front"
            )
        return (0, axis) if per_sample else (axis,)

    @property
    def by_labels(self) -> bool:
        return self.layouts[TARGETS].shape != self.shape

    @property
    def label_count(self) -> int:
        return self.length

    @property
    def pixel_axes(self) -> Shape:
        return tuple(i for i in range(len(self.shape)) if i not in self.loss_axes)

    def axes(self, slot: int) -> Shape:
        if slot == TARGETS and len(self.layouts[slot].shape) < len(self.shape):
            return super()._row_axes()
        return super().axes(slot)

    def _row_axes(self) -> Shape:
        return self.loss_axes

    def _check_inputs(self) -> None:
        if self.variant.flags[0] == Activation.SOFTMAX and self.length == 1:
            raise ValueError(
                f"logits {self.shape} have one class along axis {self.axis}, and its softmax is "
                f'always 1: pass activation="sigmoid"'
            )
        shape, _, dtype, _ = self.layouts[TARGETS]
        if not self.by_labels:
            if (ignored := self._possible_ignore_index()) is not None:
                self.domains[TARGETS] = _ProbabilityOrIgnored(ignored)
            return
        del self.domains[TARGETS]
        without = tuple(n for i, n in enumerate(self.shape) if i != self.axis)
        if shape not in (
            without,
            tuple(1 if i == self.axis else n for i, n in enumerate(self.shape)),
        ):
            raise ValueError(
                f"targets must be masks of the shape of logits, {self.shape}, or labels of shape "
                f"{without}, got {shape}"
            )
        if not dtypes.is_integer(dtype):
            raise TypeError(
                f"targets of shape {shape} are labels, and must have an integer dtype, got "
                f"{dtype}; pass targets.astype(int), or masks of the shape of logits, {self.shape}"
            )
