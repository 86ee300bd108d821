"""Losses with a list of labels for each sample: multi-label margin, and CTC."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from cupyloss._core import dtypes
from cupyloss._core.blocks import Block, NDArray, blocks, first_set, part
from cupyloss._core.functor import Functor, Variant
from cupyloss._core.layout import Layout, Shape
from cupyloss._core.problem import Form, Problem
from cupyloss._core.slots import LABELS, SAMPLE_WEIGHT

Fetch: TypeAlias = Callable[[int], NDArray]
"""Returns the array in a slot on the host, which may mean a wait for the GPU."""

TIME, BATCH, CLASSES = range(3)


class ListProblem(Problem, ABC):
    """Whatever follows the end of a list is padding, and may hold anything."""

    @abstractmethod
    def check_lists(self, slot: int, fetch: Fetch) -> None:
        """Raise for the first bad value in a sample that no weight of 0 masks."""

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
        if SAMPLE_WEIGHT in self.layouts:
            weights = np.broadcast_to(fetch(SAMPLE_WEIGHT), self.loss_shape)
            is_bad = is_bad & (part(weights, block) != 0)[..., None]
        if is_bad.any():
            at, values = first_set(is_bad, block and (*block, slice(0, None))), fetch(slot)
            if slot != LABELS:
                at = at[:1] if values.size > 1 else (0,) * values.ndim
            name = self.names[slot]
            raise IndexError(f"{name}{list(at) or ''} is {values[at]}, but it must be {wanted}")


class MultilabelProblem(ListProblem):
    def __init__(self, form: Form, given: Mapping[int, Layout]) -> None:
        super().__init__(form, given)
        self.rereads_inputs = True

    @staticmethod
    def axes_of_loss(functor: Functor, variant: Variant, rank: int, axis: int | None) -> Shape:
        return tuple(range(rank - 1))

    def check_lists(self, slot: int, fetch: Fetch) -> None:
        wanted = f"in [0, {self.length}), or the -1 that ends a list"
        every = fetch(LABELS)
        for block in blocks(self.loss_shape, self.length):
            labels = part(every, block)
            is_bad = is_listed(labels) & ((labels < 0) | (labels >= self.length))
            self._refuse(LABELS, is_bad, block, fetch, wanted)

    def _check_inputs(self) -> None:
        self._check_integers(LABELS)
        if (shape := self.layouts[LABELS].shape) != self.shape:
            raise ValueError(
                f"labels must have the shape of scores, {self.shape}, got {shape}: each row lists "
                f"its classes, and is filled up with -1"
            )


def is_listed(labels: NDArray) -> NDArray:
    """Which entries come before the first -1 of their row."""
    return np.logical_and.accumulate(labels != -1, axis=-1)


class CtcProblem(ListProblem):
    """The second axis of the labels counts as that of the classes: neither is ever cut."""

    @staticmethod
    def axes_of_loss(functor: Functor, variant: Variant, rank: int, axis: int | None) -> Shape:
        if rank != 3:
            raise ValueError(f"logits must have the axes (time, batch, classes), got {rank} axes")
        return (BATCH,)

    @property
    def whole_axes(self) -> Shape:
        return (TIME, CLASSES)

    @property
    def blank(self) -> int:
        return int(self.variant.flags[1])

    @property
    def longest(self) -> int:
        """The most labels that a sample can have."""
        return self.layouts[LABELS].shape[1]

    def axes(self, slot: int) -> Shape:
        return (BATCH, CLASSES) if slot == LABELS else super().axes(slot)

    def check_lists(self, slot: int, fetch: Fetch) -> None:
        frames, label_lengths = self.spec.row_inputs
        if slot == LABELS:
            labels, lengths = fetch(LABELS), self._per_sample(fetch(label_lengths))
            is_bad = (labels < 0) | (labels >= self.length) | (labels == self.blank)
            is_bad &= np.arange(self.longest) < np.where(lengths <= self.longest, lengths, 0)
            wanted = f"in [0, {self.length}), and not the blank, {self.blank}"
        else:
            most = self.shape[TIME] if slot == frames else self.longest
            lengths = self._per_sample(fetch(slot))
            is_bad = (lengths < 0) | (lengths > most)
            wanted = f"in [0, {most}], the length of {'logits' if slot == frames else 'labels'}"
        self._refuse(slot, is_bad, (), fetch, wanted)

    def _per_sample(self, lengths: NDArray) -> NDArray:
        return np.broadcast_to(lengths, self.loss_shape)[:, None]

    def _row_axes(self) -> Shape:
        return self.loss_axes

    def _check_inputs(self) -> None:
        for slot in (LABELS, *self.spec.row_inputs):
            self._check_integers(slot)
        shape = self.layouts[LABELS].shape
        if len(shape) != 2 or shape[0] != self.shape[BATCH]:
            raise ValueError(
                f"labels must have shape (batch, longest), with a padded row for each of the "
                f"{self.shape[BATCH]} samples of logits {self.shape}, got {shape}"
            )
        if self.blank >= self.length:
            raise ValueError(f"blank must be in [0, {self.length}), got {self.blank}")
