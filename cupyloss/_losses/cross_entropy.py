"""Softmax cross-entropy against class indices."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core import options
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.links import Link
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.logit_transform import Transform, checked_transform
from cupyloss._losses.softmax_products import SPARSE_PRODUCT

# Within this of 0, the logits' exponentials, their sums and their ratios are all normal float32.
_MODERATE = 32


class _CrossEntropy:
    def __init__(
        self, rows: Rows, x: NDArray, weight: NDArray | None, smoothing: float, scale: float
    ) -> None:
        self.rows, self.smoothing = rows, smoothing
        # Unless the logits are shifted first, smoothing's sum of them cancels, and a scale rounds
        # away their differences.
        self.is_moderate = not smoothing and scale == 1 and rows.is_within(x, -_MODERATE, _MODERATE)
        self.shifted = x if self.is_moderate else x - rows.max(x)
        if scale != 1:
            self.shifted *= scale
        # The label's term stays out of the sum, so a confident row keeps its digits.
        self.exps = np.exp(self.shifted)
        self.own = rows.at_label(self.exps)
        rows.set_at_label(self.exps, 0)
        self.others = rows.sum(self.exps)
        self.hard = (1 - smoothing) * rows.label_weight
        self.mass, self.is_weighted = self.hard, weight is not None
        if smoothing:
            weight = np.ones(x.shape[-1], x.dtype) if weight is None else weight
            self.soft = smoothing / rows.length * weight
            self.mass = self.hard + rows.sum(self.soft)

    def value(self) -> NDArray:
        if self.is_moderate:
            return self.hard * np.log1p(self.others / self.own)
        value: NDArray = self.mass * np.log1p(self.others + (self.own - 1))
        value -= times(self.hard, self.rows.at_label(self.shifted))
        if self.smoothing:
            value -= self.rows.sum(times(self.soft, self.shifted))
        return value

    def gradient(self, index: int) -> NDArray:
        total = self.others + self.own
        gradient: NDArray = self.exps / total
        if self.is_weighted:
            gradient *= self.mass
        own = self.others / total * -self.hard
        if self.smoothing:
            own += self.own / total * (self.mass - self.hard)
        self.rows.set_at_label(gradient, own)
        if self.smoothing:
            gradient -= self.soft
        return gradient

    def hessian(self, positive: bool) -> NDArray:
        softmax = Softmax(self.rows, self.shifted)
        return softmax.probabilities * softmax.complements * self.mass


class _Transformed:
    """The same of transformed logits, and with the penalty on their log-sum-exp."""

    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        smoothing: float,
        z_loss: float,
        scale: float,
        per_cap: float,
        smooths: bool,
        penalises: bool,
        kind: int,
    ) -> None:
        self.transform, self.z_loss = Transform(x, scale, per_cap, kind), z_loss
        self.plain = _CrossEntropy(rows, self.transform.capped, weight, smoothing, scale)
        if penalises:
            self.softmax = Softmax(rows, self.transform.capped, scale)
            self.log_sum = self.softmax.top * scale + self.softmax.log_total

    def value(self) -> NDArray:
        value = self.plain.value()
        return value + self.z_loss * self.log_sum**2 if self.z_loss else value

    def gradient(self, index: int = 0) -> NDArray:
        gradient = self.plain.gradient(index)
        if self.z_loss:
            gradient += 2 * self.z_loss * self.log_sum * self.softmax.probabilities
        return self.transform.chain(gradient)

    def hessian(self, positive: bool) -> NDArray:
        convex = hessian = self.plain.hessian(positive)
        if self.z_loss:
            p, other = self.softmax.probabilities, self.softmax.complements
            hessian = convex + 2 * self.z_loss * p * (self.log_sum * other + p)
        hessian = self.transform.chain_twice(hessian, self.gradient)
        least = 0 if self.z_loss else self.transform.chain(self.transform.chain(convex))
        return np.maximum(hessian, least) if positive else hessian


@loss(
    Functor("cross_entropy", "TransformedCrossEntropy", _Transformed, sums=6, slopes=7),
    {"logits": PREDICTIONS, "labels": CLASS_LABELS, "weight": CLASS_WEIGHTS},
    mean_by_weight=True,
    link=Link("softmax", broken_by=("temperature", "softcap", "z_loss")),
    product=SPARSE_PRODUCT,
)
def sparse_softmax_cross_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    weight: Array = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "none",
    **shared: Unpack[Shared],
) -> Settings:
    """Cross-entropy of logits x against class indices y: ``-sum(c * log_softmax(x))``.

    With smoothing s, class weights w and C classes::

        c[j] = (1 - s) * w[y] * (j == y) + s * w[j] / C

    The mean divides by the sum of ``w[y]`` over the samples that are not ignored. A logit of
    -inf masks its class. Smoothing still gives that class a share of the target, and so an infinite
    loss, unless its weight is 0.

    Parameters
    ----------
    logits : array
        Scores before the softmax.
    labels : array of integers
        In [0, C), with the shape of `logits` without `axis`.
    axis : int
        The class axis.
    weight : array of shape (C,), optional
        A weight per class.
    ignore_index : int, optional
        Samples with this label have loss 0 and gradient 0, whatever their logits hold.
    label_smoothing : float
        In [0, 1].
    temperature : float
        The logits are divided by it, after the soft cap.
    softcap : float, optional
        Each logit x becomes ``softcap * tanh(x / softcap)``. One of -inf stays masked.
    z_loss : float
        Adds ``z_loss * logsumexp(x)**2`` to each sample that is kept, to hold its logits near 0.

    Examples
    --------
    >>> import cupyloss as cl
    >>> loss, grad = cl.sparse_softmax_cross_entropy.value_and_grad([[0.0, 0.0]], [1])
    >>> loss.round(4), grad
    (array([0.6931]), array([[ 0.5, -0.5]]))
    """
    smoothing = options.number("label_smoothing", label_smoothing, 0, 1)
    z_loss = options.number("z_loss", z_loss, 0)
    scale, per_cap, kind = checked_transform(temperature, softcap)
    return settings(
        *(smoothing, z_loss, scale, per_cap),
        flags=(smoothing > 0, z_loss > 0, kind),
        axis=axis,
        ignore_index=ignore_index,
        weighs_columns=smoothing > 0,
    )
