"""The heads on tensors, with PyTorch's BLAS and autograd."""

from __future__ import annotations

from collections.abc import Mapping
from functools import wraps
from inspect import Parameter
from typing import Any, cast

import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._heads import given
from cupyloss._heads.evaluation import Evaluation
from cupyloss._heads.head import Head
from cupyloss._heads.planner import Plan, Upstream
from cupyloss._heads.spec import HeadSpec
from cupyloss._heads.tokens import Tokens
from cupyloss.torch import _head_operators, _shards
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._eager import Formula, by_formula, refuse_constants
from cupyloss.torch._head_library import Tensors, as_written, head_of, scaled
from cupyloss.torch._passes import Arguments
from cupyloss.torch._private import eager_apply, is_eager
from cupyloss.torch._tensors import autocast_of, describe, materialised, savable

_GROUP = Parameter("process_group", Parameter.KEYWORD_ONLY, default=None, annotation="Any")
_GROUP_DOC = """
Other Parameters
----------------
process_group : ProcessGroup, optional
    Its ranks each hold some rows of `linear_weight` and `linear_bias`, in rank order. All other
    arguments are the same on every rank, as are the loss and the gradient of `hidden`. A weight
    that is a DTensor needs no group."""


def function_of(loss: Loss[...]) -> Function:
    spec = cast("HeadSpec", loss._spec)
    checked = [spec.names[slot] for slot in spec.checked]

    def function(*args: Any, **kwargs: Any) -> Any:
        named = name_arguments(args, kwargs)
        group, device = named.pop("process_group", None), named[spec.leader].device
        tensors, settings = {}, {}
        for key, value in named.items():
            # To the compiler, a number that changes must be a tensor.
            if spec.is_array(key, value) or (key == "divisor" and value and not is_eager()):
                tensors[key] = place(key, value, device, may_upload=key in spec.constants)
            else:
                settings[key] = option("dtype" if key == "logits_dtype" else key, value)
        # What comes from the host is checked.
        if any(tensors[key] is not named[key] for key in checked):
            settings["check"] = True
        return run(loss, tensors, settings, group=group)

    may_shard = bool(spec.slices and spec.layers)
    publish(function, loss, *[_GROUP] * may_shard)
    function.__doc__ = f"{function.__doc__}\n{_GROUP_DOC}" if may_shard else function.__doc__
    name_arguments = binder(function)
    _head_operators.register(spec)
    return function


def with_ids(plain: Function) -> Function:
    """Let `log_prob_and_entropy` take several ids, and give the argmax."""
    as_head = function_of(given.as_head)

    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (as_head if given.needs_head(args, kwargs) else plain)(*args, **kwargs)

    return function


def run(
    loss: Loss[...],
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    formula: Formula | None = None,
    group: Any = None,
) -> Any:
    spec = cast("HeadSpec", loss._spec)
    if spec.layers and (storage := autocast_of(tensors[spec.leader])) is not None:
        settings = {**settings, "storage": storage, "dtype": settings.get("dtype") or torch.float32}
    wrt = tuple(key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    refuse_constants(spec, wrt)
    if group is not None or (spec.layers and any(map(_shards.is_dtensor, tensors.values()))):
        # The ranks must agree on sizes before anything runs, which a compiled graph cannot do.
        disable: Any = torch.compiler.disable
        eager = disable(_sharded) if torch.compiler.is_compiling() else _sharded
        values = eager(spec, tensors, settings, wrt, group)
    elif is_eager() and describe(tensors.values()) is not None:
        values = _apply(head_of(spec, tensors, settings), wrt, formula, *tensors.values())
    else:
        values = _head_operators.values(spec, tensors, settings, wrt)
    return tuple(values) if values[1:] else values[0]


def _sharded(
    spec: HeadSpec,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wrt: tuple[str, ...],
    group: Any,
) -> list[Tensor]:
    local, group, spent = _shards.localised(spec, tensors, group)
    if not is_eager() or describe(local.values()) is None:
        raise RuntimeError(f"{spec.name} takes a sharded vocabulary only eagerly, on plain tensors")
    shards = (
        None if group is None else _shards.Group(group, Tensors(local[spec.leader].device), local)
    )
    head = head_of(spec, local, settings, shards=shards, spent=spent)
    values = _apply(head, wrt, None, *local.values())
    return [_shards.replicated(x, tensors[spec.leader]) for x in values]


class LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, wrt: tuple[str, ...], formula: Formula | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = tuple(savable(inputs)) if wrt else inputs
        tensors = dict(zip(head.dtypes, inputs, strict=True))
        later = Upstream.LATER_AND_SINGLE if head.is_reduced else Upstream.LATER
        with as_written(inputs[0]):
            evaluation = Evaluation(head, tensors, wrt, Tokens.find(head, tensors), later)
            if evaluation.blocks.is_early:
                values, kept = evaluation.early(), [evaluation.results[name] for name in wrt]
            else:
                values, kept = evaluation.value(), evaluation.first_block
        if wrt:
            # An entropy that is only logged must be told from one with a gradient of 0.
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*inputs, *kept)
            ctx.call = (head, wrt, formula, evaluation.tokens, evaluation.plan, evaluation.rows)
            ctx.is_first = True
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (head, wrt, formula, tokens, (sizes, blocks), rows), saved = ctx.call, ctx.saved_tensors
        tensors, kept = dict(zip(head.dtypes, saved, strict=False)), saved[len(head.dtypes) :]
        given = given[: len(head.spec.values)]
        upstreams = [head.library.full((), 0, head.real) if x is None else x for x in given]
        results: Mapping[str, Tensor]
        if (
            torch.is_grad_enabled()
            or not is_eager()
            or describe(upstreams := list(map(materialised, upstreams))) is None
        ):
            if not formula:
                raise RuntimeError(
                    f"cupyloss.torch.{head.spec.title} has no second derivative, and no batched "
                    f"or traced one"
                )
            results = dict(zip(wrt, by_formula(formula, tensors, wrt, upstreams), strict=True))
        elif blocks.is_early and all(x is None for x in given[1:]):
            results = {
                k: scaled(tensors[k], x, upstreams[0]) for k, x in zip(wrt, kept, strict=True)
            }
        else:
            plan = Plan(sizes, blocks._replace(is_early=False))
            with as_written(saved[0]):
                evaluation = Evaluation(head, tensors, wrt, tokens, plan, rows)
                if ctx.is_first and not blocks.is_early:
                    # The logits become their gradient. A second pass with `retain_graph` does not
                    # read them, so `data` hides that change from autograd's check.
                    evaluation.first_block, ctx.is_first = [x.data for x in kept], False
                evaluation.gradients(upstreams, gives_values=False)
            results = evaluation.results
        return None, None, None, *map(results.get, tensors)


_apply = eager_apply(LinearHead)
