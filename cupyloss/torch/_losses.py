"""Make the public function of a loss: bind its arguments, place them, and pick a route."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._core.operands import Direction
from cupyloss.torch._autograd import routes
from cupyloss.torch._bridge import needs_dispatcher
from cupyloss.torch._passes import Passes

Function: TypeAlias = Callable[..., Tensor]


def function_of(loss: Loss[...]) -> Function:
    passes = Passes(loss)
    eager, operator = routes(passes)
    signature, names, positional = passes.signature, passes.names, passes.positional
    parameters = signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    known, count = set(names), len(passes.arrays)
    roles = tuple(loss._spec.inputs.get(name) for name in passes.arrays)
    may_be_number = tuple(role is None for role in roles)
    is_constant = [role is not None and role.direction is Direction.CONSTANT for role in roles]
    kinds = tuple((bool(r) and not c, c) for r, c in zip(roles, is_constant, strict=True))
    checked = tuple(loss._spec.slots.index(slot) for slot in loss._spec.checked)
    check = names.index("check")

    def function(*args: Any, **kwargs: Any) -> Tensor:
        # Signature.bind takes longer than a launch, so it only puts a mistake into words.
        given = dict(zip(positional, args, strict=False), **kwargs)
        bound = {**defaults, **given}
        if len(given) != len(args) + len(kwargs) or set(bound) != known:
            signature.bind(*args, **kwargs)
        values = [bound[name] for name in names]
        if not isinstance(values[0], Tensor):
            raise TypeError(f"{names[0]} must be a tensor, got a {type(values[0]).__name__}")
        device, is_dispatched = values[0].device, needs_dispatcher(values[:count])
        for i in range(1, count):
            if values[i] is None:
                continue
            if i in checked and device.type != "cpu" and _may_be_refused_on_host(values[i]):
                values[check] = True
            if is_dispatched or not (may_be_number[i] and isinstance(values[i], (int, float))):
                values[i] = _place(names[i], values[i], device, *kinds[i])
        return operator(*values) if is_dispatched else eager(*values)

    function.__module__ = "cupyloss.torch"
    function.__name__ = function.__qualname__ = loss.__name__
    function.__doc__ = _docstring(loss)
    vars(function)["__signature__"] = signature
    return function


def _may_be_refused_on_host(value: Any) -> bool:
    """Labels and targets from the host are checked. Moving them makes PyTorch wait anyway."""
    if isinstance(value, (int, float)):
        # A number is not moved, and one that is a probability needs no wait.
        return not 0 <= value <= 1
    return not isinstance(value, Tensor) or value.is_cpu


def _place(
    name: str, value: Any, device: torch.device, has_gradient: bool, may_upload: bool
) -> Tensor:
    if isinstance(value, (int, float)):
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        return torch.full((), value, dtype=dtype, device=device)
    # By way of NumPy, a list of floats stays float64.
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(np.array(value))
    if tensor.requires_grad and not has_gradient and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but it gets none: pass {name}.detach()")
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and (may_upload or tensor.ndim == 0):
        return tensor.to(device)
    raise TypeError(
        f"{name} is on {tensor.device} but the first input is on {device}: "
        f"pass {name}.to('{device}')"
    )


def _docstring(loss: Loss[...]) -> str:
    """The loss's own, less its examples and the buffers, which PyTorch allocates."""
    lines, is_dropped = [], False
    for line in (inspect.getdoc(loss) or "").partition("\nExamples\n")[0].splitlines():
        if not line.startswith(" "):
            is_dropped = line.startswith(("out :", "workspace :"))
        if not is_dropped:
            lines.append("Tensor" if line == "array" else line.replace(" : array", " : Tensor"))
    return "\n".join(lines)
