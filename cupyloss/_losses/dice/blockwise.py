"""Dice on Dask arrays, as two losses: the sums of each block, and the ratio of their totals."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._call.arrays import as_array, is_dask
from cupyloss._core import options
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import PREDICTIONS, Array
from cupyloss._core.request import Request
from cupyloss._core.results import checked_dtype, value_dtype
from cupyloss._core.slots import VALUE, gradient_slot
from cupyloss._core.spec import Call, Reduction, Shared
from cupyloss._losses.dice.cpu import Ratio
from cupyloss._losses.dice.functor import FUNCTOR, INPUTS


@loss(FUNCTOR, INPUTS, results=2)
def _dice_sums(
    logits: Array, targets: Array, checked: Settings, **shared: Unpack[Shared]
) -> Settings:
    return checked


@loss(Functor("dice_ratio", "DiceRatio", Ratio), {"hits": PREDICTIONS, "errors": PREDICTIONS})
def _dice_ratio(
    hits: Array, errors: Array, smooth: float, reduction: Reduction, **shared: Unpack[Shared]
) -> Settings:
    return settings(smooth)


def on_dask(request: Request, call: Call, upstream: Array) -> Any:
    weight = call.sample_weight
    if options.is_number(weight):
        is_kept = int(weight != 0)
    elif weight is not None:
        weight = weight if is_dask(weight) else as_array("sample_weight", weight)[0]
        # Dask's comparisons fail on an empty chunk of an axis of length 1.
        is_kept = weight.astype(bool).astype(np.int8)
    inputs = (*call.arrays, call.settings)
    mask: dict[str, Any] = {} if weight is None else {"sample_weight": is_kept}
    wide = call.dtype if call.dtype and np.dtype(call.dtype) == np.float64 else None
    sums = _dice_sums(
        *inputs, **mask, out=call.out, workspace=call.workspace, check=call.check, dtype=wide
    )
    dtype = value_dtype(
        [call.arrays[0].dtype], checked_dtype(call.dtype), is_wide=call.reduction != "none"
    )
    ratio: Any = (*sums, call.settings.numbers[2], call.reduction)
    shared: Shared = {"sample_weight": weight, "divisor": call.divisor, "dtype": dtype}
    if not request.differentiated:
        return _dice_ratio(*ratio, **shared)
    value, slopes = _dice_ratio.value_and_grad(*ratio, grad_output=upstream, **shared)
    wrt = tuple(request.spec.names[slot] for slot in request.differentiated)
    gradients = _dice_sums.backward(slopes, *inputs, **mask, wrt=wrt, dtype=wide)
    slots = map(gradient_slot, request.differentiated)
    return request.assemble({VALUE: value, **dict(zip(slots, gradients, strict=True))})
