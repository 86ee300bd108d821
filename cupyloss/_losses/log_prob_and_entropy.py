"""What a policy or a preference loss needs of the logits."""

from __future__ import annotations

from typing import Any, Unpack

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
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


@without_hessian
@loss(
    Functor("log_prob_and_entropy", "LogProbAndEntropy", _LogProbAndEntropy, sums=4, slopes=4),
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
    return_argmax: bool = False,
    **shared: Unpack[Shared],
) -> Settings:
    """The log-probability of each label, and the entropy of each softmax, from one pass.

    The gradient calls take a pair of upstream gradients, one for each result.

    Parameters
    ----------
    logits : array
        Scores before the softmax. One of -inf masks its class.
    labels : array of integers
        In [0, C), with the shape of `logits` without `axis`. Or they have its rank, with any number
        of ids along `axis`, as in ``take_along_axis``. Ids may repeat.
    axis : int
        The class axis.
    ignore_index : int, optional
        This label's log-probability is 0. For a sample that has no other label, so are the other
        results and the gradient.
    temperature : float
        The logits are divided by it, after the soft cap.
    softcap : float, optional
        Each logit x becomes ``softcap * tanh(x / softcap)``. One of -inf stays masked.
    return_argmax : bool
        Also return each sample's likeliest class. A tie goes to the lowest index.

    Returns
    -------
    log_prob : array
        In the shape of `labels`, and in float32 or wider.
    entropy : array
        One for each sample, in the same dtype.
    argmax : array of int64
        Only with `return_argmax`. It has no gradient, and takes no upstream one.

    Examples
    --------
    >>> import cupyloss as cl
    >>> log_prob, entropy = cl.log_prob_and_entropy([[0.0, 0.0]], [1])
    >>> log_prob.round(4), entropy.round(4)
    (array([-0.6931]), array([0.6931]))
    >>> log_probs, _, argmax = cl.log_prob_and_entropy([[0.0, 1.0]], [[1, 0]], return_argmax=True)
    >>> log_probs.round(4), argmax
    (array([[-0.3133, -1.3133]]), array([1]))
    """
    if options.flag("return_argmax", return_argmax):
        # On arrays and tensors, `cupyloss._heads.given` takes such a call before it gets here.
        raise TypeError("return_argmax needs NumPy or CuPy arrays, or PyTorch's tensors")
    scale, per_cap, kind = checked_transform(temperature, softcap)
    return settings(scale, per_cap, flags=(kind,), axis=axis, ignore_index=ignore_index)
