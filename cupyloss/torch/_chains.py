"""A head and its tail on tensors. Each is a function of its own, so autograd joins them."""

from __future__ import annotations

from typing import Any, cast

import torch

from cupyloss._api.loss import Loss
from cupyloss._heads.chains import ChainSpec
from cupyloss.torch import _heads, _losses
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._head_library import Tensors


def function_of(loss: Loss[...]) -> Function:
    spec = cast("ChainSpec", loss._spec)
    head, tail = _heads.function_of(spec.head), _losses.function_of(spec.tail)

    def function(*args: Any, **kwargs: Any) -> Any:
        given = spec.name_arguments((), name_arguments(args, kwargs))
        device = given[spec.leader].device
        tensors = {
            name: place(name, given[name], device, may_upload=name in spec.constants)
            for name in spec.inputs
            if spec.is_array(name, given[name])
        }
        is_float64 = option("dtype", given.get("dtype")) == torch.float64
        parts = spec.parts(Tensors(device), tensors, given, is_float64=is_float64)
        return tail(torch.stack(head(**parts.head), -1), **parts.tail)

    publish(function, loss)
    name_arguments = binder(function)
    return function
