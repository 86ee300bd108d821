"""Losses of probabilities and their logarithms, which take no sigmoid or softmax."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian, without_hvp
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.domains import MASS, PROBABILITY
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.layout import DType
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    DISTRIBUTIONS,
    PREDICTIONS,
    PROBABILITIES,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times, unless_nan
from cupyloss._cpu.rows import Rows

_LOWEST_LOG = -100
# A slope stays this far below the largest power of two, to leave room for a weight or a loss scale.
_HEADROOM = 2**17


class _LogLoss:
    def __init__(self, p: NDArray, t: NDArray, stored: DType) -> None:
        self.p, self.t = p, t
        self.steepest = 65504 if stored == np.float16 else 1e12
        """In the place of an infinite slope at 0 and 1."""

    def _logs(self) -> tuple[NDArray, NDArray]:
        return np.maximum(np.log(self.p), _LOWEST_LOG), np.maximum(np.log1p(-self.p), _LOWEST_LOG)

    def _inverse(self, share: NDArray) -> NDArray:
        least = np.finfo(share.dtype).tiny * _HEADROOM
        return np.where(share == 0, self.steepest, 1 / np.maximum(share, least))

    def value(self) -> NDArray:
        log_yes, log_no = self._logs()
        return 0 - (self.t * log_yes + (1 - self.t) * log_no)

    def gradient(self, index: int) -> NDArray:
        p, t = self.p, self.t
        if index:
            log_yes, log_no = self._logs()
            return unless_nan(t, log_no - log_yes)
        per_yes, per_no = self._inverse(p), self._inverse(1 - p)
        return np.where(
            (p == 0) | (p == 1), (1 - t) * per_no - t * per_yes, (p - t) * per_yes * per_no
        )

    def hessian(self, positive: bool) -> NDArray:
        per_yes, per_no = self._inverse(self.p), self._inverse(1 - self.p)
        return self.t * per_yes * per_yes + (1 - self.t) * per_no * per_no


class _ClampedLogLoss(_LogLoss):
    def gradient(self, index: int) -> NDArray:
        if index:
            return super().gradient(index)
        spread = self.p * (1 - self.p)
        inverse = np.where(spread == 0, self.steepest, 1 / np.maximum(spread, np.float32(1e-12)))
        gradient: NDArray = (self.p - self.t) * inverse
        return gradient


CLAMPED_LOG_LOSS = Functor("probabilities", "ClampedLogLoss", _ClampedLogLoss, sees_dtype=True)
"""PyTorch's gradient, whose denominator is at least 1e-12."""


class _KlTerms:
    def __init__(self, x: NDArray, targets: NDArray, log_target: bool) -> None:
        self.x, self.log_target = x, log_target
        self.t = np.exp(targets) if log_target else targets
        self.gap = (targets if log_target else np.log(targets)) - x

    def value(self) -> NDArray:
        return unless_nan(self.x, times(self.t, self.gap))

    def gradient(self, index: int) -> NDArray:
        if not index:
            return unless_nan(self.x, -self.t)
        if self.log_target:
            return times(self.t, self.gap + 1)
        return np.where(self.t == 0, -np.inf, self.gap + 1)

    def hessian(self, positive: bool) -> NDArray:
        return unless_nan(self.x, 0 * self.t)


class _KlDivergence(_KlTerms):
    def __init__(self, rows: Rows, x: NDArray, targets: NDArray, log_target: bool) -> None:
        super().__init__(x, targets, log_target)
        self.total = rows.sum(super().value())

    def value(self) -> NDArray:
        return self.total

    def gradient(self, index: int) -> NDArray:
        return unless_nan(self.total, super().gradient(index))

    def hessian(self, positive: bool) -> NDArray:
        return unless_nan(self.total, np.zeros_like(self.x))


class _NegativeLogLikelihood:
    def __init__(self, rows: Rows, x: NDArray, weight: NDArray | None) -> None:
        self.rows, self.x = rows, x

    def value(self) -> NDArray:
        return -self.rows.label_weight * self.rows.at_label(self.x)

    def gradient(self, index: int) -> NDArray:
        gradient = np.zeros_like(self.x)
        self.rows.set_at_label(gradient, -self.rows.label_weight)
        return gradient


