"""Connectionist temporal classification."""

from __future__ import annotations

from typing import Unpack

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.functor import Functor, Own, Settings, settings
from cupyloss._core.operands import Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._losses.ctc import cpu, lengths, plan, problem
from cupyloss._losses.utterances import INPUTS


def _settings(blank: int, zero_infinity: bool, *, normalises: bool) -> Settings:
    if (blank := options.integer("blank", blank)) < 0:
        raise ValueError(f"blank must be a class, from 0 on, got {blank}")
    flags = blank, not normalises, normalises, options.flag("zero_infinity", zero_infinity)
    return settings(flags=flags, axis=-1)


_OWN = Own(problem.CtcProblem, plan.plan, plan.buffers, problem.CtcProblem.samples)
_FUNCTOR = Functor("ctc", "Ctc", cpu.run, own=_OWN)


@loss(_FUNCTOR, INPUTS, rewrite=lengths.rewrite)
def _ctc_as_given(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    blank: int,
    zero_infinity: bool,
    reduction: Reduction,
    **shared: Unpack[Shared],
) -> Settings:
    """PyTorch's takes no log-softmax, so that priors or a penalty on the blank stay in force."""
    return _settings(blank, zero_infinity, normalises=False)


@without_hessian
@loss(_FUNCTOR, INPUTS, rewrite=lengths.rewrite)
def ctc_loss(
    logits: Array,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """Negative log-likelihood of a sequence of labels, over all its alignments with the frames.

    As in PyTorch, the mean first divides each loss by its number of labels. A sample with too few
    frames for its labels has an infinite loss and a gradient of NaN. A length beyond its array, and
    a blank among the labels, are treated as a label out of range is.

    Time and memory follow the lengths, and not the padding. If the lengths are on the GPU, and the
    padded lattice would take over 128 MiB, a call waits to read them.

    Parameters
    ----------
    logits : array of shape (time, batch, classes)
        Scores before the softmax. Log-probabilities give the same loss.
    labels : array of integers
        Of shape (batch, longest), with any padding. They may instead follow each other in one
        run, but a call then waits to read their lengths on the host.
    input_lengths, label_lengths : array of integers
        How many frames, and how many labels, each sample has.
    blank : int
        The class that stands for no label.
    zero_infinity : bool
        Give a sample that cannot be aligned loss 0 and gradient 0.

    Examples
    --------
    >>> import cupyloss as cl, numpy as np
    >>> cl.ctc_loss(np.zeros((2, 1, 2)), [[1]], [2], [1]).round(4)  # three of four paths
    np.float64(0.2877)
    """
    return _settings(blank, zero_infinity, normalises=True)
