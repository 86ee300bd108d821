"""Connectionist temporal classification."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._call.arrays import as_array, is_dask
from cupyloss._core import options
from cupyloss._core.blocks import Block, NDArray, blocks, part
from cupyloss._core.domains import NON_NEGATIVE
from cupyloss._core.dtypes import is_integer
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    LABEL_LISTS,
    PREDICTIONS,
    Array,
    Direction,
    Extent,
    Operand,
)
from cupyloss._core.own.lists import CtcProblem
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._core.spec import Call, Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Rows, Softmax

_LENGTHS = Operand(Extent.ROW, Direction.CONSTANT, NON_NEGATIVE)


class _Lattice:
    """State 2j is the blank before label j, and 2j + 1 that label. All sums are of logarithms."""

    def __init__(self, call: OwnCall, blank: int, normalises: bool) -> None:
        self.call, self.normalises, problem = call, normalises, call.problem
        self.logits = call.operands[FIRST_INPUT]
        frames, labels = (
            np.where(call.is_masked, 0, call.operands[slot]).astype(np.intp)
            for slot in problem.spec.row_inputs
        )
        self.frames, self.labels = frames, labels
        states = np.arange(2 * labels.max(initial=0) + 1)
        self.classes = np.full((len(frames), len(states)), blank)
        self.classes[:, 1::2] = call.operands[LABELS][:, : len(states) // 2]
        is_state = states <= 2 * labels[:, None]
        self.classes[~is_state] = blank
        self.is_frame = (np.arange(len(self.logits))[:, None] < frames)[..., None]
        self.skips = np.where(self.classes[:, 2:] != self.classes[:, :-2], 0, -np.inf)
        self.ends = np.where(is_state & (states >= 2 * labels[:, None] - 1), 0, -np.inf)

        self.emissions = np.empty((len(self.logits), *self.classes.shape))
        for block in self._blocks():
            classes = part(self.classes[None], block)
            part(self.emissions, block)[...] = np.take_along_axis(self._logs(block), classes, -1)
        self.emissions[~(self.is_frame & is_state)] = -np.inf

    def _blocks(self) -> Any:
        return blocks(self.logits.shape[:2], self.logits.shape[2] + self.classes.shape[1])

    def _logs(self, block: Block) -> NDArray:
        x = part(self.logits, block).astype(self.call.problem.real)
        if not self.normalises:
            return x
        softmax = Softmax(Rows(x.shape[-1], None, 1.0), x)
        return softmax.shifted - softmax.log_total

    @staticmethod
    def _step(before: NDArray, skips: NDArray) -> NDArray:
        after = before.copy()
        after[:, 1:] = np.logaddexp(after[:, 1:], before[:, :-1])
        after[:, 2:] = np.logaddexp(after[:, 2:], before[:, :-2] + skips)
        return after

    def forwards(self) -> tuple[NDArray, NDArray]:
        """Return the sums up to each state, and each sample's log-likelihood."""
        sums = np.empty_like(self.emissions)
        state = np.full(self.classes.shape, -np.inf)
        state[:, 0] = 0
        for frame, emissions in enumerate(self.emissions):
            sums[frame] = self._step(state, self.skips) + emissions
            state = np.where(self.is_frame[frame], sums[frame], state)
        return sums, np.logaddexp.reduce(state + self.ends, -1)

    def write_gradient(
        self, result: NDArray, sums: NDArray, totals: NDArray, factors: NDArray
    ) -> None:
        """`sums` become each state's share of all alignments."""
        state = self.ends
        for frame in reversed(range(len(sums))):
            sums[frame] = np.exp(sums[frame] + state - totals[:, None])
            earlier = self._step((state + self.emissions[frame])[:, ::-1], self.skips[:, ::-1])
            state = np.where(self.is_frame[frame], earlier[:, ::-1], state)
        factors = np.where(self.is_frame, factors[:, None], 0)
        for block in self._blocks():
            gradient = np.exp(self._logs(block), dtype=np.float64)
            frames, samples, _ = np.ix_(*map(np.arange, gradient.shape))
            np.subtract.at(
                gradient, (frames, samples, part(self.classes[None], block)), part(sums, block)
            )
            part(result, block)[...] = times(part(factors, block), gradient)


