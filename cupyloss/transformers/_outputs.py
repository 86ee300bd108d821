"""What a fused model returns in the place of its logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from cupyloss.transformers._logits import Logits

_CURE = (
    "To get the logits, call the model without labels, or in eval mode under torch.no_grad(), or "
    "undo the fusion with unfuse_loss(model)"
)


def with_logits(outputs: Any, convert: Callable[[Logits], Any]) -> Any:
    """Replace each stand-in among a model's outputs."""
    if isinstance(outputs, Logits):
        return convert(outputs)
    if isinstance(outputs, dict):
        for key, value in list(outputs.items()):
            outputs[key] = with_logits(value, convert)
    elif type(outputs) in (tuple, list):
        return type(outputs)(with_logits(value, convert) for value in outputs)
    return outputs


class Deferred:
    """Logits that are made when they are first used.

    This is no tensor, since a model's wrappers copy, cast or hook every tensor that it returns.
    """

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def _made(self) -> Tensor:
        if isinstance(self._logits, Logits):
            product = self._logits.formula.product
            if not product.is_current:
                raise RuntimeError(
                    f"cupyloss's fuse_loss left out the logits of {product.step.name}, and cannot "
                    f"make them after the backward pass, or once the weights have changed or been "
                    f"freed. {_CURE}"
                )
            with torch.set_grad_enabled(product.step.has_gradients):
                self._logits = self._logits.make()
        return self._logits

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*_real(args), **{key: _real(x) for key, x in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the logits of a fused model have no attribute {name!r}")
        if name in ("shape", "ndim", "dim", "size", "dtype", "device"):
            return getattr(self._logits, name)
        return getattr(self._made(), name)

    def float(self) -> Any:
        """accelerate calls this on every 16-bit output, so it must not count as a use."""
        if not isinstance(self._logits, Logits):
            return self._logits.float()
        with torch.set_grad_enabled(self._logits.formula.product.step.has_gradients):
            return Deferred(self._logits.float())

    def __repr__(self) -> str:
        return f"<logits of shape {tuple(self.shape)}, which fuse_loss makes only if they are used>"


def _real(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_real, value))
    return value._made() if isinstance(value, Deferred) else value


class Withheld(tuple[()]):
    """The logits of a `nn.DataParallel` replica. It gathers an empty tuple at no cost."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"cupyloss's fuse_loss makes no logits under nn.DataParallel. {_CURE}")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls()._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        # Wrappers ask for these two to learn whether an output is a tensor.
        if name.startswith("_") or name in ("dtype", "to") or not hasattr(Tensor, name):
            raise AttributeError(f"cupyloss's fuse_loss made no logits, so they have no {name}")
        self._refuse()


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._made(), name)(*_real(args), **kwargs)


# Python looks for operators on the class, past `__getattr__`.
for _name in (
    *("getitem", "setitem", "neg", "abs", "lt", "le", "gt", "ge"),
    *(side + x for x in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r")),
):
    setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))
    setattr(Withheld, f"__{_name}__", Withheld._refuse)
for _name in ("len", "iter", "eq", "ne", "array"):
    setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))
