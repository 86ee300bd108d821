"""The Dice and Tversky losses. ``kernels_src/own/dice.hip`` explains hits and errors."""

from __future__ import annotations

from typing import Any, Literal, Unpack

import numpy as np

from cupyloss._api.loss import loss
from cupyloss._call.arrays import as_array, is_dask
from cupyloss._core import options
from cupyloss._core.blocks import NDArray, blocks, part
from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.operands import (
    PREDICTIONS,
    PROBABILITIES,
    Array,
)
from cupyloss._core.own.dice import LOGITS, Activation, DiceProblem
from cupyloss._core.own.dice import TARGETS as MASKS
from cupyloss._core.request import Request
from cupyloss._core.results import checked_dtype, value_dtype
from cupyloss._core.slots import VALUE, gradient_slot
from cupyloss._core.spec import Call, Reduction, Shared
from cupyloss._cpu.maths import Logistic, reciprocal_or_zero, times
from cupyloss._cpu.own import OwnCall
from cupyloss._cpu.rows import Rows, Softmax

_ACTIVATIONS = {None: Activation.NONE, "sigmoid": Activation.SIGMOID, "softmax": Activation.SOFTMAX}
_INPUTS = {"logits": PREDICTIONS, "targets": PROBABILITIES}


class _Ratio:
    def __init__(self, hits: NDArray, errors: NDArray, smooth: float) -> None:
        self.rest, self.errors = hits + smooth / 2, errors
        self.per_all = reciprocal_or_zero(self.rest + errors)

    def value(self) -> NDArray:
        return self.errors * self.per_all

    def gradient(self, index: int) -> NDArray:
        return (self.rest if index else -self.errors) * self.per_all * self.per_all


class _Pixels:
    """A block of pixels, with the classes along the last axis."""

    def __init__(
        self, problem: DiceProblem, x: NDArray, targets: NDArray, alpha: float, beta: float
    ) -> None:
        self.activation, self.squared, _ = problem.variant.flags
        self.rows, x = Rows(problem.length, None, 1.0), x.astype(problem.real)
        if self.activation == Activation.SOFTMAX:
            softmax = Softmax(self.rows, x)
            p, other = softmax.probabilities, softmax.complements
        elif self.activation == Activation.SIGMOID:
            z = Logistic(x)
            p, other = np.where(x < 0, z.unlikely, z.likely), np.where(x < 0, z.likely, z.unlikely)
        else:
            p, other = x, 1 - x
        self.counts = np.True_ if problem.ignore_index is None else targets != problem.ignore_index
        t = targets == self.rows.columns if problem.by_labels else targets
        t = t.astype(problem.real).clip(0, 1)
        self.p, self.other, self.t = p, other, t
        self.alpha, self.beta = alpha, beta

    def errors(self) -> NDArray:
        p, t = self.p, self.t
        if self.squared:
            return self._miss() * (self.alpha * p - self.beta * t)
        return self.alpha * p * (1 - t) + self.beta * t * self.other

    def _miss(self) -> NDArray:
        return np.where(self.t == 1, -self.other, self.p - self.t)

    def _slopes(self) -> tuple[NDArray, NDArray]:
        """Those of the errors, by p and by t."""
        p, t, alpha, beta = self.p, self.t, self.alpha, self.beta
        if self.squared:
            miss, mix = self._miss(), alpha * p - beta * t
            return mix + alpha * miss, -mix - beta * miss
        return alpha * (1 - t) - beta * t, beta * self.other - alpha * p

    def gradients(self, by_hits: NDArray, by_errors: NDArray) -> tuple[NDArray, NDArray]:
        counts = self.counts & ((by_hits != 0) | (by_errors != 0))
        by_p, by_t = (
            np.where(counts, by_hits * partner + by_errors * slope, 0)
            for partner, slope in zip((self.t, self.p), self._slopes(), strict=True)
        )
        if self.activation == Activation.SOFTMAX:
            # Without the likeliest class's pull, nothing cancels in a confident pixel.
            by_p -= self.rows.sum(np.where(self.p > 0.75, by_p, 0))
            by_p = times(by_p - self.rows.sum(times(by_p, self.p)), self.p)
        elif self.activation == Activation.SIGMOID:
            by_p = times(by_p, self.p * self.other)
        return by_p, by_t


