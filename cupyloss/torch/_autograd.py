"""Tell autograd and the compiler about the passes of a loss.

`torch.compile` needs a custom operator, but the dispatcher's way through Python is slow. So an
eager call takes a plain `torch.autograd.Function`, and both routes share one backward function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss.torch._bridge import needs_dispatcher, refuse_second_derivative
from cupyloss.torch._passes import Passes


def routes(passes: Passes) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Return the eager function and the custom operator. Both take `passes.names` by position."""
    name, count = passes.loss.__name__, len(passes.arrays)
    value_operator, gradients_operator = _operators(passes)

    def save(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
        tensors = [v if isinstance(v, Tensor) else None for v in inputs]
        ctx.save_for_backward(*tensors)
        ctx.others = [v if t is None else None for t, v in zip(tensors, inputs, strict=True)]

    def forward(ctx: Any, *values: Any) -> Tensor:
        save(ctx, values)
        return passes.value(values)

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        values = [v if t is None else t for t, v in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
        # With create_graph=True, the operator leaves the node that refuses a second derivative.
        if torch.is_grad_enabled() or needs_dispatcher((upstream, *values[:count])):
            for i in range(count):
                if isinstance(values[i], (int, float)):
                    values[i] = upstream.new_full((), values[i], dtype=torch.float64)
            results = gradients_operator(upstream, wanted, *values)
        else:
            results = passes.gradients(upstream, wanted, values)
        found = dict(zip(wanted, results, strict=True))
        return tuple([found.get(i) for i in range(len(ctx.needs_input_grad))])

    value_operator.register_autograd(backward, setup_context=save)
    gradients_operator.register_autograd(refuse_second_derivative(name))
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    eager: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return eager.apply, getattr(torch.ops.cupyloss, name).default


def _operators(passes: Passes) -> tuple[Any, Any]:
    def schema_type(name: str) -> str:
        if name in passes.arrays:
            return "Tensor?"
        if name == "dtype":
            return "ScalarType?"
        # A Scalar stays the bool, int or float that it was, for the loss to check.
        return "str" if isinstance(passes.signature.parameters[name].default, str) else "Scalar?"

    name = f"cupyloss::{passes.loss.__name__}"
    arguments = ", ".join(f"{schema_type(name)} {name}" for name in passes.names)
    value = torch.library.custom_op(
        name,
        lambda *values: passes.value(values),
        mutates_args=(),
        schema=f"({arguments}) -> Tensor",
    )
    value.register_fake(lambda *values: passes.new_value(values))
    gradients = torch.library.custom_op(
        f"{name}_backward",
        lambda upstream, wanted, *values: passes.gradients(upstream, wanted, values),
        mutates_args=(),
        schema=f"(Tensor grad_output, int[] wanted, {arguments}) -> Tensor[]",
    )
    gradients.register_fake(lambda _, wanted, *values: passes.new_gradients(wanted, values))
    return value, gradients
