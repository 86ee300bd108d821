"""Losses that mean nothing, but use all of the contract. Their functors are in ``probes.hip``.

The table of cases runs them through every strategy, so that a real loss need not be.
"""

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.domains import SIGN
from cupyloss._core.functor import Functor, Sweep, settings
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    PREDICTIONS,
    PROBABILITIES,
    Direction,
    Extent,
    Operand,
)
from cupyloss._cpu.maths import times

FILE = "../../tests/probes"
SIGNS = Operand(Extent.ROW, Direction.CONSTANT, SIGN)


class _Labelled:
    def __init__(self, rows, x, targets, signs, weight):
        self.rows, self.x, self.targets = rows, x, targets
        self.factors = (1 + rows.columns % 3).astype(x.dtype) * (1 if weight is None else weight)
        self.away, self.scale = x - rows.sum(x) / rows.length, (2 + signs) / rows.length

    def value(self):
        own = self.rows.label_weight * self.rows.at_label(self.x * self.targets)
        return own + self.scale * self.rows.sum(self.factors * self.targets * self.away**2)

    def gradient(self, index):
        rows, pulls, own = self.rows, self.factors * self.targets * self.away, np.zeros_like(self.x)
        rows.set_at_label(own, rows.label_weight)
        if index == 1:
            return self.scale * self.factors * self.away**2 + own * self.x
        return 2 * self.scale * (pulls - rows.sum(pulls) / rows.length) + own * self.targets


class _Paired:
    def __init__(self, rows, first, second, signs):
        self.rows, self.first, self.joint, self.signs = rows, first, first + second, signs
        self.pull = (1 + rows.columns % 3).astype(first.dtype) * self.joint

    def value(self):
        return self.rows.sum(self.pull * self.joint), self.signs * self.rows.sum(self.first**2)

    def gradient(self, index, joint, own):
        return 2 * (times(joint, self.pull) + times((index == 0) * own, self.signs * self.first))


@loss(
    Functor(FILE, "LabelledProbe", _Labelled, sums=2, slopes=4, first_sweep=Sweep("Mean", 1, 1)),
    {
        "logits": PREDICTIONS,
        "targets": PROBABILITIES,
        "labels": CLASS_LABELS,
        "signs": SIGNS,
        "weight": CLASS_WEIGHTS,
    },
    mean_by_weight=True,
)
def labelled_probe(
    logits,
    targets,
    labels,
    signs,
    *,
    axis=-1,
    weight=None,
    ignore_index=None,
    reduction="none",
    **shared,
):
    return settings(axis=axis, ignore_index=ignore_index, weighs_columns=True)


@loss(
    Functor(FILE, "PairedProbe", _Paired, sums=2, slopes=2),
    {"first": PREDICTIONS, "second": PREDICTIONS, "signs": SIGNS},
    results=2,
)
def paired_probe(first, second, signs, *, axis=-1, **shared):
    return settings(axis=axis)
