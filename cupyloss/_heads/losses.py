"""The heads' signatures."""

from __future__ import annotations

from typing import Unpack

from numpy.typing import DTypeLike

from cupyloss._core.operands import CLASS_LABELS, CLASS_WEIGHTS, PREDICTIONS, TARGETS, Array
from cupyloss._core.options import flag
from cupyloss._core.spec import Reduction, Shared
from cupyloss._heads.api import head
from cupyloss._heads.ids import LogProbSlices
from cupyloss._heads.slices import CrossEntropySlices
from cupyloss._heads.spec import Objective
from cupyloss._losses.cross_entropy import sparse_softmax_cross_entropy
from cupyloss._losses.log_prob_and_entropy import log_prob_and_entropy
from cupyloss._losses.two_sides import _two_sided_js_div, _two_sided_kl_div

LAYER = {
    "hidden": PREDICTIONS,
    "linear_weight": PREDICTIONS,
    "linear_bias": PREDICTIONS._replace(is_optional=True),
}
_TWO_LAYERS = {
    **LAYER,
    "teacher_hidden": TARGETS,
    "teacher_weight": TARGETS,
    "teacher_bias": TARGETS._replace(is_optional=True),
}


@head(
    sparse_softmax_cross_entropy,
    {**LAYER, "labels": CLASS_LABELS, "weight": CLASS_WEIGHTS},
    slices=CrossEntropySlices,
)
def linear_cross_entropy(
    hidden: Array,
    linear_weight: Array,
    labels: Array,
    *,
    linear_bias: Array = None,
    weight: Array = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    logits_dtype: DTypeLike | None = None,
    max_memory: int | None = None,
    **shared: Unpack[Shared],
) -> Objective:
    """`sparse_softmax_cross_entropy` of the logits ``hidden @ linear_weight.T + linear_bias``.

    The logits are made a block at a time, to fit `max_memory`. By default the gradient calls return
    the gradients of `hidden`, of `linear_weight`, and of the bias if there is one. Those are new,
    contiguous arrays, and cannot overwrite an input.

    Parameters
    ----------
    hidden : array of shape (..., width)
        The input of the layer.
    linear_weight : array of shape (vocabulary, width)
        As in ``torch.nn.Linear``.
    labels : array of integers
        In [0, vocabulary), with the shape of `hidden` without its last axis.
    linear_bias : array of shape (vocabulary,), optional
        It is added to the logits.
    weight : array of shape (vocabulary,), optional
        A weight per word.
    ignore_index : int, optional
        Tokens with this label count for nothing and cost no products. A call on a GPU waits to
        learn their number, as it does with `weight` or `sample_weight`.
    label_smoothing : float
        In [0, 1].
    temperature : float
        The logits are divided by it, after the soft cap.
    softcap : float, optional
        Each logit x becomes ``softcap * tanh(x / softcap)``.
    z_loss : float
        Adds ``z_loss * logsumexp(x)**2`` to each token that counts.
    logits_dtype : dtype, optional
        float32 keeps the logits of 16-bit inputs unrounded, at three times their memory.
    max_memory : int, optional
        The most bytes to use beyond the inputs and the results. By default a call keeps within
        4 GiB where it can, and is never refused.

    Examples
    --------
    >>> import cupyloss as cl
    >>> hidden, words = [[1.0, 0.0]], [[0.0, 2.0], [0.0, 4.0]]
    >>> loss, (d_hidden, d_words) = cl.linear_cross_entropy.value_and_grad(hidden, words, [1])
    >>> loss.round(4), d_hidden
    (np.float64(0.6931), array([[ 0., -1.]]))
    """
    transform = {"temperature": temperature, "softcap": softcap}
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss, **transform}
    return Objective(options, growth=(z_loss, 0), weighs_all_words=label_smoothing != 0)


@head(log_prob_and_entropy, {**LAYER, "labels": CLASS_LABELS}, slices=LogProbSlices)
def linear_log_prob_and_entropy(
    hidden: Array,
    linear_weight: Array,
    labels: Array,
    *,
    linear_bias: Array = None,
    ignore_index: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    return_argmax: bool = False,
    logits_dtype: DTypeLike | None = None,
    max_memory: int | None = None,
    **shared: Unpack[Shared],
) -> Objective:
    """`log_prob_and_entropy` of a linear layer's logits, as in `linear_cross_entropy`.

    Parameters
    ----------
    hidden : array of shape (..., width)
        The input of the layer.
    linear_weight : array of shape (vocabulary, width)
        As in ``torch.nn.Linear``.
    labels : array of integers
        In [0, vocabulary), with the shape of `hidden` without its last axis. Or they have its
        rank, with any number of ids for each token along that axis. Ids may repeat.
    linear_bias : array of shape (vocabulary,), optional
        It is added to the logits.
    ignore_index : int, optional
        This label's log-probability is 0. A token that has no other label has results of 0, and
        costs no products. A call on a GPU waits to count those, as it does with `sample_weight`.
    temperature : float
        The logits are divided by it, after the soft cap.
    softcap : float, optional
        Each logit x becomes ``softcap * tanh(x / softcap)``.
    return_argmax : bool
        Also return each token's likeliest word. A tie goes to the lowest index.
    logits_dtype : dtype, optional
        float32 keeps the logits of 16-bit inputs unrounded, at three times their memory.
    max_memory : int, optional
        The most bytes to use beyond the inputs and the results. By default a call keeps within
        4 GiB where it can, and is never refused.

    Returns
    -------
    log_prob : array
        In the shape of `labels`, and in float32 or wider.
    entropy : array
        One for each token, in the same dtype.
    argmax : array of int64
        Only with `return_argmax`. It has no gradient, and takes no upstream one.

    Examples
    --------
    >>> import cupyloss as cl
    >>> log_prob, entropy = cl.linear_log_prob_and_entropy([[1.0]], [[2.0], [2.0]], [1])
    >>> log_prob.round(4), entropy.round(4)
    (array([-0.6931]), array([0.6931]))
    """
    # The entropy's slope is at most 1 + log(vocabulary) / 4.
    return Objective({"temperature": temperature, "softcap": softcap}, steepness=8)


