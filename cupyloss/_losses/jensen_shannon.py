"""The Jensen-Shannon divergence of two sets of logits."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hvp
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, Sweep, settings
from cupyloss._core.operands import DISTRIBUTIONS, PREDICTIONS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows, Softmax

# Of each series in ``kernels_src/losses/jensen_shannon.hip``.
_TERMS = 13
# A smaller share of the mixture needs care.
_LOPSIDED = 0.1


class _JensenShannon:
    def __init__(
        self, rows: Rows, x: NDArray, y: NDArray, scale: float, a: float, b: float, *series: float
    ) -> None:
        self.rows, self.scale, self.weights = rows, scale, (a, b)
        self.softmaxes = p, q = Softmax(rows, x, scale), Softmax(rows, y, scale)
        self.series = series[_TERMS:]
        self.lead = lead = (p.shifted - q.shifted) - (p.log_total - q.log_total)
        # The logarithms of the two ratios to the mixture, which itself may underflow.
        shortfall = np.expm1(-np.abs(lead))
        larger = -np.log1p(np.where(lead > 0, b * shortfall, a * shortfall))
        if min(a, b) < _LOPSIDED:
            # The mixture may then be a small difference from 1.
            other = np.exp(-np.abs(lead))
            mixture = np.where(lead > 0, a + b * other, b + a * other)
            larger = np.where(mixture < 0.5, -np.log(mixture), larger)
        self.ratios = (larger + np.minimum(lead, 0), larger - np.maximum(lead, 0))
        self.terms = [
            times(softmax.probabilities, ratio)
            for softmax, ratio in zip(self.softmaxes, self.ratios, strict=True)
        ]
        self.divergences = [rows.sum(terms) for terms in self.terms]

    def value(self) -> NDArray:
        """Where a class's two terms would cancel, their sum comes from its series."""
        reach, count = (0.25, _TERMS) if self.lead.dtype == np.float64 else (0.75, 8)
        bits = self.lead / math.log(2)
        near = np.zeros_like(bits)
        for coefficient in self.series[count - 1 :: -1]:
            near += coefficient
            near *= bits
        near *= self.lead * self.softmaxes[1].probabilities
        far = self.weights[0] * self.terms[0] + self.weights[1] * self.terms[1]
        return np.maximum(self.rows.sum(np.where(np.abs(self.lead) < reach, near, far)), 0)

    def gradient(self, index: int) -> NDArray:
        softmax = self.softmaxes[index]
        pull = times(softmax.probabilities, self.ratios[index] - self.divergences[index])
        return softmax.balanced(pull) * (self.weights[index] * self.scale)

    def hessian(self, positive: bool) -> NDArray:
        p = self.softmaxes[0].probabilities
        # The teacher's share of the mixture.
        share = np.where(p == 0, 0, self.weights[1] * np.exp(self.ratios[1]))
        bend = p * (share * (1 - 2 * p) + p * self.rows.sum(p * share))
        bend *= self.weights[0] * self.scale**2
        hessian = bend + (1 - 2 * p) * self.gradient(0) * self.scale
        return np.maximum(hessian, np.maximum(bend, 0)) if positive else hessian


@lru_cache(maxsize=64)
def _series(a: float, b: float) -> tuple[float, ...]:
    """The kernel's two Taylor series in the lead d = log(p / q), rescaled to bits.

    The slope of log(p / m) is the teacher's share of the mixture, a logistic function of d. The
    slope of a class's term over q is ``a * exp(d) * log(p / m)``.
    """
    teacher, student = [b], [a]
    for n in range(1, _TERMS + 1):
        student.append(sum(map(operator.mul, teacher, reversed(student))) / n)
        teacher.append(-student[n])
    ratio = [share / n for n, share in enumerate(teacher, 1)]
    slope = np.convolve(ratio, [a / math.factorial(n) for n in range(_TERMS)])[:_TERMS]
    bits = math.log(2) ** np.arange(1, _TERMS + 1)
    return (*(ratio[1:] * bits).tolist(), *(slope / np.arange(2, _TERMS + 2) * bits).tolist())


@without_hvp
@loss(
    Functor(
        "jensen_shannon",
        "JensenShannon",
        _JensenShannon,
        sums=8,
        slopes=12,
        first_sweep=Sweep("TwoSoftmaxes", sums=6, slopes=4),
        has_costly_merge=True,
    ),
    {"logits": PREDICTIONS, "teacher_logits": DISTRIBUTIONS},
)
def softmax_js_div(
    logits: Array,
    teacher_logits: Array,
    *,
    axis: int = -1,
    temperature: float = 1.0,
    beta: float = 0.5,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Jensen-Shannon divergence between the softmaxes of a student and a teacher.

    With s and t for the two distributions, and ``m = beta * t + (1 - beta) * s``, it is
    ``beta * KL(t, m) + (1 - beta) * KL(s, m)``. A logit of -inf masks its class.

    Parameters
    ----------
    logits : array
        The student's scores before the softmax.
    teacher_logits : array
        The teacher's. They broadcast to the shape of `logits`, but not along `axis`.
    axis : int
        The class axis.
    temperature : float
        Both sets of logits are divided by it. The loss is not multiplied by its square.
    beta : float
        The teacher's share of the mixture, strictly between 0 and 1.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.softmax_js_div([[1.0, 0.0]], [[0.0, 1.0]]).round(4)
    np.float64(0.1109)
    """
    if (beta := options.number("beta", beta, 0, 1)) in (0, 1):
        raise ValueError(f"beta must be strictly between 0 and 1, got {beta!r}")
    scale, weights = 1 / options.positive("temperature", temperature), (1 - beta, beta)
    return settings(scale, *weights, *_series(*weights), axis=axis)
