"""The row loss of a transducer's head."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import CLASS_LABELS, PREDICTIONS, Array
from cupyloss._core.spec import Shared
from cupyloss._cpu.rows import Rows, Softmax


class _BlankAndLabel:
    def __init__(self, rows: Rows, x: NDArray, blank: int) -> None:
        self.rows, self.softmax, self.is_blank = rows, Softmax(rows, x), rows.columns == blank

    def value(self) -> tuple[NDArray, NDArray]:
        shifted, log_total = self.softmax.shifted, self.softmax.log_total
        at_blank = self.rows.sum(np.where(self.is_blank, shifted, 0))
        return at_blank - log_total, self.rows.at_label(shifted) - log_total

    def gradient(self, index: int, by_blank: Any, by_label: Any) -> NDArray:
        of_label, complements = -self.softmax.probabilities, self.softmax.complements
        of_blank = np.where(self.is_blank, complements, of_label)
        self.rows.set_at_label(of_label, self.rows.at_label(complements))
        return of_blank * by_blank + of_label * by_label


@loss(
    Functor("blank_and_label", "BlankAndLabel", _BlankAndLabel, sums=4, slopes=5),
    {"logits": PREDICTIONS, "labels": CLASS_LABELS},
    results=2,
)
def _blank_and_label(
    logits: Array, labels: Array, *, blank: int, **shared: Unpack[Shared]
) -> Settings:
    """The log-probabilities of the class `blank`, which is not negative, and of the label."""
    return settings(flags=(blank,), axis=-1)
