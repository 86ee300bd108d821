"""The Dice and Tversky losses. ``kernels_src/own/dice.hip`` explains hits and errors."""

from __future__ import annotations

from typing import Literal, Unpack

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.functor import Settings, settings
from cupyloss._core.operands import Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._losses.dice.blockwise import on_dask
from cupyloss._losses.dice.functor import FUNCTOR, INPUTS
from cupyloss._losses.dice.problem import Activation

_ACTIVATIONS = {None: Activation.NONE, "sigmoid": Activation.SIGMOID, "softmax": Activation.SOFTMAX}


@without_hessian
@loss(FUNCTOR, INPUTS, on_dask=on_dask)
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
    include_background: bool = True,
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
        without `axis` or with a 1 there. With a single class they are always its mask, and may
        lack `axis`.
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
    include_background : bool
        With False, class 0 takes part in the softmax, but not in the loss or its mean. The
        unreduced loss and a `sample_weight` then have C - 1 classes. A single class is always kept.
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
            options.flag("include_background", include_background),
        ),
        axis=axis,
        ignore_index=ignore_index,
    )
