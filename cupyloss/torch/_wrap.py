"""Give PyTorch a loss that has been made of a formula."""

from __future__ import annotations

from typing import Any

import torch

from cupyloss._api.adapters import Wrapped, spec_of
from cupyloss._api.loss import Loss
from cupyloss._formula.losses import BY_KEY
from cupyloss.torch._arguments import Function
from cupyloss.torch._losses import function_of


def wrap(loss: Loss[...]) -> Function:
    """Return `loss` as an autograd function on tensors, like the others of `cupyloss.torch`.

    Parameters
    ----------
    loss : Loss
        One that `cupyloss.elementwise_loss` or `cupyloss.row_loss` has made, or a built-in one.

    Returns
    -------
    callable
        It takes the arguments of `loss` but for `out` and `workspace`. It works under
        `torch.compile`, and can be pickled if `loss` can.
    """
    _adapt(spec_of(loss).key)
    return loss._spec.adapted["torch"]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _adapt(key: str) -> None:
    """The compiler runs this, and does not trace it. Its graphs are then guarded by the key."""
    if (spec := BY_KEY.get(key)) and "torch" not in spec.adapted:
        loss: Any = spec.function
        spec.adapted["torch"] = Wrapped(loss, function_of(loss), wrap)


wrap.__module__ = "cupyloss.torch"
