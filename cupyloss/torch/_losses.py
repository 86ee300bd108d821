"""Make the public function of a loss: bind its arguments, place them, and pick a route."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._call import shortcuts
from cupyloss._call.numbers import numbers_of
from cupyloss._core.operands import Direction
from cupyloss._core.options import checking
from cupyloss._core.request import request_for
from cupyloss._core.spec import Spec
from cupyloss.torch import _eager, _operators
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._passes import Arguments, Pass, bind, form_of, look_up, new_values
from cupyloss.torch._private import is_eager
from cupyloss.torch._reader import TENSORS, rewritten
from cupyloss.torch._tensors import describe, dtype_of, is_autocast

_HALVES = (torch.float16, torch.bfloat16)


def function_of(loss: Loss[...]) -> Function:
    spec = loss._spec
    name, leader = spec.key, spec.leader
    # For each array, whether it may come from the host, and whether a number stays a number.
    arrays = {
        k: (x.direction is Direction.CONSTANT, k in spec.may_be_options)
        for k, x in spec.inputs.items()
    }
    arrays |= dict.fromkeys(("sample_weight", "divisor"), (False, True))
    checked = tuple(spec.names[slot] for slot in spec.checked)
    optional = (*(spec.names[slot] for slot in spec.optional), "sample_weight", "divisor")
    constants = tuple(k for k in arrays if k not in spec.inputs or arrays[k][0])

    def function(*args: Any, **kwargs: Any) -> Any:
        given = name_arguments(args, kwargs)
        first, check, is_traced = given[leader], given.pop("check", False), not is_eager()
        if spec.rewrite and not is_traced:
            given |= spec.rewrite(given, TENSORS)
        device, tensors, settings = first.device, {}, {}
        for key, value in given.items():
            if key not in arrays or (value is None and key in optional):
                settings[key] = option(key, value)
            elif isinstance(value, Tensor) and value.device == device and key != "divisor":
                tensors[key] = value
            elif (
                arrays[key][1]
                and isinstance(value, (int, float))
                and not (is_traced and key in ("sample_weight", "divisor"))
            ):
                settings[key] = value
            else:
                if key in checked and not first.is_cpu and _may_be_refused_on_host(value):
                    check = True
                tensors[key] = place(key, value, device, may_upload=arrays[key][0])
        if first.dtype in _HALVES and settings.get("dtype") is None and is_autocast(first):
            settings["dtype"] = torch.float32
        if not is_traced and (route := _eager.find_route(spec, tensors, settings)):
            return _eager.run(route, list(tensors.values()), check=check)
        for key, tensor in tensors.items():
            dtype_of(key, tensor)
            if key in constants and tensor.requires_grad and torch.is_grad_enabled():
                _eager.refuse_constants(spec, [key])
        return _operators.values(name, tensors, {**settings, "check": check})

    publish(function, loss)
    name_arguments = binder(function)
    _operators.KERNELS[name] = _operators.Kernels(
        spec.title, partial(_new_values, spec), partial(_values, spec), partial(_gradients, spec)
    )
    return function


def _new_values(spec: Spec, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    return new_values(spec, bind(spec, {**spec.stand_ins, **tensors, **settings}))


def _values(spec: Spec, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    """An operator's results must have the strides that its fake has promised to the compiler."""
    return evaluate(spec, "value", tensors, settings, out=_new_values(spec, tensors, settings))


def _gradients(
    spec: Spec,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wrt: tuple[str, ...],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    out = [torch.empty_like(tensors[name]) for name in wrt]
    return evaluate(spec, "backward", tensors, settings, wrt, upstreams, out=out)


def evaluate(
    spec: Spec,
    method: str,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wrt: tuple[str, ...] | None = None,
    upstreams: Sequence[Tensor] = (),
    *,
    out: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Run one method on tensors that are in memory. Gradients come in the order of `wrt`.

    The last results go to `out`.
    """
    request = request_for(spec, method, wrt)
    if spec.rewrite:
        tensors, settings = rewritten(spec, tensors, settings)
    operands = [*tensors.values(), *upstreams, *out]
    if (described := describe(operands)) is None:
        raise TypeError(f"{spec.name} needs plain tensors, got {[type(x) for x in operands]}")
    kinds, sizes = described
    where, found = look_up(spec, (request, kinds, len(out)), tensors, settings)
    if found is None:
        call = bind(spec, {**tensors, **settings})
        form, slots = form_of(request, call, tuple(tensors), upstreams)
        slots += request.results[len(request.results) - len(out) :]
        found = Pass(form, slots, operands), numbers_of(call, None)
        shortcuts.leave(where, found[0])
    own, numbers = found
    prepared = own.prepared[sizes]
    if method == "value" and checking(settings.get("check", False)):
        own.check(sizes, operands)
    return [*own.run(prepared, operands, numbers)[0], *out]


def _may_be_refused_on_host(value: Any) -> bool:
    """Labels and targets from the host are checked. Moving them makes PyTorch wait anyway."""
    if isinstance(value, (int, float)):
        # A number is not moved, and one that is a probability needs no wait.
        return not 0 <= value <= 1
    return not isinstance(value, Tensor) or value.is_cpu
