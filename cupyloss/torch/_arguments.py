"""Turn what a caller passes into tensors on one device, and into plain options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cupyloss._api.adapters import publish_as
from cupyloss._call.arrays import as_array
from cupyloss._core.options import plain
from cupyloss._core.rewrite import BOUNDS
from cupyloss.torch._tensors import TORCH_DTYPES

Function: TypeAlias = Callable[..., Any]


def publish(function: Function, loss: Function, *more: inspect.Parameter) -> None:
    publish_as(function, loss, "Tensor", "cupyloss.torch", *more)


def binder(function: Function) -> Callable[..., dict[str, Any]]:
    """Return what names the arguments of a call. It leaves the defaults out."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    positional = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
    known = tuple(signature.parameters)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(positional, args))  # noqa: B905 (the rest may come as keywords)
        given.update(kwargs)
        is_whole = len(args) == len(positional) or all(name in given for name in positional)
        # Signature.bind takes longer than a launch, so it only puts a mistake into words.
        if (
            len(given) != len(args) + len(kwargs)
            or not is_whole
            or any(k not in known for k in kwargs)
        ):
            signature.bind(*args, **kwargs)
        if not isinstance(first := given[positional[0]], Tensor):
            raise TypeError(f"{positional[0]} must be a tensor, got a {type(first).__name__}")
        return given

    return bind


def option(name: str, value: Any) -> Any:
    """Return what can be part of a key."""
    if value is None or isinstance(value, (int, float, str, torch.dtype)) or name == BOUNDS:
        return value
    if isinstance(value, (list, tuple)):
        return tuple(option(name, member) for member in value)
    if isinstance(value := plain(value), (dict, np.ndarray, Tensor)):
        raise TypeError(f"{name} must be a single plain value, got a {type(value).__name__}")
    return TORCH_DTYPES.get(np.dtype(value), value) if name == "dtype" else value


def place(name: str, value: Any, device: torch.device, *, may_upload: bool) -> Tensor:
    if isinstance(value, (int, float)):
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        # Unlike `torch.full`, a product lets the compiler keep the number symbolic.
        return torch.ones((), dtype=dtype, device=device) * value
    if isinstance(value, (list, tuple)):
        # By way of NumPy, a list of floats stays float64.
        value = torch.as_tensor(np.array(value))
    elif not isinstance(value, Tensor):
        value = torch.as_tensor(
            np.array(value if type(value) is np.ndarray else as_array(name, value)[0])
        )
    tensor: Tensor = value
    if name == "divisor" and tensor.numel() == 1:
        # Under DataParallel, a count of tokens comes with axes, and from the first GPU.
        return (tensor.reshape(()) if tensor.ndim else tensor).to(device)
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and (may_upload or tensor.ndim == 0):
        return tensor.to(device)
    raise TypeError(
        f"{name} is on {tensor.device} but the first input is on {device}: "
        f"pass {name}.to('{device}')"
    )
