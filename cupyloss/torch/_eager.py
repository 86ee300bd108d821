"""The eager path: from the tensors' layouts to a cached route, and through one autograd node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cupyloss._call.cache import PLANS, remember
from cupyloss._core.operands import Direction
from cupyloss._core.options import checking
from cupyloss._core.problem import Stage
from cupyloss._core.request import request_for
from cupyloss._core.spec import Spec
from cupyloss.torch import _operators
from cupyloss.torch._passes import Arguments, Pass
from cupyloss.torch._tensors import describe, is_eager

Formula: TypeAlias = Callable[..., Tensor]
"""PyTorch's own way to the same value. It takes the call's tensors by name."""


class Route:
    """The passes of the calls of one loss that have the same layouts and options."""

    def __init__(
        self, spec: Spec, tensors: Mapping[str, Tensor], settings: Arguments, needs: Sequence[bool]
    ) -> None:
        self.spec, self.names, self.settings = spec, tuple(tensors), settings
        self.wanted = [i for i, is_needed in enumerate(needs) if is_needed]
        self.wrt = tuple(self.names[i] for i in self.wanted)
        refuse_constants(spec, self.wrt)
        self.layouts = describe(tensors.values())
        stage = Stage.FORWARD if self.wanted else Stage.ALONE
        self.forward = Pass(request_for(spec, "value"), tensors, settings, stage=stage)
        self._backward: dict[Any, Pass] = {}

    def gradients(
        self, tensors: Sequence[Tensor], key: Any, workspace: Tensor | None
    ) -> list[Tensor]:
        """`tensors` end with the upstream gradients, and `key` describes them all."""
        if (backward := self._backward.get(key)) is None:
            # A hook on saved tensors may have laid them out anew.
            is_alike = self.layouts is not None and key[: len(self.layouts)] == self.layouts
            stage = Stage.BACKWARD if is_alike and workspace is not None else Stage.ALONE
            request, count = request_for(self.spec, "backward", self.wrt), len(self.names)
            named = dict(zip(self.names, tensors, strict=False))
            backward = Pass(request, named, self.settings, tensors[count:], stage)
            self._backward[key] = backward
        return backward.run(tensors, workspace if backward.shares_workspace else None)[0]


def refuse_constants(spec: Spec, wrt: Sequence[str]) -> None:
    for name in wrt:
        if name not in spec.inputs or spec.inputs[name].direction is Direction.CONSTANT:
            raise ValueError(f"{name} requires a gradient, but it gets none: pass {name}.detach()")


def find_route(spec: Spec, tensors: Mapping[str, Tensor], settings: Arguments) -> Route | None:
    """Return None if some tensor has to go through the dispatcher. Raise for a mistake."""
    if (layouts := describe(tensors.values())) is None:
        return None
    needs = [x.requires_grad for x in tensors.values()] if torch.is_grad_enabled() else []
    values = settings.values()
    key = (spec, layouts, *needs, *tensors, *settings, *values, *map(type, values))
    return PLANS.get(key) or remember(key, Route(spec, tensors, settings, needs))


def run(
    route: Route, tensors: Sequence[Tensor], formula: Formula | None = None, check: Any = False
) -> Any:
    if checking(check):
        route.forward.check(tensors)
    if route.wanted:
        return _apply(route, formula, *tensors)
    values = route.forward.run(tensors)[0]
    return tuple(values) if values[1:] else values[0]


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, formula: Formula | None, *tensors: Tensor) -> Any:
        values, workspace = route.forward.run(tensors)
        ctx.save_for_backward(*tensors, workspace if route.forward.shares_workspace else None)
        ctx.route, ctx.formula = route, formula
        return tuple(values) if values[1:] else values[0]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        route: Route = ctx.route
        *tensors, workspace = ctx.saved_tensors
        operands = [*tensors, *upstreams]
        if not torch.is_grad_enabled() and is_eager() and (key := describe(operands)):
            results = route.gradients(operands, key, workspace)
        elif ctx.formula:
            results = by_formula(
                ctx.formula, dict(zip(route.names, tensors, strict=True)), route.wrt, upstreams
            )
        else:
            named = dict(zip(route.names, tensors, strict=True))
            results = _operators.gradients(
                route.spec.name, named, route.settings, route.wanted, upstreams
            )
        gradients: list[Tensor | None] = [None] * (2 + len(tensors))
        for place, result in zip(route.wanted, results, strict=True):
            gradients[2 + place] = result
        return tuple(gradients)


def by_formula(
    formula: Formula, tensors: Mapping[str, Tensor], wrt: Sequence[str], upstreams: Sequence[Tensor]
) -> list[Tensor]:
    """Gradients that can be differentiated again, or batched."""
    has_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be given twice, and each place must get its own share alone.
        own = {name: x.view_as(x) for name, x in tensors.items()}
        value = formula(**own).to(upstreams[0].dtype)
        inputs = [own[name] for name in wrt]
        return list(
            torch.autograd.grad(value, inputs, upstreams, create_graph=has_graph, allow_unused=True)
        )


# `Function.apply` first prepares for `torch.func`, which takes as long as a launch.
_apply: Any = super(torch.autograd.Function, Loss).apply
