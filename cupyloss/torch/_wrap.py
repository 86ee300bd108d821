"""Give PyTorch a loss that has been made of a formula."""

from __future__ import annotations

from functools import update_wrapper
from typing import Any

import torch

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
    if not hasattr(loss, "_spec"):
        raise TypeError(
            f"loss must be a loss of cupyloss, got {loss!r}: decorate a formula with "
            f"cupyloss.elementwise_loss or cupyloss.row_loss first"
        )
    _adapt(loss._spec.key)
    return loss._spec.adapted["torch"]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _adapt(key: str) -> None:
    """The compiler runs this, and does not trace it. Its graphs are then guarded by the key."""
    if (spec := BY_KEY.get(key)) and "torch" not in spec.adapted:
        spec.adapted["torch"] = _Wrapped(spec.function)


class _Wrapped:
    """Pickle would look for a function by its name, and there find the loss itself."""

    def __init__(self, loss: Any) -> None:
        self._loss, self._function = loss, function_of(loss)
        update_wrapper(self, self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._loss,)

    def __repr__(self) -> str:
        return f"cupyloss.torch.wrap({self._loss.__qualname__})"


wrap.__module__ = "cupyloss.torch"
