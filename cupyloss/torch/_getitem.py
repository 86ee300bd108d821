"""Indexing, with `cupyloss.getitem_backward` as its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss import getitem_backward
from cupyloss._call.scatters import scatters_of
from cupyloss._core.scatter import FIRST_INDEX, SOURCE
from cupyloss._core.selection import without_numbers
from cupyloss.torch._index import decode, encode, gathers, pattern_of, to_numpy_order
from cupyloss.torch._operators import refuse_second_derivative
from cupyloss.torch._passes import launch
from cupyloss.torch._private import eager_apply, is_eager, is_transformed
from cupyloss.torch._sparse import sparse_getitem
from cupyloss.torch._tensors import (
    as_numpy,
    check_served,
    describe,
    dtype_of,
    kinds_of,
    library_on,
    materialised,
)


def getitem(x: Tensor, index: Any, *, deterministic: bool = True, sparse: bool = False) -> Tensor:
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
    sparse : bool
        Give `x` a coalesced sparse gradient, which holds only the rows that `index` addresses.
        The index must then be one tensor of integers. The backward pass waits for the number of
        those rows, and `torch.compile` leaves the call outside its graphs. An `x` that was
        computed, such as a cast of a parameter, gets a dense gradient all the same.

    Returns
    -------
    Tensor
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got a {type(x).__name__}")
    for name, flag in (("deterministic", deterministic), ("sparse", sparse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    # The backward pass of most operators refuses a sparse gradient.
    if sparse and x.is_leaf:
        return sparse_getitem(x, index)
    kinds, numbers, tensors = encode(index, x.device)
    if is_transformed() or not any(gathers(tensor) for tensor in tensors):
        return x[decode(kinds, numbers, tensors)]
    apply: Any = _apply if is_eager() else Getitem.apply
    result: Tensor = apply(x, kinds, numbers, deterministic, *tensors)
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


_apply = eager_apply(Getitem)


def _gradient(
    upstream: Tensor,
    shape: Sequence[int],
    kinds: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    deterministic: bool,
) -> Tensor:
    check_served("x", upstream)
    shape, tensors = tuple(shape), list(map(materialised, tensors))
    index = decode(kinds, numbers, tensors)
    upstream = to_numpy_order(materialised(upstream), len(shape), index)
    if upstream.is_cpu:
        dtype_of("x", upstream)
        index, result = (
            decode(kinds, numbers, list(map(as_numpy, tensors))),
            upstream.new_empty(shape),
        )
        getitem_backward(as_numpy(upstream), shape, index, out=as_numpy(result))
        return result

    positions = [x.flatten().nonzero()[:, 0] if x.dtype is torch.bool else x for x in tensors]
    operands, device = [upstream, *positions], upstream.device
    pattern, bounds = without_numbers(pattern_of(index))
    slots = (SOURCE, *range(FIRST_INDEX, FIRST_INDEX + len(positions)))
    # The forward pass has checked the indices.
    form = (pattern, len(shape), False, deterministic, False)
    scatters = scatters_of(form, kinds_of(slots, operands), library_on(device))
    sizes = (shape, bounds, *[part for x in operands for part in (x.shape, x.stride())])
    call, allocation = scatters.prepared[sizes]
    assert allocation
    result = allocation[0](*allocation[1])
    launch(call, device, [*operands, result])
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
    setup_context=lambda ctx, inputs, output: setattr(ctx, "title", "getitem"),
)
