"""RNN-T in NumPy, on a lattice that holds no padding.

Cell (t, u) of a sample is frame t after u labels. The cells of all samples are numbered in one run,
and two more stand for what lies outside. No cell depends on another with the same t + u, so each
such diagonal is one step for the whole batch. All sums are of logarithms.

Where an array has two rows, the first is for a cell's blank, and the second for its label.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cupyloss._core.blocks import NDArray, blocks
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._cpu.maths import times
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.utterances import counting, lengths_of

# No path passes through the first. All paths begin and end in the second.
_NOWHERE, _TERMINUS = -2, -1


def _sums(diagonals: Iterable[NDArray], neighbours: NDArray, steps: NDArray) -> NDArray:
    """Each cell's sum is that of its two `neighbours`, each with the step from there."""
    sums = np.append(np.empty(steps.shape[1]), [-np.inf, 0])
    for cells in diagonals:
        sums[cells] = np.logaddexp(*(sums[neighbours[:, cells]] + steps[:, cells]))
    return sums


class _Lattice:
    def __init__(self, call: OwnCall, blank: int, normalises: bool, has_pairs: bool) -> None:
        self.real, self.normalises = call.problem.real, normalises
        self.logits = call.operands[FIRST_INPUT]
        self.frames, self.labels = lengths_of(call)
        self.samples, places = counting(self.frames * (self.labels + 1))
        self.widths = self.labels[self.samples] + 1
        self.t, self.u = np.divmod(places, self.widths)
        self.has_label = self.u + 1 < self.widths
        order = np.argsort(self.t + self.u, kind="stable")
        self.diagonals = np.split(order, np.bincount(self.t + self.u).cumsum()[:-1])

        self.classes = np.full((2, len(places)), 0 if has_pairs else blank % self.logits.shape[3])
        labelled = self.samples[self.has_label], self.u[self.has_label]
        self.classes[1, self.has_label] = 1 if has_pairs else call.operands[LABELS][labelled]
        self.emissions = np.empty(self.classes.shape)
        self.normalisers = np.zeros((2, len(places), 1), self.real)
        """Each cell's top logit, and the logarithm of its total."""
        for cells in self._blocks():
            if normalises:
                softmax = Softmax(Rows(self.logits.shape[3], None, 1.0), self._read(cells))
                self.normalisers[:, cells] = softmax.top, softmax.log_total
            own = self.logits[(*self._index(cells), self.classes[:, cells])].astype(self.real)
            top, log_total = self.normalisers[:, cells, 0]
            self.emissions[:, cells] = (own - top) - log_total
        self.emissions[1, ~self.has_label] = -np.inf

        numbers, has_frame = np.arange(len(places)), self.t + 1 < self.frames[self.samples]
        ends = np.where(self.has_label, _NOWHERE, _TERMINUS)
        self.next = np.array(
            [
                np.where(has_frame, numbers + self.widths, ends),
                np.where(self.has_label, numbers + 1, _NOWHERE),
            ]
        )
        self.remainders = _sums(reversed(self.diagonals), self.next, self.emissions)
        """Of the paths from each cell to the end."""
        self.log_likelihoods = np.where(self.labels > 0, -np.inf, 0)
        self.log_likelihoods[self.frames > 0] = self.remainders[np.flatnonzero(places == 0)]

    def _blocks(self) -> Iterator[slice]:
        for block in blocks(self.samples.shape, self.logits.shape[3]):
            yield block[0] if block else slice(None)

    def _index(self, cells: slice) -> tuple[NDArray, ...]:
        return self.samples[cells], self.t[cells], self.u[cells]

    def _read(self, cells: slice) -> NDArray:
        return self.logits[self._index(cells)].astype(self.real, copy=False)

    def _exits(self) -> NDArray:
        """The share of all paths that leave each cell."""
        numbers, starts = np.arange(len(self.t)), np.where(self.u > 0, _NOWHERE, _TERMINUS)
        last = np.array(
            [
                np.where(self.t > 0, numbers - self.widths, starts),
                np.where(self.u > 0, numbers - 1, _NOWHERE),
            ]
        )
        steps = np.where(last < 0, 0, np.take_along_axis(self.emissions, np.maximum(last, 0), 1))
        before = _sums(self.diagonals, last, steps)[:_NOWHERE] - self.log_likelihoods[self.samples]
        exits: NDArray = np.exp(before + self.emissions + self.remainders[self.next])
        return exits

    def write_gradient(self, result: NDArray, factors: NDArray, limit: float | None) -> None:
        exits = self._exits()
        is_one_class = self.classes[0] == self.classes[1]
        own, other = np.where(is_one_class, exits.sum(0), exits), exits[::-1] * ~is_one_class
        emissions = np.where(is_one_class, self.emissions[0], self.emissions)
        # p (own + other) - own, in a form that keeps its digits where p is nearly 1.
        slopes = np.exp(emissions) * other + np.expm1(emissions) * own if self.normalises else -own
        for cells in self._blocks():
            top, log_total = self.normalisers[:, cells]
            if self.normalises:
                gradient = np.exp(self._read(cells) - top)
                gradient *= (exits[:, cells].sum(0)[:, None] * np.exp(-log_total)).astype(self.real)
            else:
                gradient = np.zeros((len(top), result.shape[3]), self.real)
            gradient[np.arange(len(top)), self.classes[:, cells]] = slopes[:, cells]
            if limit is not None:
                np.clip(gradient, -limit, limit, out=gradient)
            factor = factors[self.samples[cells], None].astype(self.real)
            result[self._index(cells)] = times(factor, gradient)
        is_late = np.arange(result.shape[1]) >= self.frames[:, None]
        is_beyond = np.arange(result.shape[2]) > self.labels[:, None]
        result[is_late[:, :, None] | is_beyond[:, None, :]] = 0


def run(
    call: OwnCall, limit: float, blank: int, _: bool, normalises: bool, clamps: bool, paired: int
) -> list[NDArray]:
    lattice = _Lattice(call, blank, normalises, paired > 0)
    losses = -lattice.log_likelihoods
    if (result := call.gradient(FIRST_INPUT)) is not None:
        factors = times(call.upstreams[0], np.where(np.isfinite(losses), 1, np.nan))
        lattice.write_gradient(result, factors, limit if clamps else None)
    return [np.maximum(losses, 0) if normalises or paired else losses]
