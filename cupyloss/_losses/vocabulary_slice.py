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
SUMS = ("top", "rest", "at_label", "mass", "moment")
COEFFICIENTS = ("top", "level", "own", "soft", "tilt", "centre")
_PER_ROW = Operand(Extent.ROW, Direction.CONSTANT)


class _Sums:
    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        label: NDArray,
        top: NDArray,
        rest: NDArray,
        at_label: NDArray,
        mass: NDArray,
        moment: NDArray,
        first: float,
        scale: float,
        per_cap: float,
        which: int,
        kind: int,
    ) -> None:
        x, is_label = Transform(x, scale, per_cap, kind).capped, rows.columns == label - first
        highest = np.maximum(rows.max(x), top)
        lags, drop = (x - highest) * scale, (top - highest) * scale
        terms, fade = np.exp(lags), np.exp(drop)
        if which == MEAN:
            moment = rows.sum(times(terms, lags)) + times(fade, moment + times(1 + rest, drop))
        else:
            at_label = at_label + rows.sum(np.where(is_label, x, 0))
        if which == WEIGHTED_SUM:
            weight = np.ones(x.shape[-1], x.dtype) if weight is None else weight
            moment = rows.sum(times(weight, lags)) + moment + times(mass, drop)
            mass = rows.sum(weight) + mass
        # The ones of the top terms are counted apart, so that a confident row keeps its digits.
        tops, is_level = (lags == 0).astype(x.dtype), drop == 0
        rivals = rows.sum(terms - tops) + np.where(is_level, rest, (1 + rest) * fade)
        self.results = highest, rivals + (rows.sum(tops) + is_level - 1), at_label, mass, moment

    def value(self) -> tuple[NDArray, ...]:
        return self.results


class _Gradient:
    def __init__(
        self,
        rows: Rows,
        x: NDArray,
        weight: NDArray | None,
        label: NDArray,
        top: NDArray,
        level: NDArray,
        own: NDArray,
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
        terms = np.exp(lags := (transform.capped - top) * scale)
        result = terms * level
        if which == MEAN:
            result += tilt * times(terms, lags - centre)
        else:
            result = np.where(rows.columns == label - first, own, result)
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
    Functor("vocabulary_slice", "SliceSums", _Sums, sums=6, slopes=1),
    {"logits": PREDICTIONS, "weight": CLASS_WEIGHTS, **dict.fromkeys(("label", *SUMS), _PER_ROW)},
    results=len(SUMS),
)
def _slice_sums(
    logits: Array,
    label: Array,
    top: Array,
    rest: Array,
    at_label: Array,
    mass: Array,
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
    top: Array,
    level: Array,
    own: Array,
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
