"""Run one of our losses in the place of PyTorch's, or hand the call to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cupyloss._api.loss import Loss
from cupyloss._core.layout import broadcast
from cupyloss.torch import _eager, _operators
from cupyloss.torch._eager import Formula
from cupyloss.torch._private import is_eager, is_transformed
from cupyloss.torch._tensors import is_autocast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SCALARS = (bool, int, float, str, type(None))


def replaces(theirs: Callable[..., Any]) -> Callable[[_Function], _Function]:
    def decorate(ours: _Function) -> _Function:
        ours.__doc__ = f"`torch.nn.functional.{ours.__name__}`, in one fused pass each way."
        # TorchScript compiles what this returns.
        vars(ours)["__prepare_scriptable__"] = lambda: theirs
        return ours

    return decorate


def are_served(*values: Any) -> bool:
    """Whether all are tensors with shapes to look at, and the first is a float on our devices."""
    for value in values:
        if not isinstance(value, Tensor) or value.is_nested:
            return False
    first: Tensor = values[0]
    if not (first.is_floating_point() and (first.is_cuda or first.is_cpu)):
        return False
    return is_eager() or (is_dynamo_compiling() and not is_transformed())


def result_dtype(
    first: Tensor, *others: Any, widens: bool = True, spreads: bool = False
) -> torch.dtype:
    """That of PyTorch's result. Autocast `widens` most losses to float32.

    A tensor with no axes has no say, unless the loss first `spreads` it to the shape of the others.
    """
    dtype = first.dtype
    for other in others:
        if (
            isinstance(other, Tensor)
            and other.dtype != dtype
            and (spreads or other.ndim or not first.ndim)
        ):
            dtype = torch.promote_types(dtype, other.dtype)
    return torch.float32 if dtype.itemsize == 2 and widens and is_autocast(first) else dtype


def paired(input: Tensor, target: Tensor, reduction: str) -> Tensor | None:
    """Return the predictions in the shape of the unreduced loss, or None to leave it to PyTorch.

    A matrix of costs is meant. Shapes such as (N, 1) and (N,) lack an axis by mistake, which only
    an unreduced loss would show.
    """
    if input.shape == target.shape:
        return input
    own, other = tuple(input.shape), tuple(target.shape)
    if (joint := broadcast([own, other])) == own:
        return input
    if joint is None or not own:
        return None
    is_alike = [n for n in own if n != 1] == [n for n in other if n != 1]
    if not (is_alike and len(own) != len(other) and torch.Size(joint).numel() > input.numel()):
        return input.expand(joint) if reduction == "none" else None
    if reduction != "none":
        raise ValueError(
            f"shapes {own} and {other} would broadcast to {joint}, pairing each prediction with "
            f"every target: give both one shape, or one rank if that is meant"
        )
    return None


def run(
    loss: Loss[...],
    formula: Formula,
    tensors: dict[str, Any],
    *,
    compiles: bool = False,
    **settings: Any,
) -> Tensor:
    """PyTorch gets every call that ours would refuse for its shapes, dtypes or options.

    Under the compiler it gets them all, to fuse with their neighbours, unless the caller knows that
    this one `compiles`: that ours takes it, and is the quicker.
    """
    given = {name: x for name, x in tensors.items() if x is not None}
    if is_dynamo_compiling():
        if (
            compiles
            and are_plain(given)
            and all(isinstance(x, (*_SCALARS, torch.dtype)) for x in settings.values())
        ):
            return _operators.values(loss.__name__, given, settings)
        return formula(**given)
    try:
        route = _eager.find_route(loss._spec, given, settings)
    except (TypeError, ValueError):
        route = None
    if route is None:
        return formula(**given)
    operands = list(given.values())
    return _eager.run(route, operands, with_autocast(formula, operands[0]))


def are_plain(tensors: dict[str, Tensor]) -> bool:
    """Whether none is of a subclass, such as DTensor, and all are on one device."""
    device = next(iter(tensors.values())).device
    return all(
        type(x) in (Tensor, torch.nn.Parameter) and x.device == device for x in tensors.values()
    )


def with_autocast(formula: Formula, first: Tensor) -> Formula:
    """A backward pass that calls the formula runs outside the autocast of its forward pass."""
    if not is_autocast(first) or torch.compiler.is_compiling():
        return formula
    return torch.autocast(first.device.type, torch.get_autocast_dtype(first.device.type))(formula)
