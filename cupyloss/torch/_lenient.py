"""Twins of the losses that refuse or round what PyTorch's do not, for the drop-in.

An unreduced loss may be masked afterwards, so its twin takes any target. A reduced one refuses only
what no program can mean. A loss that is not here has the domains that PyTorch has.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

import cupyloss as cl
from cupyloss._api.loss import Loss, loss
from cupyloss._core.domains import ANY_SIGN, SIGN_OR_TIE, Domain
from cupyloss._core.functor import Functor, Settings
from cupyloss._formula.formula import Formula
from cupyloss._losses import margins
from cupyloss._losses.box_iou import ANY_BOX_IOU
from cupyloss._losses.cosine import PADDED_COSINE
from cupyloss._losses.focal import ANY_TARGET_FOCAL
from cupyloss._losses.probabilities import CLAMPED_LOG_LOSS
from cupyloss.torch._losses import function_of

# PyTorch's margins are made of `clamp`, whose gradient exactly at its bound is 0 from 2.14 on.
_FLOWS_AT_KINK = torch.__version__ < "2.14"

Maths = Functor | Formula | None
ByReduction = dict[bool, "Loss[...]"]
"""Its key is ``reduction == "none"``. The compiler of PyTorch 2.9 indexes no tuple with a bool."""


def _twin(
    original: Loss[...], functor: Maths = None, *flags: bool, **domains: Domain | None
) -> Loss[...]:
    """Return the same loss with another functor, more `flags` for it, or other `domains`.

    A formula is that of a margin, and is given PyTorch's slope at its kink.
    """
    spec = original._spec

    @wraps(spec.declare)
    def declare(*args: Any, **kwargs: Any) -> Settings:
        own = spec.declare(*args, **kwargs)
        if isinstance(functor, Formula):
            return functor.settings(kwargs | {"flows_at_kink": _FLOWS_AT_KINK})
        return own._replace(variant=own.variant._replace(flags=(*own.variant.flags, *flags)))

    declare.__name__ = f"_{spec.name}"
    inputs = {k: x._replace(domain=domains.get(k, x.domain)) for k, x in spec.inputs.items()}
    return loss(functor if isinstance(functor, Functor) else spec.functor, inputs)(declare)


def _of_targets(original: Loss[...], functor: Functor | None = None) -> ByReduction:
    return {False: original, True: _twin(original, functor, targets=None)}


def _of_signs(
    original: Loss[...], unreduced: Domain | None, functor: Maths = None, *flags: bool
) -> ByReduction:
    return {
        False: _twin(original, functor, *flags, signs=SIGN_OR_TIE),
        True: _twin(original, functor, *flags, signs=unreduced),
    }


binary_cross_entropy = _twin(cl.binary_cross_entropy, CLAMPED_LOG_LOSS)
binary_cross_entropy_with_logits = _of_targets(cl.binary_cross_entropy_with_logits)
sigmoid_focal_loss = _of_targets(cl.sigmoid_focal_loss, ANY_TARGET_FOCAL)
softmax_cross_entropy = _of_targets(cl.softmax_cross_entropy)
kl_div = _of_targets(cl.kl_div)
poisson_nll_loss = _of_targets(cl.poisson_nll_loss)

# PyTorch multiplies by the signs of the first two, and compares those of the others with -1 and 1.
soft_margin_loss = _of_signs(cl.soft_margin_loss, None)
margin_ranking_loss = _of_signs(cl.margin_ranking_loss, None, margins.margin_ranking)
hinge_embedding_loss = _of_signs(cl.hinge_embedding_loss, ANY_SIGN, margins.hinge_embedding)
cosine_embedding_loss = _of_signs(cl.cosine_embedding_loss, ANY_SIGN, PADDED_COSINE, _FLOWS_AT_KINK)
triplet_margin_loss = _twin(cl.triplet_margin_loss, None, _FLOWS_AT_KINK)

BOX_LOSSES = {
    kind: _twin(getattr(cl, f"{kind}_box_iou_loss"), ANY_BOX_IOU, targets=None)
    for kind in ("generalized", "distance", "complete")
}
for _loss in BOX_LOSSES.values():
    # They keep their kernels under the compiler, which finds each by its name.
    function_of(_loss)
