"""Two autograd nodes, before and after a formula, between which 0 times NaN is 0.

PyTorch's chain rule multiplies a sample's slope by its upstream gradient, so NaN survives a mask.
An input's node must put that right, but autograd shows the upstream gradient only to the result's.
So `enter` gives a *token*, with a zero for each sample, and `leave` takes it back. The gradient of
the token is not 0 for a live sample, and that tells the input's node which samples are masked.

Only NaN is replaced. A finite gradient must keep its derivative by an upstream gradient of 0, which
is how sample weights are learned from zero and how `torch.autograd.functional.jvp` works.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cupyloss.torch._private import is_transformed


def enter(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return `x` and its token. One sample extends along `axes`."""
    own = [i for i in range(x.ndim) if i in axes or i - x.ndim in axes]
    pair: tuple[Tensor, Tensor] = (_OPERATORS.enter if _is_cached() else _enter)(x, own)
    return pair


def leave(value: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    """Return `value`, which has a loss for each sample or one for them all."""
    first, *rest = (x.expand_as(value) if value.ndim else x.sum() for x in tokens)
    result: Tensor = (_OPERATORS.leave if _is_cached() else _leave)(value, sum(rest, first))
    # The caller may mask in place, which must not change what autograd has saved. Unlike `clone`, a
    # product leaves a DTensor's partial sums on their ranks.
    return result * 1


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
        samples = [n for i, n in enumerate(x.shape) if i not in axes]
        return x.detach(), x.new_zeros(samples, dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.axes = inputs[1:]
        ctx.save_for_forward(output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, liveness: Tensor) -> tuple[Tensor | None, ...]:
        for axis in ctx.axes:
            liveness = liveness.unsqueeze(axis)
        return torch.where(gradient.isnan() & (liveness == 0), 0, gradient), *[None] * len(ctx.axes)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> tuple[Tensor, Tensor]:
        return tangent, torch.zeros_like(ctx.saved_tensors[0])

    @staticmethod
    def vmap(info: Any, mapped: tuple[Any, ...], x: Tensor, *axes: int) -> tuple[Any, int]:
        return _enter(x.movedim(mapped[0], 0), [axis + 1 for axis in axes]), 0


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor, token: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        is_live = upstream != 0
        if torch.is_grad_enabled():
            # A second derivative comes back this way. A masked sample's NaN must stop here, and the
            # token must hear again of the live samples, or the inputs would drop their NaN too.
            value, token = ctx.saved_tensors
            live, dead = upstream + token.to(upstream.dtype), upstream.where(value.isfinite(), 0)
            upstream = torch.where(is_live, live, dead)
        return upstream, is_live.float()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent

    @staticmethod
    def vmap(info: Any, mapped: tuple[Any, ...], *pair: Tensor) -> tuple[Tensor, int]:
        value, token = (
            x.expand(info.batch_size, *x.shape) if at is None else x.movedim(at, 0)
            for x, at in zip(pair, mapped, strict=True)
        )
        return _leave(value, token), 0


def _enter(x: Tensor, axes: Sequence[int]) -> Any:
    return _Enter.apply(x, *axes)  # type: ignore[no-untyped-call]


def _leave(value: Tensor, token: Tensor) -> Any:
    return _Leave.apply(value, token)  # type: ignore[no-untyped-call]


def _is_cached() -> bool:
    """The compiler caches no graph that calls a function of ours, but it does cache operators.

    These two dissolve into arithmetic that fuses with the formula. `torch.func` cannot take them.
    """
    return is_dynamo_compiling() and not is_transformed()


# The compiler would break its graph at a node that has a rule for forward mode.
torch.compiler.allow_in_graph([_enter, _leave])  # type: ignore[no-untyped-call]
torch.library.define("cupyloss::enter", "(Tensor x, int[] axes) -> (Tensor, Tensor)")
torch.library.define("cupyloss::leave", "(Tensor value, Tensor token) -> Tensor")
torch.library.impl("cupyloss::enter", "CompositeImplicitAutograd", _enter)
torch.library.impl("cupyloss::leave", "CompositeImplicitAutograd", _leave)
_OPERATORS = torch.ops.cupyloss
