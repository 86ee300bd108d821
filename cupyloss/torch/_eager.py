"""The eager path: from the tensors' layouts to a cached route, and through one autograd node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cupyloss._call import shortcuts
from cupyloss._call.classes import Sizes
from cupyloss._call.numbers import Numbers, numbers_of
from cupyloss._call.prepared import Prepared
from cupyloss._core.operands import Direction
from cupyloss._core.options import checking
from cupyloss._core.problem import Stage
from cupyloss._core.request import request_for
from cupyloss._core.spec import Call, Spec
from cupyloss.torch import _operators
from cupyloss.torch._passes import Arguments, Pass, bind, form_of, look_up
from cupyloss.torch._private import eager_apply, is_eager
from cupyloss.torch._tensors import describe, savable

Formula: TypeAlias = Callable[..., Tensor]
"""PyTorch's own way to the same value. It takes the call's tensors by name."""
_NEEDS = attrgetter("requires_grad")


class Route:
    """The passes of the calls of one loss that differ only in their sizes and numbers."""

    def __init__(
        self, spec: Spec, call: Call, tensors: Mapping[str, Tensor], needs: Sequence[bool]
    ) -> None:
        self.spec, self.names = spec, tuple(tensors)
        self.wanted = [i for i, is_needed in enumerate(needs) if is_needed]
        self.wrt = tuple(self.names[i] for i in self.wanted)
        refuse_constants(spec, self.wrt)
        form, self._slots = form_of(request_for(spec, "value"), call, self.names)
        stage = Stage.FORWARD if self.wanted else Stage.ALONE
        self.forward = Pass(form._replace(stage=stage), self._slots, list(tensors.values()))
        self._backward: dict[Any, Pass] = {}

    def backward(self, tensors: Sequence[Tensor], kinds: Any, shares_workspace: bool) -> Pass:
        """`tensors` end with the upstream gradients."""
        if (found := self._backward.get((kinds, shares_workspace))) is None:
            form = self.forward.form._replace(
                request=request_for(self.spec, "backward", self.wrt),
                stage=Stage.BACKWARD if shares_workspace else Stage.ALONE,
            )
            found = Pass(form, [*self._slots, *self.spec.upstreams], tensors)
            self._backward[kinds, shares_workspace] = found
        return found


Found: TypeAlias = tuple[Route, Prepared, Numbers, tuple[Any, Sizes], Arguments]
"""A call's route and forward pass, its numbers, what `describe` says of it, and its settings."""


def refuse_constants(spec: Spec, wrt: Sequence[str]) -> None:
    for name in wrt:
        if name not in spec.inputs or spec.inputs[name].direction is Direction.CONSTANT:
            raise ValueError(f"{name} requires a gradient, but it gets none: pass {name}.detach()")


def find_route(spec: Spec, tensors: Mapping[str, Tensor], settings: Arguments) -> Found | None:
    """Return None if some tensor has to go through the dispatcher. Raise for a mistake."""
    if (described := describe(tensors.values())) is None:
        return None
    needs = tuple(map(_NEEDS, tensors.values())) if torch.is_grad_enabled() else ()
    where, found = look_up(spec, (spec, described[0], needs), tensors, settings)
    if found is None:
        call = bind(spec, {**tensors, **settings})
        found = Route(spec, call, tensors, needs), numbers_of(call, None)
        shortcuts.leave(where, found[0])
    route, numbers = found
    return route, route.forward.prepared[described[1]], numbers, described, settings


def run(
    found: Found, tensors: Sequence[Tensor], formula: Formula | None = None, check: Any = False
) -> Any:
    route, prepared, numbers, described, _ = found
    if checking(check):
        route.forward.check(described[1], tensors)
    if route.wanted:
        return _apply((found, formula), *tensors)
    values = route.forward.run(prepared, tensors, numbers)[0]
    return tuple(values) if values[1:] else values[0]


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Found, Formula | None], *tensors: Tensor) -> Any:
        route, prepared, numbers, _, _ = call[0]
        values, workspace = route.forward.run(prepared, tensors, numbers)
        ctx.save_for_backward(*savable(tensors), workspace)
        ctx.call = call
        return tuple(values) if values[1:] else values[0]

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (route, _, numbers, (first_kinds, first_sizes), settings), formula = ctx.call
        *tensors, workspace = ctx.saved_tensors
        operands = [*tensors, *upstreams]
        if not torch.is_grad_enabled() and is_eager() and (described := describe(operands)):
            kinds, sizes = described
            # A hook on saved tensors may have laid them out anew.
            shares = (
                workspace is not None
                and kinds[: len(first_kinds)] == first_kinds
                and sizes[: len(first_sizes)] == first_sizes
            )
            backward = route.backward(operands, kinds, shares)
            results = backward.run(backward.prepared[sizes], operands, numbers, workspace)[0]
        elif formula:
            results = by_formula(
                formula, dict(zip(route.names, tensors, strict=True)), route.wrt, upstreams
            )
        else:
            named = dict(zip(route.names, tensors, strict=True))
            results = _operators.gradients(route.spec.key, named, settings, route.wanted, upstreams)
        gradients: list[Tensor | None] = [None] * (1 + len(tensors))
        for place, result in zip(route.wanted, results, strict=True):
            gradients[1 + place] = result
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


_apply = eager_apply(Loss)
