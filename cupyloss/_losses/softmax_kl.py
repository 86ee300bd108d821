"""The Kullback-Leibler divergence of two sets of logits."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hvp
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import DISTRIBUTIONS, PREDICTIONS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import exp_remainder, times, unless_nan
from cupyloss._cpu.rows import Rows, Softmax


class _SoftmaxKl:
    """KL(q | p), where the student is p, or in reverse q."""

    def __init__(self, rows: Rows, x: NDArray, y: NDArray, scale: float, reverse: bool) -> None:
        self.rows, self.scale, self.reverse = rows, scale, reverse
        self.student, teacher = Softmax(rows, x, scale), Softmax(rows, y, scale)
        p, q = (teacher, self.student) if reverse else (self.student, teacher)
        self.p, self.q, self.logits_of_p = p, q, y if reverse else x
        lead = (p.shifted - q.shifted) - (p.log_total - q.log_total)
        self.difference = p.probabilities - q.probabilities
        # Both sum to 1, so adding p - q changes nothing, but leaves no term negative.
        pull = times(q.probabilities, lead)
        near = pull * lead * exp_remainder(lead)
        self.total = rows.sum(np.where(np.abs(lead) < 0.5, near, self.difference - pull))

    def value(self) -> NDArray:
        return self.total

    def gradient(self, index: int) -> NDArray:
        if index == self.reverse:
            return self.p.balanced(self.difference) * self.scale
        # The log-ratios are measured from that of q's top column, where they would cancel.
        anchor = self.rows.max(np.where(self.q.is_top, self.logits_of_p, -np.inf))
        tilt, q = (self.logits_of_p - anchor) * self.scale - self.q.shifted, self.q.probabilities
        return times(q, self.rows.sum(times(q, tilt)) - tilt) * self.scale

    def hessian(self, positive: bool) -> NDArray:
        least = self.student.probabilities * self.student.complements * self.scale**2
        if not self.reverse:
            return unless_nan(self.total, least)
        excess = (1 - 2 * self.q.probabilities) * self.gradient(0) * self.scale
        return least + (np.maximum(excess, 0) if positive else excess)


@without_hvp
@loss(
    Functor("softmax_kl", "SoftmaxKl", _SoftmaxKl, sums=8, slopes=9, has_costly_merge=True),
    {"logits": PREDICTIONS, "teacher_logits": DISTRIBUTIONS},
)
def softmax_kl_div(
    logits: Array,
    teacher_logits: Array,
    *,
    axis: int = -1,
    temperature: float = 1.0,
    reverse: bool = False,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Kullback-Leibler divergence between the softmaxes of a teacher and a student.

    With t and s for the two distributions, it is ``sum(t * log(t / s))``. A logit of -inf masks its
    class. If only the student masks a class, the loss is infinite.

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
    reverse : bool
        Swap the two distributions, for ``sum(s * log(s / t))``.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.softmax_kl_div([[1.0, 0.0]], [[0.0, 1.0]]).round(4)
    np.float64(0.4621)
    """
    scale = 1 / options.positive("temperature", temperature)
    return settings(scale, flags=(options.flag("reverse", reverse),), axis=axis)
