"""The multi-label margin loss."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray, blocks, part
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import LABEL_LISTS, PREDICTIONS, Array
from cupyloss._core.own.lists import MultilabelProblem, is_listed
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.own import OwnCall


def _on_cpu(call: OwnCall) -> list[NDArray]:
    problem, result = call.problem, call.gradient(FIRST_INPUT)
    losses = np.zeros(problem.loss_shape)
    for block in blocks(problem.loss_shape, problem.length):
        x, labels = (part(call.operands[slot], block) for slot in (FIRST_INPUT, LABELS))
        is_kept = ~part(call.is_masked, block)[..., None]
        totals, gradient = _hinges(x.astype(problem.real), labels, is_listed(labels) & is_kept)
        part(losses, block)[...] = totals / np.float64(problem.length)
        if result is not None:
            part(result, block)[...] = (
                gradient * part(call.upstreams[0], block)[..., None] / problem.length
            )
    return [losses]


def _hinges(x: NDArray, labels: NDArray, is_label: NDArray) -> tuple[NDArray, NDArray]:
    columns, is_other = np.arange(x.shape[-1]), np.ones(x.shape, bool)
    turns = [
        np.where(is_label[..., j, None], labels[..., j, None].astype(np.intp), -1)
        for j in range(is_label.sum(-1).max())
    ]
    for label in turns:
        is_other &= columns != label
    totals, gradient = np.zeros(x.shape[:-1]), np.zeros_like(x)
    for label in turns:
        excess = (x - np.take_along_axis(x, label, -1)) + 1
        hinges = np.where(is_other & (label >= 0), np.maximum(excess, 0), 0)
        totals += hinges.sum(-1, np.float64)
        flow = np.sign(hinges)
        gradient += np.where(columns == label, -flow.sum(-1, keepdims=True), flow)
    return totals, gradient


@loss(
    Functor("multilabel_margin", "NoOptions", _on_cpu, own_problem=MultilabelProblem),
    {"scores": PREDICTIONS, "labels": LABEL_LISTS},
)
def multilabel_margin_loss(
    scores: Array, labels: Array, *, reduction: Reduction = "mean", **shared: Unpack[Shared]
) -> Settings:
    """Hinge loss of samples with several classes each: ``sum(max(0, 1 - x[y] + x[i])) / C``.

    The sum is over each of a sample's labels y, and each class i that is none of them.

    Parameters
    ----------
    scores : array
        The classes lie along the last axis.
    labels : array of integers
        In the shape of `scores`. Each row lists its classes, and the list ends at the first -1.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.multilabel_margin_loss([[1.0, 2.0, 4.0, 8.0]], [[3, 0, -1, 1]])
    array(1.5)
    """
    return settings(axis=-1)