@loss(
    Functor("probabilities", "LogLoss", _LogLoss, sees_dtype=True),
    {"probabilities": PREDICTIONS._replace(domain=PROBABILITY), "targets": PROBABILITIES},
)
def binary_cross_entropy(
    probabilities: Array, targets: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """Log loss of probabilities p and targets t: ``-t * log(p) - (1 - t) * log(1 - p)``.

    Each logarithm is at least -100. The gradient is exact between 0 and 1, up to a slope of 6e32,
    or 3e302 in float64, so that a weight does not make it overflow. At 0 and 1, an infinite slope
    counts as 1e12, or as 65504 in float16. If you have the logits,
    `binary_cross_entropy_with_logits` is more accurate.

    Parameters
    ----------
    probabilities : array
        In [0, 1], of any shape.
    targets : array
        In [0, 1]: soft, integer or bool. They broadcast to the shape of `probabilities`.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.binary_cross_entropy([0.5, 0.0], [1, 1], reduction="none").round(4).tolist()
    [0.6931, 100.0]
    """
    return settings()


_KL_TERMS = Functor("probabilities", "KlTerm", _KlTerms)


@without_hvp
@loss(
    Functor("probabilities", "KlDivergence", _KlDivergence, sums=1, slopes=1),
    {"log_probabilities": PREDICTIONS, "targets": DISTRIBUTIONS._replace(domain=MASS)},
)
def kl_div(
    log_probabilities: Array,
    targets: Array,
    *,
    axis: int | None = -1,
    log_target: bool = False,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Kullback-Leibler divergence of targets t from a prediction x: ``sum(t * (log(t) - x))``.

    There is one loss for each distribution, so the mean is over those. A target of 0 adds nothing,
    whatever x is. If you have logits, `softmax_kl_div` is quicker and more accurate.

    Parameters
    ----------
    log_probabilities : array
        The logarithms of the predicted probabilities.
    targets : array
        Probabilities, or any numbers from 0 up. They broadcast to the shape of
        `log_probabilities`, but not along `axis`.
    axis : int or None
        The class axis. None gives one loss for each element, and sums nothing.
    log_target : bool
        Whether the targets are logarithms too.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.kl_div(np.log([[0.5, 0.5]]), [[0.25, 0.75]]).round(4)
    np.float64(0.1308)
    """
    is_log = options.flag("log_target", log_target)
    if axis is None:
        return settings(flags=(is_log,), lifts_domains=is_log, functor=_KL_TERMS)
    return settings(flags=(is_log,), lifts_domains=is_log, axis=axis)


@without_hessian
@loss(
    Functor(
        "probabilities",
        "NegativeLogLikelihood",
        _NegativeLogLikelihood,
        sums=1,
        slopes=1,
        reads_columns=False,
    ),
    {"log_probabilities": PREDICTIONS, "labels": CLASS_LABELS, "weight": CLASS_WEIGHTS},
    mean_by_weight=True,
)
def nll_loss(
    log_probabilities: Array,
    labels: Array,
    *,
    axis: int = -1,
    weight: Array = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """The negated log-probability of each label y, times its class weight: ``-w[y] * x[y]``.

    The mean divides by the sum of ``w[y]`` over the samples that are not ignored. If you have
    logits, `sparse_softmax_cross_entropy` does the softmax in the same pass.

    Parameters
    ----------
    log_probabilities : array
        The logarithms of the predicted probabilities.
    labels : array of integers
        In [0, C), with the shape of `log_probabilities` without `axis`.
    axis : int
        The class axis.
    weight : array of shape (C,), optional
        A weight per class.
    ignore_index : int, optional
        Samples with this label have loss 0 and gradient 0, whatever they hold.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.nll_loss.value_and_grad([[-2.0, -0.25]], [1])
    (array(0.25), array([[ 0., -1.]]))
    """
    return settings(axis=axis, ignore_index=ignore_index)
