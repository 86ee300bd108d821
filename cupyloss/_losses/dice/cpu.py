"""Dice in NumPy: one walk over the pixels for the sums, and one for the gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyloss._core.blocks import NDArray, blocks, part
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
        self.rows, x = Rows(problem.length, None, 1.0), x.astype(problem.real)
        if self.activation == Activation.SOFTMAX:
            softmax = Softmax(self.rows, x)
            p, other = softmax.probabilities, softmax.complements
        elif self.activation == Activation.SIGMOID:
            z = Logistic(x)
            p, other = np.where(x < 0, z.unlikely, z.likely), np.where(x < 0, z.likely, z.unlikely)
        else:
            p, other = x, 1 - x
        self.counts = np.True_ if problem.ignore_index is None else targets != problem.ignore_index
        t = targets == self.rows.columns if problem.by_labels else targets
        t = t.astype(problem.real).clip(0, 1)
        self.p, self.other, self.t = p, other, t
        self.alpha, self.beta = alpha, beta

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

    def _slopes(self) -> tuple[NDArray, NDArray]:
        """Those of the errors, by p and by t."""
        p, t, alpha, beta = self.p, self.t, self.alpha, self.beta
        if self.squared:
            miss, mix = self._factors()
            return mix + alpha * miss, -mix - beta * miss
        return alpha * (1 - t) - beta * t, beta * self.other - alpha * p

    def gradients(self, by_hits: NDArray, by_errors: NDArray) -> tuple[NDArray, NDArray]:
        counts = self.counts & ((by_hits != 0) | (by_errors != 0))
        by_p, by_t = (
            np.where(counts, by_hits * partner + by_errors * slope, 0)
            for partner, slope in zip((self.t, self.p), self._slopes(), strict=True)
        )
        if self.activation == Activation.SOFTMAX:
            # Without the likeliest class's pull, nothing cancels in a confident pixel.
            by_p -= self.rows.sum(np.where(self.p > 0.75, by_p, 0))
            by_p = times(by_p - self.rows.sum(times(by_p, self.p)), self.p)
        elif self.activation == Activation.SIGMOID:
            by_p = times(by_p, self.p * self.other)
        return by_p, by_t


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
            own = terms.sum(summed, np.float64, keepdims=True, where=pixels.counts)
            part(classes_last(total, kept), block)[...] += own
    values, slopes = [total[..., problem.first_class :] for total in sums], call.upstreams
    if len(problem.spec.values) == 1:
        ratio = Ratio(values[0], values[1], smooth)
        values, slopes = [ratio.value()], [times(slopes[0], ratio.gradient(i)) for i in range(2)]
    slopes = [problem.with_background(slope.astype(problem.real)) for slope in slopes]
    slopes = [classes_last(slope, kept) for slope in slopes]
    for block, pixels in walk() if problem.request.differentiated else ():
        gradients = pixels.gradients(*(part(slope, block) for slope in slopes))
        for slot, gradient in zip((LOGITS, TARGETS), gradients, strict=True):
            if (result := call.gradient(slot)) is not None:
                part(classes_last(result, problem.shape), block)[...] = gradient
    return values
