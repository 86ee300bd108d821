"""A softmax whose rows come in slices. ``kernels_src/losses/vocabulary_slice.hip`` explains it."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import CLASS_WEIGHTS, PREDICTIONS, Array, Direction, Extent, Operand
from cupyloss._core.spec import Shared
from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows
from cupyloss._losses.logit_transform import Transform, checked_transform

NO_MOMENT, WEIGHTED_SUM, MEAN = range(3)
SUMS = ("others", "at_label", "moment")
COEFFICIENTS = ("log_total", "level", "at_label", "soft", "tilt", "centre")
_PER_ROW = Operand(Extent.ROW, Direction.CONSTANT)


class _Sums:
    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        label: NDArray,
        others: NDArray,
        at_label: NDArray,
        moment: NDArray,
        first: float,
        scale: float,
        per_cap: float,
        which: int,
        kind: int,
    ) -> None:
        x, is_label = Transform(x, scale, per_cap, kind).logits, rows.columns == label - first
        rest = np.where(is_label, -np.inf, x)
        top = np.maximum(np.maximum(rows.max(rest), others), np.finfo(x.dtype).min)
        terms, earlier = np.exp(rest - top), np.exp(others - top)
        total = rows.sum(terms) + earlier
        if which == WEIGHTED_SUM:
            moment = moment + rows.sum(x if weight is None else times(weight, x))
        elif which == MEAN:
            moment = times(rows.sum(times(terms, rest)) + moment * earlier, 1 / total)
        self.results = top + np.log(total), at_label + rows.sum(np.where(is_label, x, 0)), moment

    def value(self) -> tuple[NDArray, ...]:
        return self.results


class _Gradient:
    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        label: NDArray,
        log_total: NDArray,
        level: NDArray,
        at_label: NDArray,
        soft: NDArray,
        tilt: NDArray,
        centre: NDArray,
        first: float,
        scale: float,
        per_cap: float,
        which: int,
        kind: int,
    ) -> None:
        transform = Transform(x, scale, per_cap, kind)
        p = np.exp(transform.logits - log_total)
        result = p * level
        if which == MEAN:
            result += tilt * times(p, transform.logits - centre)
        result = np.where(rows.columns == label - first, at_label, result)
        if which == WEIGHTED_SUM:
            result -= soft if weight is None else soft * weight
        self.result = transform.chain(result)

    def gradient(self, index: int) -> NDArray:
        return self.result


def _settings(first: int, which: int, temperature: float, softcap: float | None) -> Settings:
    scale, per_cap, kind = checked_transform(temperature, softcap)
    return settings(
        first, scale, per_cap, flags=(which, kind), axis=-1, weighs_columns=which == WEIGHTED_SUM
    )


@loss(
    Functor("vocabulary_slice", "SliceSums", _Sums, sums=4, slopes=1),
    {"logits": PREDICTIONS, "weight": CLASS_WEIGHTS, **dict.fromkeys(("label", *SUMS), _PER_ROW)},
    results=3,
)
def _slice_sums(
    logits: Array,
    label: Array,
    others: Array,
    at_label: Array,
    moment: Array,
    *,
    first: int,
    which: int,
    temperature: float = 1.0,
    softcap: float | None = None,
    weight: Array = None,
    **shared: Unpack[Shared],
) -> Settings:
    return _settings(first, which, temperature, softcap)


@loss(
    Functor("vocabulary_slice", "SliceGradient", _Gradient, sums=1, slopes=7),
    {
        "logits": PREDICTIONS,
        "weight": CLASS_WEIGHTS,
        **dict.fromkeys(("label", *COEFFICIENTS), _PER_ROW),
    },
)
def _slice_gradient(
    logits: Array,
    label: Array,
    log_total: Array,
    level: Array,
    at_label: Array,
    soft: Array,
    tilt: Array,
    centre: Array,
    *,
    first: int,
    which: int,
    temperature: float = 1.0,
    softcap: float | None = None,
    weight: Array = None,
    **shared: Unpack[Shared],
) -> Settings:
    return _settings(first, which, temperature, softcap)