@head(_two_sided_kl_div, _TWO_LAYERS)
def linear_kl_div(
    hidden: Array,
    linear_weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    *,
    linear_bias: Array = None,
    teacher_bias: Array = None,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    reduction: Reduction = "mean",
    logits_dtype: DTypeLike | None = None,
    max_memory: int | None = None,
    **shared: Unpack[Shared],
) -> Objective:
    """`softmax_kl_div` of the logits of two linear layers, as in `linear_cross_entropy`.

    To leave tokens out, give them a `sample_weight` of 0. They then cost no products.

    Parameters
    ----------
    hidden : array of shape (..., width)
        The input of the layer.
    linear_weight : array of shape (vocabulary, width)
        As in ``torch.nn.Linear``.
    teacher_hidden, teacher_weight : array
        The same of the teacher, whose width may differ.
    linear_bias, teacher_bias : array of shape (vocabulary,), optional
        Each is added to its own logits.
    scale, teacher_scale : float
        Each multiplies its own logits, before anything else.
    softcap, teacher_softcap : float, optional
        Each scaled logit x of that side becomes ``softcap * tanh(x / softcap)``.
    temperature : float
        Both sets of logits are divided by it, after that.
    reverse : bool
        Swap the two distributions.
    logits_dtype : dtype, optional
        float32 keeps the logits of 16-bit inputs unrounded, at three times their memory.
    max_memory : int, optional
        The most bytes to use beyond the inputs and the results. By default a call keeps within
        4 GiB where it can, and is never refused.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.linear_kl_div([[1.0]], [[1.0], [0.0]], [[1.0]], [[0.0], [1.0]]).round(4)
    np.float64(0.4621)
    """
    # The logits of the distribution that weights the sum have the unbounded slope.
    growth = (2, 0) if flag("reverse", reverse) else (0, 2)
    sides = _sides(scale, softcap, teacher_scale, teacher_softcap)
    return Objective({"temperature": temperature, "reverse": reverse, **sides}, growth=growth)


@head(_two_sided_js_div, _TWO_LAYERS)
def linear_js_div(
    hidden: Array,
    linear_weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    *,
    linear_bias: Array = None,
    teacher_bias: Array = None,
    scale: float = 1.0,
    softcap: float | None = None,
    teacher_scale: float = 1.0,
    teacher_softcap: float | None = None,
    temperature: float = 1.0,
    beta: float = 0.5,
    reduction: Reduction = "mean",
    logits_dtype: DTypeLike | None = None,
    max_memory: int | None = None,
    **shared: Unpack[Shared],
) -> Objective:
    """`softmax_js_div` of the logits of two linear layers, as in `linear_cross_entropy`.

    To leave tokens out, give them a `sample_weight` of 0. They then cost no products.

    Parameters
    ----------
    hidden : array of shape (..., width)
        The input of the layer.
    linear_weight : array of shape (vocabulary, width)
        As in ``torch.nn.Linear``.
    teacher_hidden, teacher_weight : array
        The same of the teacher, whose width may differ.
    linear_bias, teacher_bias : array of shape (vocabulary,), optional
        Each is added to its own logits.
    scale, teacher_scale : float
        Each multiplies its own logits, before anything else.
    softcap, teacher_softcap : float, optional
        Each scaled logit x of that side becomes ``softcap * tanh(x / softcap)``.
    temperature : float
        Both sets of logits are divided by it, after that.
    beta : float
        The teacher's share of the mixture, strictly between 0 and 1.
    logits_dtype : dtype, optional
        float32 keeps the logits of 16-bit inputs unrounded, at three times their memory.
    max_memory : int, optional
        The most bytes to use beyond the inputs and the results. By default a call keeps within
        4 GiB where it can, and is never refused.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.linear_js_div([[1.0]], [[1.0], [0.0]], [[1.0]], [[0.0], [1.0]]).round(4)
    np.float64(0.1109)
    """
    sides = _sides(scale, softcap, teacher_scale, teacher_softcap)
    return Objective({"temperature": temperature, "beta": beta, **sides}, steepness=2)


def _sides(*options: float | None) -> dict[str, float | None]:
    return dict(zip(("scale", "softcap", "teacher_scale", "teacher_softcap"), options, strict=True))
