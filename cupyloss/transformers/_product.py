"""The product that an output layer was about to make, kept as its factors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cupyloss.torch._shards import is_dtensor
from cupyloss.transformers import _private
from cupyloss.transformers._step import Step


class Product:
    def __init__(self, step: Step, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if type(weight) not in (Tensor, nn.Parameter) and not is_dtensor(weight):
            step.refuse(f"the weight of its output layer is a {type(weight).__name__}")
        if torch.is_grad_enabled() != step.has_gradients:
            step.refuse("its output layer runs outside autograd, or has a backward pass of its own")
        device = hidden.device.type
        self.step, self.is_spent = step, False
        self.writes = 0
        """How often the model has changed these logits, or a view of them, in place."""
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        is_lent = _private.is_part_of_a_flat_buffer(weight)
        self.thread, self.hidden, self.weight, self.bias = _Gate.apply(  # type: ignore[no-untyped-call]
            weakref.ref(self), step.may_lose_weights or is_lent, hidden, weight, bias
        )
        self._version = _private.version(self.weight)

    @property
    def dtype(self) -> torch.dtype:
        _, narrow, is_autocast = self._autocast
        return narrow if is_autocast and self.hidden.dtype != torch.float64 else self.hidden.dtype

    @property
    def is_current(self) -> bool:
        """Whether the weight still holds what the forward pass saw."""
        if self.is_spent or _private.version(self.weight) != self._version:
            return False
        return is_dtensor(self.weight) or self.weight.untyped_storage().nbytes() > 0

    def through(self, head: Callable[..., Any], *arrays: Tensor, **options: Any) -> Any:
        with torch.autocast(*self._autocast):
            wide = torch.promote_types(self.dtype, torch.float32)
            return head(*arrays, dtype=wide, **options)

    def logits(self, thread: Tensor) -> Tensor:
        hidden = self.hidden + thread.sum()
        with torch.autocast(*self._autocast):
            if not is_dtensor(self.weight):
                return nn.functional.linear(hidden, self.weight, self.bias)
            # Some builds of PyTorch have no `distributed`.
            from torch.distributed.tensor import DTensor

            hidden = DTensor.from_local(hidden, self.weight.device_mesh)
            return nn.functional.linear(hidden, self.weight, self.bias).full_tensor()  # type: ignore[attr-defined]


class _Gate(torch.autograd.Function):
    """Passes the factors on, with an empty tensor, the thread, that every result is tied to.

    FSDP and ZeRO-3 hang hooks on a layer's output, to gather its weights again for the backward
    pass. They get the thread in that output's place, and no gradient reaches a factor before the
    thread's own has come through their hooks.
    """

    @staticmethod
    def forward(
        ctx: Any, product: Any, copies: bool, hidden: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ctx.product = product
        ctx.set_materialize_grads(False)
        own = (x if x is None else x.clone() if copies else x.detach() for x in weights)
        factors = hidden.detach(), *own
        # A frozen weight must stay frozen, or the head would make its gradient.
        pairs = zip(factors, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(x for x, is_wanted in pairs if not (is_wanted or x is None)))
        return hidden.new_empty(0), *factors

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # An optimiser may now change the weight in ways that its version does not show.
        if product := ctx.product():
            product.is_spent = True
        return None, None, *gradients
