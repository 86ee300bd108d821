"""CTC in NumPy, on a lattice that holds no padding.

A sample of n labels has n + 1 pairs of states: a blank, and the label after it. The last pair has
no label, which keeps each sample apart from the next. A frame's row holds the pairs of all samples
that reach this frame. The longest samples come first, so each row is a prefix of the one before.
All sums are of logarithms.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cupyloss._core.blocks import NDArray, blocks, part
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._cpu.maths import times
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.utterances import counting, lengths_of


class _Frames(NamedTuple):
    """A block of the frames of some samples, whose pairs lie together in the lattice."""

    frames: NDArray
    samples: NDArray
    logs: NDArray
    """The log-probabilities of the classes, with a row for each of `frames`."""
    pairs: slice
    owners: NDArray
    """For each pair, its row of `logs`."""
    classes: NDArray
    """For each pair, the class of its label."""


class _Lattice:
    def __init__(self, call: OwnCall, blank: int, normalises: bool) -> None:
        self.real, self.blank, self.normalises = call.problem.real, blank, normalises
        self.logits = call.operands[FIRST_INPUT]
        self.frames, self.labels = lengths_of(call)
        self.order = np.argsort(-self.frames, kind="stable")
        self.widths = self.labels[self.order] + 1
        edges = np.append(0, self.widths.cumsum())
        self.firsts, self.lasts = edges[:-1], edges[1:] - 1
        ranks, places = counting(self.widths)
        self.samples = self.order[ranks]
        self.has_label = places < self.labels[self.samples]
        self.classes = np.full(len(places), blank)
        self.classes[self.has_label] = call.operands[LABELS][
            self.samples[self.has_label], places[self.has_label]
        ]
        self.may_skip = np.append(self.classes != np.roll(self.classes, 1), False)
        """Whether a pair's label may follow the one before it with no blank between them."""

        self.reaching = len(self.frames) - np.bincount(self.frames).cumsum()[:-1]
        """How many samples reach each frame."""
        starts = np.append(0, edges[self.reaching].cumsum()).tolist()
        self.rows = [(stop - start, slice(start, stop)) for start, stop in pairwise(starts)]
        self.emissions = np.empty((2, starts[-1]))
        for own in self._blocks():
            self.emissions[0, own.pairs] = own.logs[own.owners, blank]
            self.emissions[1, own.pairs] = own.logs[own.owners, own.classes]

    def _blocks(self) -> Iterator[_Frames]:
        every, start = counting(self.reaching), 0
        classes = self.logits.shape[2]
        for block in blocks(every[0].shape, classes + self.widths.max(initial=0)):
            frames, ranks = (part(x, block) for x in every)
            logs = self.logits[frames, self.order[ranks]].astype(self.real, copy=False)
            if self.normalises:
                softmax = Softmax(Rows(classes, None, 1.0), logs)
                logs = softmax.shifted - softmax.log_total
            owners, places = counting(self.widths[ranks])
            labels = self.classes[self.firsts[ranks][owners] + places]
            pairs = slice(start, start := start + len(owners))
            yield _Frames(frames, self.order[ranks], logs, pairs, owners, labels)

    def _nothing(self) -> NDArray:
        """The states of a row, with a spare one for the neighbour of its first or last pair."""
        return np.full(len(self.classes) + 1, -np.inf)

    def forwards(self) -> tuple[NDArray, NDArray]:
        """Return the sums up to each state, and each sample's log-likelihood."""
        sums, blanks, before = np.empty_like(self.emissions), self._nothing(), self._nothing()
        labels, (of_blanks, of_labels) = before[1:], self.emissions
        blanks[self.firsts] = 0
        for n, row in self.rows:
            entered = np.logaddexp(blanks[:n], before[:n])
            own = np.logaddexp(labels[:n], np.where(self.may_skip[:n], entered, blanks[:n]))
            np.add(own, of_labels[row], out=labels[:n], where=self.has_label[:n])
            np.add(entered, of_blanks[row], out=blanks[:n])
            sums[0, row], sums[1, row] = blanks[:n], labels[:n]
        totals = np.empty(len(self.order))
        totals[self.order] = np.logaddexp(blanks[self.lasts], before[self.lasts])
        return sums, totals

    def add_backwards(self, sums: NDArray, totals: NDArray) -> None:
        """Make `sums` the logarithm of each state's share of all alignments."""
        blanks, labels, ahead = self._nothing(), self._nothing(), self._nothing()
        of_blanks, of_labels = self.emissions
        blanks[self.lasts] = -totals[self.order]
        labels[:-1] = np.where(self.has_label, blanks[1:], -np.inf)
        for n, row in reversed(self.rows):
            sums[0, row] += blanks[:n]
            sums[1, row] += labels[:n]
            np.add(blanks[:n], of_blanks[row], out=ahead[:n])
            own = labels[:n] + of_labels[row]
            np.logaddexp(ahead[:n], own, out=blanks[:n])
            onwards = np.where(self.may_skip[1 : n + 1], blanks[1 : n + 1], ahead[1 : n + 1])
            np.logaddexp(own, onwards, out=labels[:n], where=self.has_label[:n])

    def write_gradient(self, result: NDArray, shares: NDArray, factors: NDArray) -> None:
        for own in self._blocks():
            gradient, visits = np.exp(own.logs, dtype=np.float64), np.exp(shares[:, own.pairs])
            gradient[:, self.blank] -= np.bincount(own.owners, visits[0])
            at_labels = own.owners * gradient.shape[1] + own.classes
            np.subtract.at(gradient.reshape(-1), at_labels, visits[1])
            result[own.frames, own.samples] = times(factors[own.samples, None], gradient)
        result[np.arange(len(result))[:, None] >= self.frames] = 0


def run(call: OwnCall, blank: int, _: bool, normalises: bool, zero_infinity: bool) -> list[NDArray]:
    lattice = _Lattice(call, blank, normalises)
    sums, totals = lattice.forwards()
    shares = 1 / np.maximum(lattice.labels, 1) if call.problem.form.reduction == "mean" else 1
    is_dropped = zero_infinity & np.isneginf(totals)
    if (result := call.gradient(FIRST_INPUT)) is not None:
        factors = times(call.upstreams[0], np.where(np.isfinite(totals), shares, np.nan))
        lattice.add_backwards(sums, totals)
        lattice.write_gradient(result, sums, np.where(is_dropped, 0, factors))
    return [np.where(is_dropped, 0, (np.maximum(-totals, 0) if normalises else -totals) * shares)]
