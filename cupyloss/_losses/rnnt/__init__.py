"""The loss of a transducer."""

from __future__ import annotations

from typing import Unpack

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.functor import Functor, Own, Settings, settings
from cupyloss._core.operands import PREDICTIONS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._losses.rnnt import cpu, plan
from cupyloss._losses.rnnt.problem import RnntProblem
from cupyloss._losses.utterances import INPUTS, TRANSCRIPTS

_OWN = Own(RnntProblem, plan.plan, plan.buffers, RnntProblem.samples)
_FUNCTOR = Functor("rnnt", "Rnnt", cpu.run, own=_OWN)
_THEIR_NAMES = ("targets", "logit_lengths", "target_lengths")


@loss(
    _FUNCTOR, {"logits": PREDICTIONS, **dict(zip(_THEIR_NAMES, TRANSCRIPTS.values(), strict=True))}
)
def _rnnt_as_given(
    logits: Array,
    targets: Array,
    logit_lengths: Array,
    target_lengths: Array,
    *,
    blank: int,
    clamp: float,
    fused_log_softmax: bool,
    reduction: Reduction,
    **shared: Unpack[Shared],
) -> Settings:
    """torchaudio's may take log-probabilities as they are, and lets the blank be a label too."""
    normalises = options.flag("fused_log_softmax", fused_log_softmax)
    clamp = options.number("clamp", clamp)
    flags = options.integer("blank", blank), True, normalises, clamp > 0, 0
    return settings(clamp, flags=flags, axis=-1)


@loss(_FUNCTOR, INPUTS)
def _rnnt_of_pairs(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    classes: int,
    blank: int,
    reduction: Reduction,
    **shared: Unpack[Shared],
) -> Settings:
    """Of all the `classes`, a cell has just the log-probabilities of the blank and of its label."""
    return settings(
        0.0, flags=(options.integer("blank", blank), False, False, False, classes), axis=-1
    )


@without_hessian
@loss(_FUNCTOR, INPUTS)
def rnnt_loss(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Negative log-likelihood of a sequence of labels under a transducer, over all its alignments.

    An alignment may emit any number of labels in a frame, and goes on to the next frame by a blank.
    So a sample may have more labels than frames, or none. The mean is over the batch.

    Padding is never read, and has a gradient of 0. A length beyond its array, and a blank among the
    labels, are treated as a label out of range is. A sample that no alignment can explain has an
    infinite loss and a gradient of NaN.

    Parameters
    ----------
    logits : array of shape (batch, time, labels + 1, classes)
        The joiner's scores before the softmax, for each frame after each number of labels. They may
        be longer than the longest sample. Log-probabilities give the same loss.
    labels : array of integers
        Of shape (batch, longest), with any padding.
    input_lengths, label_lengths : array of integers
        How many frames, and how many labels, each sample has.
    blank : int
        The class that ends a frame. A negative one counts from the end.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.rnnt_loss(np.zeros((1, 2, 2, 2)), [[1]], [2], [1]).round(4)  # two paths of three steps
    np.float64(1.3863)
    """
    return settings(0.0, flags=(options.integer("blank", blank), False, True, False, 0), axis=-1)
