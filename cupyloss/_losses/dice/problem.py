"""The shapes of a call of Dice: one loss for each sample and class, over all other axes."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from cupyloss._core import dtypes
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import Probability
from cupyloss._core.functor import Variant
from cupyloss._core.layout import Shape
from cupyloss._core.problem import Problem
from cupyloss._core.slots import FIRST_INPUT, SAMPLE_WEIGHT, gradient_slot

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


def _first_class(variant: Variant, classes: int) -> int:
    """A single class is the foreground."""
    return 1 if not variant.flags[3] and classes > 1 else 0


def samples(variant: Variant, shape: Shape, axis: int | None) -> dict[int, int]:
    assert axis is not None
    classes, per_sample = {axis: shape[axis] - _first_class(variant, shape[axis])}, variant.flags[2]
    if per_sample and axis == 0:
        raise ValueError(
            "axis 0 holds the samples, so it cannot hold the classes too: pass "
            "per_sample=False, or add an axis in front"
        )
    return {0: shape[0], **classes} if per_sample else classes


class DiceProblem(Problem):
    _ignorable = TARGETS

    @property
    def by_labels(self) -> bool:
        """With a single class the only label would be 0, so the targets are its mask."""
        return self.length != 1 and self.layouts[TARGETS].shape != self.shape

    @property
    def first_class(self) -> int:
        """The first that has a loss."""
        return _first_class(self.variant, self.length)

    @property
    def label_count(self) -> int:
        return self.length

    @property
    def pixel_axes(self) -> Shape:
        return tuple(i for i in range(len(self.shape)) if i not in self.loss_axes)

    def axes(self, slot: int) -> Shape:
        is_target = slot in (TARGETS, gradient_slot(TARGETS))
        if is_target and len(self.layouts[TARGETS].shape) < len(self.shape):
            return tuple(i for i in range(len(self.shape)) if i != self.axis)
        return super().axes(slot)

    def with_background(self, factors: NDArray) -> NDArray:
        """Give factors of the unreduced loss a 0 for class 0, if that class has no loss."""
        if not self.first_class:
            return factors
        every = np.zeros((*self.loss_shape[:-1], self.length), factors.dtype)
        every[..., 1:] = factors
        return every

    def full_shape(self, slot: int) -> Shape:
        if self._lacks_background(slot):
            return tuple(n if i in self.loss_axes else 1 for i, n in enumerate(self.shape))
        return super().full_shape(slot)

    def in_full(self, slot: int, values: NDArray) -> NDArray:
        lacks = self._lacks_background(slot)
        return super().in_full(slot, self.with_background(values) if lacks else values)

    def _lacks_background(self, slot: int) -> bool:
        return bool(self.first_class) and slot in (SAMPLE_WEIGHT, *self.spec.upstreams)

    def _check_inputs(self) -> None:
        if self.variant.flags[0] == Activation.SOFTMAX and self.length == 1:
            raise ValueError(
                f"logits {self.shape} have one class along axis {self.axis}, and its softmax is "
                f'always 1: pass activation="sigmoid"'
            )
        shape, _, dtype, _ = self.layouts[TARGETS]
        without = tuple(n for i, n in enumerate(self.shape) if i != self.axis)
        column = tuple(1 if i == self.axis else n for i, n in enumerate(self.shape))
        if shape not in (self.shape, without, column):
            raise ValueError(
                f"targets must be masks of the shape of logits, {self.shape}, or "
                f"{'labels' if self.by_labels else 'a mask'} of shape {without}, got {shape}"
            )
        if not self.by_labels:
            if (ignored := self._possible_ignore_index()) is not None:
                self.domains[TARGETS] = _ProbabilityOrIgnored(ignored)
            return
        del self.domains[TARGETS]
        if not dtypes.is_integer(dtype):
            raise TypeError(
                f"targets of shape {shape} are labels, and must have an integer dtype, got "
                f"{dtype}; pass targets.astype(int), or masks of the shape of logits, {self.shape}"
            )
