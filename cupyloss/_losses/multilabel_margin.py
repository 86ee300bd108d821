"""The multi-label margin loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core.blocks import BLOCK_ELEMENTS, NDArray, blocks, part
from cupyloss._core.functor import Functor, Own, Settings, settings
from cupyloss._core.layout import (
    VECTOR_BYTES,
    Layout,
    ceil_div,
    ceil_power_of_two,
    common_power_of_two,
    count,
    merge_axes,
    round_up,
    sort_axes,
)
from cupyloss._core.lists import Fetch, ListProblem
from cupyloss._core.operands import LABEL_LISTS, PREDICTIONS, Array
from cupyloss._core.problem import Form
from cupyloss._core.slots import FIRST_INPUT, LABELS
from cupyloss._core.spec import Reduction, Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.own import OwnCall
from cupyloss._plan.builder import Builder
from cupyloss._plan.launches import Plan, Skeleton
from cupyloss._plan.packing import pack_access_beside, space

# A lane holds so many bytes of scores at most, and a multiple of so many scores.
_HELD_BYTES, _MIN_HELD = 80, 4
# A smaller team would write parts of sectors.
_MIN_LANES = 4
# The labels whose hinges a lane adds up in single precision.
_MAX_GROUP = 64


class _Problem(ListProblem):
    def __init__(self, form: Form, given: Mapping[int, Layout]) -> None:
        super().__init__(form, given)
        self.rereads_inputs = True

    def check_lists(self, slot: int, fetch: Fetch) -> None:
        wanted = f"in [0, {self.length}), or the -1 that ends a list"
        every = fetch(LABELS)
        for block in blocks(self.loss_shape, self.length):
            labels = part(every, block)
            is_bad = _is_listed(labels) & ((labels < 0) | (labels >= self.length))
            self._refuse(LABELS, is_bad, block, fetch, wanted)

    def _check_inputs(self) -> None:
        self._check_integers(LABELS)
        if (shape := self.layouts[LABELS].shape) != self.shape:
            raise ValueError(
                f"labels must have the shape of scores, {self.shape}, got {shape}: each row lists "
                f"its classes, and is filled up with -1"
            )


def _is_listed(labels: NDArray) -> NDArray:
    """Which entries come before the first -1 of their row."""
    return np.logical_and.accumulate(labels != -1, axis=-1)


def _on_cpu(call: OwnCall) -> list[NDArray]:
    problem, result = call.problem, call.gradient(FIRST_INPUT)
    losses, length = np.zeros(problem.loss_shape), problem.length
    for block in blocks(problem.loss_shape, length) if length else ():
        x, labels = (part(call.operands[slot], block) for slot in (FIRST_INPUT, LABELS))
        counts = np.where(part(call.is_masked, block), 0, _is_listed(labels).sum(-1))
        rows = x.reshape(-1, length).astype(problem.real), labels.reshape(-1, length)
        totals, gradient = _hinges(*rows, counts.reshape(-1))
        part(losses, block)[...] = totals.reshape(counts.shape)
        if result is not None:
            factors = part(call.upstreams[0], block)[..., None] / length
            part(result, block)[...] = times(factors, gradient.reshape(x.shape))
    return [losses / np.float64(length)]


def _hinges(x: NDArray, labels: NDArray, counts: NDArray) -> tuple[NDArray, NDArray]:
    """The longest lists come first, so the rows that have yet more labels are always a prefix."""
    order = np.argsort(-counts)
    x, counts = x[order], counts[order]
    labels, is_other = labels[order, : counts[0]].astype(np.intp), np.ones(x.shape, bool)
    rows, places = np.nonzero(np.arange(counts[0]) < counts[:, None])
    is_other[rows, labels[rows, places]] = False
    totals, gradient, done = np.zeros(len(x)), np.zeros_like(x), 0
    while n := np.count_nonzero(counts > done):
        stop = min(counts[n - 1], done + max(BLOCK_ELEMENTS // x[:n].size, 1))
        at_labels, done = (np.arange(n)[:, None], labels[:n, done:stop]), stop
        excess = (x[:n, None] - x[at_labels][..., None]) + 1
        hinges = np.where(is_other[:n, None], np.maximum(excess, 0), 0)
        totals[:n] += hinges.sum((1, 2), np.float64)
        flow = np.sign(hinges)
        gradient[:n] += flow.sum(1)
        np.subtract.at(gradient, at_labels, flow.sum(2))
    back = np.argsort(order)
    return totals[back], gradient[back]


def _plan(builder: Builder) -> Plan:
    problem, device = builder.problem, builder.device.with_registers()
    *rows, columns = builder.axes(builder.arrays)
    rows = merge_axes(sort_axes(rows, problem.spec.streams), problem.spec.slot_count)
    held = _HELD_BYTES // problem.real.itemsize // _MIN_HELD * _MIN_HELD
    lanes = min(max(ceil_power_of_two(ceil_div(columns.length, held)), _MIN_LANES), device.wave)
    chunks = max(ceil_div(columns.length, lanes * held), 1)
    held = round_up(max(ceil_div(columns.length, lanes * chunks), 1), _MIN_HELD)
    streams = [FIRST_INPUT, *builder.outputs]
    widest = min(VECTOR_BYTES // max(map(builder.itemsize, streams)), _MIN_HELD)
    is_adjacent = columns.strides[FIRST_INPUT] == builder.itemsize(FIRST_INPUT)
    width = common_power_of_two(columns.length, widest) if is_adjacent else 1
    access = {s: pack_access_beside(builder.layouts, s, width, columns, rows) for s in streams}

    threads, group = min(builder.threads(), device.max_threads), min(_MIN_HELD * lanes, _MAX_GROUP)
    blocks = builder.blocks(ceil_div(count(rows) * lanes, threads), sums=builder.sums)
    index = device.index_type(count(rows), columns.length)
    note_bytes = 3 * max(problem.real.itemsize, 8 if index == "i64" else 4)
    builder.launch(
        "compare each label with the other classes",
        Skeleton("own/multilabel_margin", "MultilabelMargin"),
        builder.scalar_access(*builder.arrays) | access,
        {"rows": space(rows), "step": columns.strides, "columns": columns.length},
        blocks,
        (threads, 1),
        shared=threads // lanes * (group + 1) * note_bytes,
        max_threads=device.max_threads,
        Index=index,
        kRank=len(rows),
        kLanes=lanes,
        kWidth=width,
        kDepth=held // width,
        kGroup=group,
        kNoteBytes=note_bytes,
    )
    builder.finish_sum(blocks)
    return builder.plan("a team for each row", [columns, *rows])


@without_hessian
@loss(
    Functor("multilabel_margin", "NoOptions", _on_cpu, own=Own(_Problem, _plan)),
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
