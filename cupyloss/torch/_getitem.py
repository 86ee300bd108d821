"""Indexing, with `cupyloss.getitem_backward` as its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss import getitem_backward
from cupyloss.torch import _bridge
from cupyloss.torch._index import decode, encode, gathers, to_numpy_order
from cupyloss.torch._operators import refuse_second_derivative
from cupyloss.torch._tensors import describe, is_eager, is_transformed


def getitem(x: Tensor, index: Any, *, deterministic: bool = True) -> Tensor:
    """Return ``x[index]``, with a gradient that adds duplicates in float32 or wider.

    The forward pass is PyTorch's own, with its order of axes and its range checks. An index of
    integers and slices alone has no duplicates, and gives PyTorch's view.

    Parameters
    ----------
    x : Tensor
        The tensor to index.
    index : index
        Integers, slices, None, ``...``, lists, integer tensors and boolean masks.
    deterministic : bool
        False permits float atomics in the gradient where they are faster.

    Returns
    -------
    Tensor
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got a {type(x).__name__}")
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic must be True or False, got {deterministic!r}")
    kinds, numbers, tensors = encode(index, x.device)
    if is_transformed() or not any(gathers(tensor) for tensor in tensors):
        return x[decode(kinds, numbers, tensors)]
    result: Tensor = Getitem.apply(x, kinds, numbers, deterministic, *tensors)  # type: ignore[no-untyped-call]
    return result


getitem.__module__ = "cupyloss.torch"


class Getitem(torch.autograd.Function):
    """The compiler traces this, so it can fuse the gather and sees only the gradient as opaque."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kinds: str, numbers: list[int], deterministic: bool, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.shape, ctx.kinds, ctx.numbers = x.shape, kinds, numbers
        ctx.deterministic = deterministic
        return x[decode(kinds, numbers, tensors)]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        is_direct = not torch.is_grad_enabled() and is_eager() and describe((upstream, *tensors))
        run = _gradient if is_direct else _operator
        result = run(upstream, ctx.shape, ctx.kinds, ctx.numbers, tensors, ctx.deterministic)
        return (result, None, None, None) + (None,) * len(tensors)


def _gradient(
    upstream: Tensor,
    shape: Sequence[int],
    kinds: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    deterministic: bool,
) -> Tensor:
    shape = tuple(shape)
    upstream = to_numpy_order(upstream, len(shape), decode(kinds, numbers, tensors))
    with _bridge.current_stream(upstream):
        index = decode(kinds, numbers, [_bridge.view("index", tensor) for tensor in tensors])
        arguments = (_bridge.view("x", upstream), shape, index)
        workspace = _bridge.workspace(
            upstream,
            (Getitem, shape, kinds, deterministic, *numbers),
            (upstream, *tensors),
            lambda: getitem_backward.workspace_size(*arguments, deterministic=deterministic),
        )
        result = upstream.new_empty(shape)
        out = _bridge.view("out", result)
        # The forward pass has checked the indices.
        getitem_backward(
            *arguments, out=out, deterministic=deterministic, workspace=workspace, check=False
        )
    return result


_operator = torch.library.custom_op(
    "cupyloss::getitem_backward",
    _gradient,
    mutates_args=(),
    schema=(
        "(Tensor grad_output, SymInt[] shape, str kinds, SymInt[] numbers, Tensor[] tensors, "
        "bool deterministic) -> Tensor"
    ),
)
_operator.register_fake(lambda upstream, shape, *_: upstream.new_empty(shape))
_operator.register_autograd(
    refuse_second_derivative,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "loss", "getitem"),
)
