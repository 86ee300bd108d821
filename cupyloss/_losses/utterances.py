"""What CTC and RNN-T share: each sample has some frames, and a padded list of labels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import NON_NEGATIVE
from cupyloss._core.functor import Variant
from cupyloss._core.layout import Shape
from cupyloss._core.lists import Fetch, ListProblem
from cupyloss._core.operands import LABEL_LISTS, PREDICTIONS, Direction, Extent, Operand
from cupyloss._core.problem import Stage
from cupyloss._core.slots import LABELS
from cupyloss._cpu.own import OwnCall
from cupyloss._plan.builder import Builder

_LENGTHS = Operand(Extent.ROW, Direction.CONSTANT, NON_NEGATIVE)
TRANSCRIPTS = {"labels": LABEL_LISTS, "input_lengths": _LENGTHS, "label_lengths": _LENGTHS}
INPUTS = {"logits": PREDICTIONS, **TRANSCRIPTS}


class UtteranceProblem(ListProblem):
    """Its first two flags are the blank, and whether that may be a label too.

    The second axis of the labels counts as that of the classes: neither is ever cut.
    """

    AXES: tuple[str, ...]
    """Those of the logits. They include "batch" and "time", and the classes come last."""

    @classmethod
    def samples(cls, variant: Variant, shape: Shape, axis: int | None) -> dict[int, int]:
        if len(shape) != len(cls.AXES):
            raise ValueError(
                f"logits must have the axes ({', '.join(cls.AXES)}), got {len(shape)} axes"
            )
        return {(batch := cls.AXES.index("batch")): shape[batch]}

    @property
    @abstractmethod
    def most_labels(self) -> int:
        """How many a sample can have."""

    @property
    def whole_axes(self) -> Shape:
        return tuple(axis for axis in range(len(self.AXES)) if axis not in self.loss_axes)

    @property
    def classes(self) -> int:
        """How many a label is one of."""
        return self.length

    @property
    def width(self) -> int:
        """The length of a padded row of labels."""
        return self.layouts[LABELS].shape[1]

    def axes(self, slot: int) -> Shape:
        return (*self.loss_axes, len(self.AXES) - 1) if slot == LABELS else super().axes(slot)

    def check_lists(self, slot: int, fetch: Fetch) -> None:
        frames, label_lengths = self.spec.row_inputs
        if slot == LABELS:
            lengths = self._per_sample(fetch(label_lengths))
            lengths = np.where(lengths <= self.most_labels, lengths, 0)
            labels = fetch(LABELS)[:, : int(lengths.max(initial=0))]
            is_bad, wanted = (labels < 0) | (labels >= self.classes), f"in [0, {self.classes})"
            if not self.variant.flags[1]:
                is_bad |= labels == self.blank
                wanted += f", and not the blank, {self.blank}"
            is_bad &= np.arange(labels.shape[1]) < lengths
        else:
            most, what = self.most_labels, "labels"
            if slot == frames:
                most, what = self.shape[self.AXES.index("time")], "frames"
            lengths = self._per_sample(fetch(slot))
            is_bad = (lengths < 0) | (lengths > most)
            wanted = f"in [0, {most}], since the arrays have room for that many {what}"
        self._refuse(slot, is_bad, (), fetch, wanted)

    def _per_sample(self, lengths: NDArray) -> NDArray:
        return np.broadcast_to(lengths, self.loss_shape)[:, None]

    def _check_inputs(self) -> None:
        for slot in (LABELS, *self.spec.row_inputs):
            self._check_integers(slot)
        check_rows(self.names[LABELS], self.layouts[LABELS].shape, *self.loss_shape)
        self.blank = blank_among(self.classes, self.variant.flags[0])


def check_rows(name: str, shape: Shape, batch: int) -> None:
    if len(shape) != 2 or shape[0] != batch:
        raise ValueError(
            f"{name} must have shape (batch, longest), with a padded row for each of the {batch} "
            f"samples, got {shape}"
        )


def blank_among(classes: int, blank: int) -> int:
    """A negative `blank` counts from the end."""
    if not -classes <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
    return blank + classes if blank < 0 else blank


def reserve_lattice(builder: Builder, buffers: Mapping[str, int]) -> tuple[Stage, bool]:
    """Return the stage, and whether the lattice is also summed backwards, into the "partials"."""
    stage = builder.share_workspace()
    both_ways = bool(builder.problem.request.differentiated) or stage is Stage.FORWARD
    for name, nbytes in buffers.items():
        builder.reserve(name, nbytes if both_ways or name != "partials" else 0)
    return stage, both_ways


def lengths_of(call: OwnCall) -> list[NDArray]:
    """The frames and the labels of each sample. A masked one has none."""
    return [
        np.where(call.is_masked, 0, call.operands[slot]).astype(np.intp)
        for slot in call.problem.spec.row_inputs
    ]


def counting(lengths: NDArray) -> tuple[NDArray, NDArray]:
    """For the items of runs with these lengths, return the run of each and its place in it."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (lengths.cumsum() - lengths)[runs]