def _on_cpu(call: OwnCall, alpha: float, beta: float, smooth: float, *flags: int) -> list[NDArray]:
    problem = call.problem
    assert isinstance(problem, DiceProblem) and problem.axis is not None
    axis, kept = (
        problem.axis,
        [n if i in problem.loss_axes else 1 for i, n in enumerate(problem.shape)],
    )

    def classes_last(array: NDArray, shape: Any) -> NDArray:
        return np.moveaxis(array.reshape(shape), axis, -1)

    x, targets = (classes_last(call.operands[s], problem.full_shape(s)) for s in (LOGITS, MASKS))

    def walk() -> Any:
        for block in blocks(x.shape[:-1], problem.length) if problem.length else ():
            yield block, _Pixels(problem, part(x, block), part(targets, block), alpha, beta)

    sums = [np.zeros(problem.loss_shape) for _ in range(2)]
    summed = tuple(range(len(problem.loss_axes) - 1, x.ndim - 1))
    for block, pixels in walk():
        for total, terms in zip(sums, (pixels.p * pixels.t, pixels.errors()), strict=True):
            own = terms.sum(summed, np.float64, keepdims=True, where=pixels.counts)
            part(classes_last(total, kept), block)[...] += own
    values, slopes = sums, call.upstreams
    if len(problem.spec.values) == 1:
        ratio = _Ratio(sums[0], sums[1], smooth)
        values, slopes = [ratio.value()], [times(slopes[0], ratio.gradient(i)) for i in range(2)]
    slopes = [classes_last(slope.astype(problem.real), kept) for slope in slopes]
    for block, pixels in walk() if problem.request.differentiated else ():
        gradients = pixels.gradients(*(part(slope, block) for slope in slopes))
        for slot, gradient in zip((LOGITS, MASKS), gradients, strict=True):
            if (result := call.gradient(slot)) is not None:
                part(np.moveaxis(result, axis, -1), block)[...] = gradient
    return values


_FUNCTOR = Functor("dice", "Dice", _on_cpu, own_problem=DiceProblem)


@loss(_FUNCTOR, _INPUTS, results=2)
def _dice_sums(
    logits: Array, targets: Array, checked: Settings, **shared: Unpack[Shared]
) -> Settings:
    return checked


@loss(Functor("dice_ratio", "DiceRatio", _Ratio), {"hits": PREDICTIONS, "errors": PREDICTIONS})
def _dice_ratio(
    hits: Array, errors: Array, smooth: float, reduction: Reduction, **shared: Unpack[Shared]
) -> Settings:
    return settings(smooth)


def _on_dask(request: Request, call: Call, arguments: dict[str, Any], upstream: Array) -> Any:
    """The sums of all blocks come first, and then their ratios."""
    weight = call.sample_weight
    if weight is not None and not (is_dask(weight) or options.is_number(weight)):
        weight = as_array("sample_weight", weight)[0]
    inputs = (*call.arrays, call.settings)
    mask: dict[str, Any] = {"sample_weight": None if weight is None else (weight != 0) * 1}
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


@loss(_FUNCTOR, _INPUTS, on_dask=_on_dask)
def dice_loss(
    logits: Array,
    targets: Array,
    *,
    axis: int = 1,
    activation: Literal["softmax", "sigmoid"] | None = "softmax",
    alpha: float = 0.5,
    beta: float = 0.5,
    smooth: float = 1e-5,
    squared: bool = False,
    per_sample: bool = True,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """One less the overlap of a predicted mask p with a target t, for each sample and class.

    With sums over all the other axes, it is ``1 - (2 * sum(p * t) + smooth) / (sum(p) + sum(t) +
    smooth)``. Other values of `alpha` and `beta` give the Tversky loss::

        1 - (2 * TP + smooth) / (2 * (TP + alpha * FP + beta * FN) + smooth)

    Here ``TP = sum(p * t)``, ``FP = sum(p) - TP`` and ``FN = sum(t) - TP``. The unreduced loss has
    shape (samples, C), so a `sample_weight` of shape (C,) weighs the classes. Where the
    denominator is 0, the loss is 0.

    Parameters
    ----------
    logits : array
        Scores, with the samples along the first axis.
    targets : array
        Masks in [0, 1] of the shape of `logits`, or else integer labels in [0, C), of that shape
        without `axis` or with a 1 there.
    axis : int
        The class axis.
    activation : {"softmax", "sigmoid", None}
        What turns the logits into p. With None, they are probabilities already.
    alpha, beta : float
        The costs of a false positive and of a false negative, at least 0.
    smooth : float
        At least 0. It gives a class that is absent, and predicted so, a loss near 0.
    squared : bool
        Use ``sum(p**2)`` and ``sum(t**2)`` in the place of ``sum(p)`` and ``sum(t)``.
    per_sample : bool
        With False the sums run over the samples too, and the unreduced loss has shape (C,).
    ignore_index : int, optional
        A pixel whose target is this has no part in any sum, whatever its logits hold.

    Examples
    --------
    >>> import cupyloss as cl
    >>> cl.dice_loss([[[0.0, 0.0], [0.0, 0.0]]], [[0, 0]], reduction="none").round(4)
    array([[0.3333, 1.    ]])
    """
    if not (activation is None or isinstance(activation, str)) or activation not in _ACTIVATIONS:
        raise ValueError(f'activation must be "softmax", "sigmoid" or None, got {activation!r}')
    return settings(
        options.number("alpha", alpha, 0),
        options.number("beta", beta, 0),
        options.number("smooth", smooth, 0),
        flags=(
            int(_ACTIVATIONS[activation]),
            options.flag("squared", squared),
            options.flag("per_sample", per_sample),
        ),
        axis=axis,
        ignore_index=ignore_index,
    )
