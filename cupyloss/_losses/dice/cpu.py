"""Dice in NumPy: one walk over the pixels for the sums, and one for the gradient."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray, blocks, part
from cupyloss._core.layout import Shape
from cupyloss._cpu.maths import Logistic, reciprocal_or_zero, times
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.dice.problem import LOGITS, TARGETS, Activation, DiceProblem


class Ratio:
    def __init__(self, hits: NDArray, errors: NDArray, smooth: float) -> None:
        self.rest, self.errors = hits + smooth / 2, errors
        self.per_all = reciprocal_or_zero(self.rest + errors)

    def value(self) -> NDArray:
        return self.errors * self.per_all

    def gradient(self, index: int) -> NDArray:
        return (self.rest if index else -self.errors) * self.per_all * self.per_all


class _Pixels:
    """A block of pixels, with the classes along the last axis."""

    def __init__(
        self, problem: DiceProblem, x: NDArray, targets: NDArray, alpha: float, beta: float
    ) -> None:
        self.activation, self.squared, *_ = problem.variant.flags
        self.rows, self.x = Rows(problem.length, None, 1.0), x.astype(problem.real)
        self.alpha, self.beta, self.ignores = alpha, beta, problem.ignore_index is not None
        self.counts = targets != problem.ignore_index if self.ignores else np.True_
        if self.activation == Activation.SOFTMAX:
            self.softmax = Softmax(self.rows, self.x)
            self.p = self.softmax.probabilities
        elif self.activation == Activation.SIGMOID:
            self.logistic = Logistic(self.x)
            self.p = self._sigmoid(self.x >= 0)
        else:
            self.p = self.x
        # NumPy is slow on arrays that disagree on their order in memory.
        self.t = np.empty_like(self.p)
        if problem.by_labels:
            np.equal(targets, self.rows.columns, out=self.t, casting="unsafe")
        else:
            self.t[...] = targets
            self.t.clip(0, 1, out=self.t)

    def _sigmoid(self, is_likely: NDArray) -> NDArray:
        """The odds are at most 1, so a maximum makes the choice, far sooner than `np.where`."""
        return np.maximum(self.logistic.odds, is_likely) * self.logistic.likely

    @cached_property
    def other(self) -> NDArray:
        """One less p."""
        if self.activation == Activation.SOFTMAX:
            return self.softmax.complements
        return self._sigmoid(self.x < 0) if self.activation == Activation.SIGMOID else 1 - self.x

    def sum(self, terms: NDArray, axes: Shape) -> NDArray:
        terms = np.where(self.counts, terms, 0) if self.ignores else terms
        return terms.sum(axes, np.float64, keepdims=True)

    def errors(self) -> NDArray:
        p, t = self.p, self.t
        if self.squared:
            return np.multiply(*self._factors())
        return self.alpha * p * (1 - t) + self.beta * t * self.other

    def _factors(self) -> tuple[NDArray, NDArray]:
        """Those of the squared errors: ``p - t`` and ``alpha * p - beta * t``."""
        p, t, both = self.p, self.t, min(self.alpha, self.beta)
        miss = np.where(t == 1, -self.other, p - t)
        if self.alpha == self.beta:
            return miss, both * miss
        return miss, both * miss + ((self.alpha - both) * p - (self.beta - both) * t)

    def _slope(self, by_target: bool) -> NDArray:
        """That of the errors, by p or by t."""
        p, t, alpha, beta = self.p, self.t, self.alpha, self.beta
        if self.squared:
            miss, mix = self._factors()
            return -mix - beta * miss if by_target else mix + alpha * miss
        return beta * self.other - alpha * p if by_target else alpha * (1 - t) - beta * t

    def gradient(self, by_hits: NDArray, by_errors: NDArray, *, by_target: bool) -> NDArray:
        pull = by_hits * (self.p if by_target else self.t) + by_errors * self._slope(by_target)
        counts = self.counts & ((by_hits != 0) | (by_errors != 0))
        if not counts.all():
            pull = np.where(counts, pull, 0)
        if by_target:
            return pull
        if self.activation == Activation.SOFTMAX:
            # Without the likeliest class's pull, nothing cancels in a confident pixel.
            pull -= self.rows.sum(np.where(self.p > 0.75, pull, 0))
            pull = times(pull - self.rows.sum(times(pull, self.p)), self.p)
        elif self.activation == Activation.SIGMOID:
            pull = times(pull, self.p * self.other)
        return pull


def run(call: OwnCall, alpha: float, beta: float, smooth: float, *flags: int) -> list[NDArray]:
    problem = call.problem
    assert isinstance(problem, DiceProblem) and problem.axis is not None
    axis, kept = (
        problem.axis,
        [n if i in problem.loss_axes else 1 for i, n in enumerate(problem.shape)],
    )

    def classes_last(array: NDArray, shape: Any) -> NDArray:
        return np.moveaxis(array.reshape(shape), axis, -1)

    x, targets = (classes_last(call.operands[s], problem.full_shape(s)) for s in (LOGITS, TARGETS))

    def walk() -> Any:
        for block in blocks(x.shape[:-1], problem.length) if problem.length else ():
            yield block, _Pixels(problem, part(x, block), part(targets, block), alpha, beta)

    sums = [np.zeros([problem.shape[i] for i in problem.loss_axes]) for _ in range(2)]
    summed = tuple(range(len(problem.loss_axes) - 1, x.ndim - 1))
    for block, pixels in walk():
        for total, terms in zip(sums, (pixels.p * pixels.t, pixels.errors()), strict=True):
            part(classes_last(total, kept), block)[...] += pixels.sum(terms, summed)
    values, slopes = [total[..., problem.first_class :] for total in sums], call.upstreams
    if len(problem.spec.values) == 1:
        ratio = Ratio(values[0], values[1], smooth)
        values, slopes = [ratio.value()], [times(slopes[0], ratio.gradient(i)) for i in range(2)]
    slopes = [problem.with_background(slope.astype(problem.real)) for slope in slopes]
    slopes = [classes_last(slope, kept) for slope in slopes]
    for block, pixels in walk() if problem.request.differentiated else ():
        own = [part(slope, block) for slope in slopes]
        for slot in (LOGITS, TARGETS):
            if (result := call.gradient(slot)) is not None:
                gradient = pixels.gradient(*own, by_target=slot == TARGETS)
                part(classes_last(result, problem.shape), block)[...] = gradient
    return values