def _on_cpu(call: OwnCall, zero_infinity: bool, blank: int, normalises: bool) -> list[NDArray]:
    lattice = _Lattice(call, blank, normalises)
    sums, totals = lattice.forwards()
    shares = 1 / np.maximum(lattice.labels, 1) if call.problem.form.reduction == "mean" else 1
    is_dropped = call.is_masked | (zero_infinity & np.isneginf(totals))
    if (result := call.gradient(FIRST_INPUT)) is not None:
        factors = np.where(np.isfinite(totals), call.upstreams[0] * shares, np.nan)
        lattice.write_gradient(result, sums, totals, np.where(is_dropped, 0, factors))
    return [np.where(is_dropped, 0, (np.maximum(-totals, 0) if normalises else -totals) * shares)]


def _with_padded_labels(call: Call) -> Call:
    logits, labels, frames, lengths = call.arrays
    if is_dask(labels) or is_dask(lengths) or as_array("labels", labels)[0].ndim != 1:
        return call
    labels, lengths = (
        runtime.download(array) if runtime else array
        for array, runtime in (as_array("labels", labels), as_array("label_lengths", lengths))
    )
    if lengths.ndim != 1 or not is_integer(lengths.dtype):
        raise ValueError(
            "with labels in one run, label_lengths must hold an integer for each sample"
        )
    if (lengths < 0).any() or lengths.sum() != len(labels):
        raise IndexError(
            f"label_lengths must not be negative, and must add up to the {len(labels)} labels, "
            f"got {lengths.tolist()}"
        )
    is_label = np.arange(lengths.max(initial=0)) < lengths[:, None]
    padded = np.zeros(is_label.shape, labels.dtype)
    padded[is_label] = labels
    return call._replace(arrays=(logits, padded, frames, lengths))


def _settings(blank: int, zero_infinity: bool, *, normalises: bool) -> Settings:
    if (blank := options.integer("blank", blank)) < 0:
        raise ValueError(f"blank must be a class, from 0 on, got {blank}")
    return settings(
        flags=(options.flag("zero_infinity", zero_infinity), blank, normalises), axis=-1
    )


_FUNCTOR = Functor("ctc", "Ctc", _on_cpu, own_problem=CtcProblem)
_INPUTS = {
    "logits": PREDICTIONS,
    "labels": LABEL_LISTS,
    "input_lengths": _LENGTHS,
    "label_lengths": _LENGTHS,
}


@loss(_FUNCTOR, _INPUTS)
def _ctc_as_given(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    blank: int,
    zero_infinity: bool,
    reduction: Reduction,
    **shared: Unpack[Shared],
) -> Settings:
    """PyTorch's takes no log-softmax, so that priors or a penalty on the blank stay in force."""
    return _settings(blank, zero_infinity, normalises=False)


@loss(_FUNCTOR, _INPUTS, rewrite=_with_padded_labels)
def ctc_loss(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Negative log-likelihood of a sequence of labels, over all its alignments with the frames.

    As in PyTorch, the mean first divides each loss by its number of labels. A sample with too few
    frames for its labels has an infinite loss and a gradient of NaN. A length beyond its array, and
    a blank among the labels, are treated as a label out of range is.

    Parameters
    ----------
    logits : array of shape (time, batch, classes)
        Scores before the softmax. Log-probabilities give the same loss.
    labels : array of integers
        Of shape (batch, longest), with any padding. They may instead follow each other in one
        run, but a call then waits to read them on the host.
    input_lengths, label_lengths : array of integers
        How many frames, and how many labels, each sample has.
    blank : int
        The class that stands for no label.
    zero_infinity : bool
        Give a sample that cannot be aligned loss 0 and gradient 0.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.ctc_loss(np.zeros((2, 1, 2)), [[1]], [2], [1]).round(4)  # three of four paths
    np.float64(0.2877)
    """
    return _settings(blank, zero_infinity, normalises=True)
