"""What a policy or a preference loss needs of the logits."""

from __future__ import annotations

from typing import Any, Unpack

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    CLASS_LABELS,
    PREDICTIONS,
    Array,
)
from cupyloss._core.spec import Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.logit_transform import Transform, checked_transform


class _LogProbAndEntropy:
    def __init__(self, rows: Rows, x: NDArray, scale: float, per_cap: float, kind: int) -> None:
        self.rows, self.transform = rows, Transform(x, scale, per_cap, kind)
        self.softmax = softmax = Softmax(rows, self.transform.capped, scale)
        self.mean = rows.sum(times(softmax.probabilities, softmax.shifted))

    def value(self) -> tuple[NDArray, NDArray]:
        log_total = self.softmax.log_total
        return self.rows.at_label(self.softmax.shifted) - log_total, log_total - self.mean

    def gradient(self, index: int, by_log_prob: Any, by_entropy: Any) -> NDArray:
        p = self.softmax.probabilities
        errors = -p
        self.rows.set_at_label(errors, self.rows.at_label(self.softmax.complements))
        pull = times(p, self.mean - self.softmax.shifted)
        return self.transform.chain(errors * by_log_prob + pull * by_entropy)


@loss(
    Functor("log_prob_and_entropy", "LogProbAndEntropy", _LogProbAndEntropy, sums=4, slopes=5),
    {"logits": PREDICTIONS, "labels": CLASS_LABELS},
    results=2,
)
def log_prob_and_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: int = -1,
    ignore_index: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    **shared: Unpack[Shared],
) -> Settings:
    """The log-probability of each label, and the entropy of each softmax, from one pass.

    The gradient calls take a pair of upstream gradients, one for each result.

    Parameters
    ----------
    logits : array
        Scores before the softmax. One of -inf masks its class.
    labels : array of integers
        In [0, C), with the shape of `logits` without `axis`.
    axis : int
        The class axis.
    ignore_index : int, optional
        For samples with this label, both results and the gradient are 0.
    temperature : float
        The logits are divided by it, after the soft cap.
    softcap : float, optional
        Each logit x becomes ``softcap * tanh(x / softcap)``. One of -inf stays masked.

    Returns
    -------
    log_prob, entropy : array
        In the shape of `labels`, and in float32 or wider.

    Examples
    --------
    >>> import cupyloss as cl
    >>> log_prob, entropy = cl.log_prob_and_entropy([[0.0, 0.0]], [1])
    >>> log_prob.round(4), entropy.round(4)
    (array([-0.6931]), array([0.6931]))
    """
    scale, per_cap, kind = checked_transform(temperature, softcap)
    return settings(scale, per_cap, flags=(kind,), axis=axis, ignore_index=ignore_index)
