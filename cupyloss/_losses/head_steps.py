"""Two small steps of a head. ``kernels_src/losses/head_steps.hip`` explains them."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import PREDICTIONS, TARGETS, Array
from cupyloss._core.spec import Shared
from cupyloss._cpu.rows import Rows


class _MaskedProduct:
    def __init__(self, x: NDArray, factor: NDArray) -> None:
        self.product = np.where((x == 0) | (factor == 0), 0, x * factor)

    def value(self) -> NDArray:
        return self.product


class _Highest:
    def __init__(self, rows: Rows, x: NDArray) -> None:
        top = rows.max(x := np.fmax(x, -np.inf))
        self.results = top, -rows.max(np.where(x == top, -rows.columns.astype(x.dtype), -np.inf))

    def value(self) -> tuple[NDArray, NDArray]:
        return self.results


@loss(Functor("head_steps", "MaskedProduct", _MaskedProduct), {"x": PREDICTIONS, "factor": TARGETS})
def _masked_product(x: Array, factor: Array, **shared: Unpack[Shared]) -> Settings:
    return settings()


@loss(
    Functor("head_steps", "Highest", _Highest, sums=2, slopes=1), {"logits": PREDICTIONS}, results=2
)
def _highest(logits: Array, **shared: Unpack[Shared]) -> Settings:
    return settings(axis=-1)
