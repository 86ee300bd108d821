"""The shapes of a call of CTC, and the values that its labels and lengths may have."""

from __future__ import annotations

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Variant
from cupyloss._core.layout import Shape
from cupyloss._core.lists import Fetch, ListProblem
from cupyloss._core.slots import LABELS

TIME, BATCH, CLASSES = range(3)


def samples(variant: Variant, shape: Shape, axis: int | None) -> dict[int, int]:
    if len(shape) != 3:
        raise ValueError(f"logits must have the axes (time, batch, classes), got {len(shape)} axes")
    return {BATCH: shape[BATCH]}


class CtcProblem(ListProblem):
    """The second axis of the labels counts as that of the classes: neither is ever cut."""

    @property
    def whole_axes(self) -> Shape:
        return (TIME, CLASSES)

    @property
    def blank(self) -> int:
        return int(self.variant.flags[1])

    @property
    def width(self) -> int:
        """The length of a padded row of labels."""
        return self.layouts[LABELS].shape[1]

    def axes(self, slot: int) -> Shape:
        return (BATCH, CLASSES) if slot == LABELS else super().axes(slot)

    def check_lists(self, slot: int, fetch: Fetch) -> None:
        frames, label_lengths = self.spec.row_inputs
        if slot == LABELS:
            lengths = self._per_sample(fetch(label_lengths))
            lengths = np.where(lengths <= self.width, lengths, 0)
            labels = fetch(LABELS)[:, : int(lengths.max(initial=0))]
            is_bad, wanted = (labels < 0) | (labels >= self.length), f"in [0, {self.length})"
            # PyTorch's CTC, which takes no log-softmax, lets the blank be a label too.
            if self.variant.flags[2]:
                is_bad |= labels == self.blank
                wanted += f", and not the blank, {self.blank}"
            is_bad &= np.arange(labels.shape[1]) < lengths
        else:
            most = self.shape[TIME] if slot == frames else self.width
            lengths = self._per_sample(fetch(slot))
            is_bad = (lengths < 0) | (lengths > most)
            wanted = f"in [0, {most}], the length of {'logits' if slot == frames else 'labels'}"
        self._refuse(slot, is_bad, (), fetch, wanted)

    def _per_sample(self, lengths: NDArray) -> NDArray:
        return np.broadcast_to(lengths, self.loss_shape)[:, None]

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
