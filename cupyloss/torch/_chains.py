"""A head and its tail on tensors. Each is a function of its own, so autograd joins them."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from cupyloss._api.loss import Loss
from cupyloss._heads.chains import ChainSpec
from cupyloss._heads.spec import STUDENT
from cupyloss._heads.tuning import WORD_UNIT
from cupyloss.torch import _heads, _losses
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._drop_in import are_plain
from cupyloss.torch._head_library import Tensors


def with_whole_tiles(hidden: Any, weight: Any, bias: Any) -> dict[str, Tensor]:
    """Pad a small layer with words of probability 0, so that each chunk takes fewer launches.

    An odd vocabulary's last few words need products of their own, and BLAS adds a bias only to
    contiguous logits. The copy and its gradient take at most two floats for each token.
    """
    words, width = weight.shape
    extra, tokens = -words % WORD_UNIT, hidden.shape[:-1].numel()
    if (
        not extra
        or width != hidden.shape[-1]
        or (words + extra) * width * weight.itemsize > 4 * tokens
    ):
        return {}
    bias = weight.new_zeros(words) if bias is None else bias
    if (
        bias.shape != (words,)
        or not bias.is_floating_point()
        or not are_plain({"weight": weight, "bias": bias})
    ):
        return {}
    return {
        "linear_weight": pad(weight, (0, 0, 0, extra)),
        "linear_bias": pad(bias, (0, extra), value=-torch.inf),
    }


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
        if device.type != "cpu":
            parts.head.update(with_whole_tiles(*map(tensors.get, STUDENT)))
        return tail(torch.stack(head(**parts.head), -1), **parts.tail)

    publish(function, loss)
    name_arguments = binder(function)
    return function
