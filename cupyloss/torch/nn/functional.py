"""`torch.nn.functional`, with every loss computed by cupyloss. All other names are PyTorch's own.

Each function defines its `formula`, PyTorch's own call, by the names that our loss has for the
tensors. That gets the calls that ours cannot serve, and gives second derivatives, so it masks as
ours does. It must not close over a large tensor, which would then live as long as the loss does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import cupyloss as cl
from cupyloss._core.layout import broadcasts_to
from cupyloss._core.options import REDUCTIONS
from cupyloss._losses.ctc import _ctc_as_given
from cupyloss.torch import _formulas, _heads, _lenient, _shards
from cupyloss.torch._drop_in import (
    are_plain,
    are_served,
    paired,
    replaces,
    result_dtype,
    run,
    with_autocast,
)
from cupyloss.torch._masks import are_dense, masked, without_uncounted, without_weightless
from cupyloss.torch._reader import rewritten

# PyTorch's type stubs lack the newer arguments.
_F: Any = F


def __getattr__(name: str) -> Any:
    return getattr(F, name)


def _regression(
    loss: Any,
    formula: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    divides: bool = False,
    **settings: Any,
) -> Tensor:
    """With `divides`, a weighted mean is over the weights."""
    if not are_served(input, target) or (x := paired(input, target, settings["reduction"])) is None:
        return formula(input, target, weight)
    if not (weight is None or (are_served(x, weight) and weight.shape == input.shape == x.shape)):
        return formula(input, target, weight)
    tensors = {"predictions": x, "targets": target, "sample_weight": weight}
    if weight is not None and divides and settings["reduction"] == "mean":
        tensors["divisor"] = weight.sum(dtype=torch.promote_types(weight.dtype, torch.float32))
    # PyTorch's Huber loss has the dtype of its input. Its other weighted forms are plain
    # arithmetic, which autocast leaves alone on the CPU.
    widens = weight is None or not divides or input.is_cuda
    dtype = result_dtype(input, target if divides else None, weight, widens=widens, spreads=True)
    return run(loss, formula, tensors, dtype=dtype, **settings)


def _mse_or_l1(
    loss: Any,
    theirs: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    size_average: bool | None,
    reduce: bool | None,
    reduction: str,
    weight: Tensor | None,
) -> Tensor:
    def formula(
        predictions: Tensor,
        targets: Tensor,
        sample_weight: Tensor | None = None,
        divisor: Any = None,
    ) -> Tensor:
        inputs = *without_weightless(predictions, targets, sample_weight, theirs), sample_weight
        return masked(lambda x, t, w: theirs(x, t, size_average, reduce, reduction, w), inputs)

    if not size_average is reduce is None:
        return formula(input, target, weight)
    return _regression(loss, formula, input, target, weight, divides=True, reduction=reduction)


@replaces(F.mse_loss)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _mse_or_l1(
        cl.mse_loss, _F.mse_loss, input, target, size_average, reduce, reduction, weight
    )


@replaces(F.l1_loss)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _mse_or_l1(
        cl.l1_loss, _formulas.l1_loss, input, target, size_average, reduce, reduction, weight
    )


@replaces(F.huber_loss)
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    def formula(
        predictions: Tensor, targets: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        theirs = partial(_F.huber_loss, delta=delta)
        inputs = *without_weightless(predictions, targets, sample_weight, theirs), sample_weight
        return masked(lambda x, t, w: theirs(x, t, reduction, weight=w), inputs)

    return _regression(
        cl.huber_loss, formula, input, target, weight, reduction=reduction, delta=delta
    )


@replaces(F.smooth_l1_loss)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    def formula(predictions: Tensor, targets: Tensor) -> Tensor:
        return masked(
            F.smooth_l1_loss, (predictions, targets), size_average, reduce, reduction, beta
        )

    if not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target)
    if (x := paired(input, target, reduction)) is None:
        return formula(input, target)
    tensors = {"predictions": x, "targets": target}
    return run(
        cl.smooth_l1_loss,
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(input, target, spreads=True),
        beta=beta,
    )


@replaces(F.poisson_nll_loss)
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(predictions: Tensor, targets: Tensor) -> Tensor:
        options = log_input, full, size_average, eps, reduce, reduction
        return masked(F.poisson_nll_loss, (predictions, targets), *options)

    if not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target)
    if (x := paired(input, target, reduction)) is None:
        return formula(input, target)
    tensors = {"predictions": x, "targets": target}
    return run(
        _lenient.poisson_nll_loss[reduction == "none"],
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(input, target),
        log_input=log_input,
        full=full,
        eps=eps,
    )


@replaces(F.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    def formula(predictions: Tensor, targets: Tensor, variance: Any) -> Tensor:
        return _formulas.gaussian_nll_loss(predictions, targets, variance, full, eps, reduction)

    # One variance for each row lacks the last axis, not the first.
    if (
        isinstance(var, Tensor)
        and are_dense(input)
        and input.ndim
        and var.shape == input.shape[:-1]
    ):
        var = var.unsqueeze(-1)
    if not are_served(input, target) or (x := paired(input, target, reduction)) is None:
        return formula(input, target, var)
    if isinstance(var, float) and var >= 0:
        var = input.new_full((), var).expand_as(input)
    if (
        not isinstance(var, Tensor)
        or var.ndim != input.ndim
        or sum(n for n, m in zip(var.shape, input.shape, strict=True) if n != m) > 1
    ):
        return formula(input, target, var)
    dtype = result_dtype(input, target, var, widens=input.is_cuda)
    tensors = {
        "predictions": x,
        "targets": target,
        "variance": var if x is input else var.expand_as(x),
    }
    return run(
        cl.gaussian_nll_loss, formula, tensors, full=full, eps=eps, reduction=reduction, dtype=dtype
    )


@replaces(F.binary_cross_entropy)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(
        probabilities: Tensor, targets: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        return _formulas.binary_cross_entropy(
            probabilities, targets, sample_weight, size_average, reduce, reduction
        )

    if not (
        are_served(input, target) and size_average is reduce is None and input.shape == target.shape
    ):
        return formula(input, target, weight)
    tensors = {"probabilities": input, "targets": target, "sample_weight": weight}
    return run(
        _lenient.binary_cross_entropy,
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(input),
    )


@replaces(F.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    def formula(
        logits: Tensor,
        targets: Tensor,
        sample_weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
    ) -> Tensor:
        theirs = partial(F.binary_cross_entropy_with_logits, pos_weight=pos_weight)
        inputs = without_weightless(logits, targets, sample_weight, theirs)
        return masked(theirs, inputs, sample_weight, size_average, reduce, reduction)

    if not (
        are_served(input, target)
        and size_average is reduce is None
        and input.shape == target.shape
        and target.is_floating_point()
    ):
        return formula(input, target, weight, pos_weight)
    tensors = {
        "logits": input,
        "targets": target,
        "sample_weight": weight,
        "pos_weight": pos_weight,
    }
    # PyTorch works in place on a copy of the targets, so its result has their dtype.
    return run(
        _lenient.binary_cross_entropy_with_logits[reduction == "none"],
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(target),
    )


@replaces(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(logits: Tensor, targets: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        return _formulas.multilabel_soft_margin_loss(
            logits, targets, sample_weight, size_average, reduce, reduction
        )

    def by_element(logits: Tensor, targets: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        weights = None if sample_weight is None else sample_weight.expand_as(logits)[..., None]
        return formula(logits[..., None], targets[..., None], weights)

    is_usual = (
        are_served(input, target)
        and size_average is reduce is None
        and input.ndim > 0
        and input.shape == target.shape
    )
    if not is_usual or not (weight is None or broadcasts_to(weight.shape, input.shape)):
        return formula(input, target, weight)
    loss = _lenient.binary_cross_entropy_with_logits[reduction == "none"]
    dtype = result_dtype(input, target, weight, widens=input.is_cuda)
    tensors = {"logits": input, "targets": target, "sample_weight": weight}
    if reduction == "none":
        return run(loss, by_element, tensors, reduction="none", dtype=dtype).mean(-1)
    divisor = input.shape[-1] if reduction == "sum" else None
    return run(loss, formula, tensors, reduction=reduction, divisor=divisor, dtype=dtype)


@replaces(F.soft_margin_loss)
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(scores: Tensor, signs: Tensor) -> Tensor:
        return masked(F.soft_margin_loss, (scores, signs), size_average, reduce, reduction)

    if not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target)
    # PyTorch's works in place on a copy of the scores, so only the signs can broadcast.
    if paired(input, target, reduction) is not input:
        return formula(input, target)
    tensors = {"scores": input, "signs": target}
    return run(
        _lenient.soft_margin_loss[reduction == "none"],
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(input),
    )


@replaces(F.hinge_embedding_loss)
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(distances: Tensor, signs: Tensor) -> Tensor:
        return masked(
            F.hinge_embedding_loss, (distances, signs), margin, size_average, reduce, reduction
        )

    if not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target)
    if (x := paired(input, target, reduction)) is None:
        return formula(input, target)
    tensors = {"distances": x, "signs": target}
    return run(
        _lenient.hinge_embedding_loss[reduction == "none"],
        formula,
        tensors,
        reduction=reduction,
        dtype=result_dtype(input),
        margin=margin,
    )


@replaces(F.kl_div)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    def formula(log_probabilities: Tensor, targets: Tensor) -> Tensor:
        return masked(
            F.kl_div, (log_probabilities, targets), size_average, reduce, reduction, log_target
        )

    if not (are_served(input, target) and size_average is reduce is None and input.ndim > 0):
        return formula(input, target)
    if (x := paired(input, target, reduction)) is None:
        return formula(input, target)
    tensors = {"log_probabilities": x, "targets": target}
    how: dict[str, Any] = (
        {"reduction": "sum", "divisor": input.shape[0]}
        if reduction == "batchmean"
        else {"reduction": reduction}
    )
    return run(
        _lenient.kl_div[reduction == "none"],
        formula,
        tensors,
        axis=None,
        log_target=log_target,
        dtype=result_dtype(input, target),
        **how,
    )


@replaces(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    def formula(
        logits: Tensor,
        labels: Any = None,
        targets: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        labels = labels if targets is None else targets
        return _formulas.cross_entropy(
            logits, labels, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )

    if not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target, None, weight)
    axis = 1 if input.ndim > 1 else 0
    if target.is_floating_point():
        if target.shape != input.shape or ignore_index >= 0:
            return formula(input, target, None, weight)
        tensors = {"logits": input, "targets": target, "weight": weight}
        return run(
            _lenient.softmax_cross_entropy[reduction == "none"],
            formula,
            tensors,
            axis=axis,
            label_smoothing=label_smoothing,
            reduction=reduction,
            dtype=result_dtype(input, target, weight),
        )
    compiles = (
        is_dynamo_compiling()
        and weight is None
        and input.is_cuda
        and input.ndim == 2
        and target.shape == input.shape[:1]
        and 0 <= label_smoothing <= 1
        and reduction in REDUCTIONS
    )
    return run(
        cl.sparse_softmax_cross_entropy,
        formula,
        {"logits": input, "labels": target, "weight": weight},
        compiles=compiles,
        axis=axis,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        dtype=result_dtype(input),
    )


@replaces(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(log_probabilities: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        # The slope is a weight alone, so PyTorch's gradient is masked already.
        own = without_uncounted(log_probabilities, labels, weight)
        return F.nll_loss(own, labels, weight, size_average, ignore_index, reduce, reduction)

    # There is nothing to fuse, so PyTorch's is as quick. Ours is for the mask of a weight of 0.
    if weight is None or not (are_served(input, target) and size_average is reduce is None):
        return formula(input, target, weight)
    tensors = {"log_probabilities": input, "labels": target, "weight": weight}
    return run(
        cl.nll_loss,
        formula,
        tensors,
        axis=int(input.ndim > 1),
        ignore_index=ignore_index,
        reduction=reduction,
        dtype=result_dtype(input),
    )


def _is_reduced_ranking(scores: Tensor, labels: Tensor, reduction: str) -> bool:
    """PyTorch drops a term that is NaN, and so has a finite unreduced loss where ours has none."""
    return reduction != "none" and are_served(scores, labels) and scores.shape[-1:] != (0,)


@replaces(F.multi_margin_loss)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(scores: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        options = p, margin, weight, size_average, reduce, reduction
        inputs = (without_uncounted(scores, labels, weight),)
        return masked(F.multi_margin_loss, inputs, labels, *options, axes=(-1,))

    if not (
        _is_reduced_ranking(input, target, reduction)
        and size_average is reduce is None
        and input.ndim == 2
    ):
        return formula(input, target, weight)
    tensors = {"scores": input, "labels": target, "weight": weight}
    return run(
        cl.multi_margin_loss,
        formula,
        tensors,
        p=p,
        margin=margin,
        reduction=reduction,
        dtype=result_dtype(input),
    )


@replaces(F.multilabel_margin_loss)
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(scores: Tensor, labels: Tensor) -> Tensor:
        return _formulas.multilabel_margin_loss(scores, labels, size_average, reduce, reduction)

    if not (
        _is_reduced_ranking(input, target, reduction)
        and size_average is reduce is None
        and input.ndim <= 2
    ):
        return formula(input, target)
    tensors = {"scores": input, "labels": target}
    return run(
        cl.multilabel_margin_loss, formula, tensors, reduction=reduction, dtype=result_dtype(input)
    )


@replaces(F.margin_ranking_loss)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(first: Tensor, second: Tensor, signs: Tensor) -> Tensor:
        return masked(
            F.margin_ranking_loss, (first, second, signs), margin, size_average, reduce, reduction
        )

    if not (
        are_served(input1, input2, target)
        and size_average is reduce is None
        and input1.ndim == target.ndim
    ):
        return formula(input1, input2, target)
    tensors = {"first": input1, "second": input2, "signs": target}
    return run(
        _lenient.margin_ranking_loss[reduction == "none"],
        formula,
        tensors,
        margin=margin,
        reduction=reduction,
        dtype=result_dtype(input1, input2, target),
    )


@replaces(F.cosine_embedding_loss)
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(first: Tensor, second: Tensor, signs: Tensor) -> Tensor:
        options = margin, size_average, reduce, reduction
        return masked(F.cosine_embedding_loss, (first, second), signs, *options, axes=(-1,))

    if not (
        are_served(input1, input2, target)
        and size_average is reduce is None
        and input1.ndim == target.ndim + 1 <= 2
    ):
        return formula(input1, input2, target)
    tensors = {"first": input1, "second": input2, "signs": target}
    return run(
        _lenient.cosine_embedding_loss[reduction == "none"],
        formula,
        tensors,
        margin=margin,
        reduction=reduction,
        dtype=result_dtype(input1, input2),
    )


@replaces(F.triplet_margin_loss)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    def formula(anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        options = margin, p, eps, swap, size_average, reduce, reduction
        return masked(F.triplet_margin_loss, (anchor, positive, negative), *options, axes=(-1,))

    if not (
        are_served(anchor, positive, negative) and size_average is reduce is None and margin > 0
    ):
        return formula(anchor, positive, negative)
    tensors = {"anchor": anchor, "positive": positive, "negative": negative}
    return run(
        _lenient.triplet_margin_loss,
        formula,
        tensors,
        margin=margin,
        p=p,
        eps=eps,
        swap=swap,
        reduction=reduction,
        dtype=result_dtype(anchor, positive, negative),
    )


@replaces(F.triplet_margin_with_distance_loss)
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    def theirs(anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return F.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=distance_function,
            margin=margin,
            swap=swap,
            reduction=reduction,
        )

    def formula(anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return masked(theirs, (anchor, positive, negative), axes=(-1,))

    # The user's own distance may mix the samples, and have parameters that it closes over.
    if distance_function is not None and not _is_default_distance(distance_function):
        return theirs(anchor, positive, negative)
    if not (are_served(anchor, positive, negative) and margin > 0):
        return formula(anchor, positive, negative)
    tensors = {"anchor": anchor, "positive": positive, "negative": negative}
    dtype = result_dtype(anchor, positive, negative, widens=anchor.is_cuda)
    return run(
        _lenient.triplet_margin_loss,
        formula,
        tensors,
        margin=margin,
        swap=swap,
        reduction=reduction,
        dtype=dtype,
    )


def _is_default_distance(distance: Callable[..., Tensor]) -> bool:
    """The module passes this one where the user gives none."""
    if type(distance) is not torch.nn.PairwiseDistance:
        return False
    return (distance.norm, distance.eps, distance.keepdim) == (2, 1e-6, False)


@replaces(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    def formula(logits: Tensor, **_: Tensor) -> Tensor:
        rest = targets, input_lengths, target_lengths, blank, reduction, zero_infinity
        return masked(F.ctc_loss, (logits,), *rest, axes=(0, -1))

    if not are_served(log_probs, targets) or log_probs.ndim != 3 or torch.compiler.is_compiling():
        return formula(log_probs)
    frames = torch.as_tensor(input_lengths).flatten()
    lengths = torch.as_tensor(target_lengths).flatten()
    tensors = {
        "logits": log_probs,
        "labels": targets,
        "input_lengths": frames,
        "label_lengths": lengths,
    }
    try:
        tensors, bounds = rewritten(_ctc_as_given._spec, tensors, {})
    except (TypeError, ValueError, IndexError):
        return formula(log_probs)
    if tensors["labels"].ndim != 2 or not len(frames) == len(lengths) == log_probs.shape[1] > 0:
        return formula(log_probs)
    # On the host, PyTorch refuses a length beyond its array, which costs it no wait.
    for own, most in ((frames, len(log_probs)), (lengths, tensors["labels"].shape[1])):
        if own.is_cpu and not 0 <= min(listed := own.tolist()) <= max(listed) <= most:
            return formula(log_probs)
    return run(
        _ctc_as_given,
        formula,
        {name: x.to(log_probs.device) for name, x in tensors.items()},
        **bounds,
        blank=blank,
        zero_infinity=zero_infinity,
        reduction=reduction,
        dtype=result_dtype(log_probs),
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy`, within 4 GiB of scratch memory where it can.

    It also takes an `input` of any rank, and needs no PyTorch that has this function. `options`
    tune PyTorch's own chunks, and have no effect here.
    """
    if isinstance(label_smoothing, Tensor):
        label_smoothing = float(label_smoothing)
    formula: Callable[..., Tensor] = partial(
        _formulas.linear_cross_entropy,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    given = {
        "hidden": input,
        "linear_weight": linear_weight,
        "labels": target,
        "linear_bias": linear_bias,
        "weight": weight,
    }
    tensors = {name: x for name, x in given.items() if x is not None}
    is_usual = (
        are_served(*tensors.values())
        and (are_plain(tensors) or (type(input) is Tensor and _shards.is_dtensor(linear_weight)))
        and linear_weight.ndim == 2
        and input.shape == (*target.shape, linear_weight.shape[1])
        and not target.is_floating_point()
        and target.dtype != torch.bool
        and (linear_bias is None or linear_bias.shape == linear_weight.shape[:1])
        and (
            weight is None or (weight.shape == linear_weight.shape[:1] and not weight.requires_grad)
        )
        and linear_weight.numel() > 0
        and 0 <= label_smoothing <= 1
        and reduction in REDUCTIONS
    )
    if not is_usual:
        return formula(**tensors)
    settings = {
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
        "dtype": result_dtype(input),
    }
    result: Tensor = _heads.run(
        cl.linear_cross_entropy, tensors, settings, with_autocast(formula, input)
    )
    return result


# Looked up here, PyTorch's other functions cost no more than they do there.
for _name in dir(F):
    if not _name.startswith("_"):
        globals().setdefault(_name, getattr(F, _name))
