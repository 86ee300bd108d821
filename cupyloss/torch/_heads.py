"""The heads on tensors, with PyTorch's BLAS and autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from inspect import Parameter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._heads.evaluation import Evaluation
from cupyloss._heads.head import Head
from cupyloss._heads.library import Library
from cupyloss._heads.spec import HeadSpec
from cupyloss._heads.tokens import Tokens
from cupyloss.torch import _operators, _shards
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._eager import Formula, by_formula, refuse_constants
from cupyloss.torch._losses import evaluate
from cupyloss.torch._passes import Arguments
from cupyloss.torch._private import eager_apply, is_eager
from cupyloss.torch._tensors import (
    DTYPES,
    TORCH_DTYPES,
    as_numpy,
    describe,
    dtype_of,
    is_autocast,
    materialised,
    savable,
)

_GROUP = Parameter("process_group", Parameter.KEYWORD_ONLY, default=None, annotation="Any")
_GROUP_DOC = """
Other Parameters
----------------
process_group : ProcessGroup, optional
    Its ranks each hold some rows of `linear_weight` and `linear_bias`, in rank order. All other
    arguments are the same on every rank, as are the loss and the gradient of `hidden`. A weight
    that is a DTensor needs no group."""


class Tensors(Library):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_host = device, device.type == "cpu"

    def dtype(self, x: Tensor) -> DType:
        return DTYPES[x.dtype]

    def strides(self, x: Tensor) -> Shape:
        return x.stride()

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self._device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Tensor:
        return torch.full(shape, value, dtype=TORCH_DTYPES[dtype], device=self._device)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._device)

    def copy(self, out: Tensor, source: Tensor, scale: Tensor | None = None) -> None:
        if scale is None:
            out.copy_(source)
        elif self.is_host and out.dtype != source.dtype:
            # PyTorch would make the whole product first, and then round it.
            with np.errstate(all="ignore"):
                np.multiply(as_numpy(source), as_numpy(scale), out=as_numpy(out), casting="unsafe")
        else:
            torch.mul(source, scale, out=out)

    def copy_finite(self, out: Tensor, x: Tensor) -> None:
        torch.nan_to_num(x, 0, 0, 0, out=out)

    def clear_where(self, x: Tensor, mask: Tensor) -> None:
        x.masked_fill_(mask, 0)

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, *, adds: bool) -> None:
        if self.is_host and a.itemsize == 2:
            self.multiply_in_tiles(out, a, b, adds=adds)
        elif out.dtype == a.dtype:
            out.addmm_(a, b, beta=int(adds))
        else:
            try:
                torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(adds), out=out)
            except RuntimeError:
                # PyTorch refuses some cards, BLAS backends and flags, and cannot be asked which.
                self.multiply_in_tiles(out, a, b, adds=adds)

    def positions(self, mask: Tensor) -> Tensor | None:
        return None if self._is_capturing() else mask.nonzero(as_tuple=True)[0]

    def to_host(self, x: Tensor) -> NDArray:
        return np.zeros(0, bool) if self._is_capturing() else as_numpy(x.cpu())

    def apply(
        self,
        loss: Loss[...],
        method: str,
        arrays: Mapping[str, Tensor],
        options: Arguments,
        wrt: tuple[str, ...] = (),
        upstreams: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        return evaluate(loss._spec, method, arrays, options, wrt or None, upstreams, in_place=True)

    def _is_capturing(self) -> bool:
        return not self.is_host and torch.cuda.is_current_stream_capturing()


def function_of(loss: Loss[...]) -> Function:
    spec = cast("HeadSpec", loss._spec)
    checked = [spec.names[slot] for slot in spec.checked]

    def function(*args: Any, **kwargs: Any) -> Any:
        given = name_arguments(args, kwargs)
        group, device = given.pop("process_group", None), given[spec.leader].device
        tensors, settings = {}, {}
        for key, value in given.items():
            # To the compiler, a number that changes must be a tensor.
            if spec.is_array(key, value) or (key == "divisor" and value and not is_eager()):
                tensors[key] = place(key, value, device, may_upload=key in spec.constants)
            else:
                settings[key] = option(key, value)
        # What comes from the host is checked.
        if any(tensors[key] is not given[key] for key in checked):
            settings["check"] = True
        return run(loss, tensors, settings, group=group)

    publish(function, loss, *[_GROUP] if spec.slices else [])
    function.__doc__ = f"{function.__doc__}\n{_GROUP_DOC}" if spec.slices else function.__doc__
    name_arguments = binder(function)
    _operators.KERNELS[spec.name] = _operators.Kernels(
        partial(_new_values, spec), partial(_values, spec), partial(_gradients, spec)
    )
    return function


def run(
    loss: Loss[...],
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    formula: Formula | None = None,
    group: Any = None,
) -> Any:
    spec = cast("HeadSpec", loss._spec)
    hidden = tensors[spec.leader]
    if is_autocast(hidden) and hidden.dtype != torch.float64:
        storage = torch.get_autocast_dtype("cuda" if hidden.is_cuda else "cpu")
        settings = {**settings, "storage": storage, "dtype": settings.get("dtype") or torch.float32}
    wrt = tuple(key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    refuse_constants(spec, wrt)
    if group is not None or any(map(_shards.is_dtensor, tensors.values())):
        # The ranks must agree on sizes before anything runs, which a compiled graph cannot do.
        disable: Any = torch.compiler.disable
        eager = disable(_sharded) if torch.compiler.is_compiling() else _sharded
        values = eager(spec, tensors, settings, wrt, group)
    elif is_eager() and describe(tensors.values()) is not None:
        values = _apply(_head(spec, tensors, settings), wrt, formula, *tensors.values())
    else:
        return _operators.values(spec.name, tensors, settings)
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
    head = _head(spec, local, settings, shards=shards, spent=spent)
    values = _apply(head, wrt, None, *local.values())
    return [_shards.replicated(x, tensors[spec.leader]) for x in values]


class LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, wrt: tuple[str, ...], formula: Formula | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        given = savable(inputs) if wrt else inputs
        tensors = dict(zip(head.dtypes, given, strict=True))
        with _as_written(inputs[0]):
            evaluation = Evaluation(head, tensors, wrt, Tokens.find(head, tensors), is_staged=True)
            if not wrt:
                return tuple(evaluation.value())
            values, state = evaluation.forward()
        kept = {key: state.pop(key) for key in list(state) if isinstance(state[key], Tensor)}
        ctx.save_for_backward(*given, *kept.values())
        ctx.call, ctx.is_first = (head, wrt, formula, state, tuple(kept)), True
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (head, wrt, formula, state, keys), saved = ctx.call, ctx.saved_tensors
        tensors = dict(zip(head.dtypes, saved, strict=False))
        results: Mapping[str, Tensor]
        if (
            not torch.is_grad_enabled()
            and is_eager()
            and describe(upstreams := tuple(map(materialised, upstreams))) is not None
        ):
            # The logits become their gradient. A second pass with `retain_graph` does not read
            # them, so `data` hides that change from autograd's check.
            kept = zip(keys, saved[len(tensors) :], strict=True)
            state = state | {key: x.data for key, x in kept}
            is_first, ctx.is_first = ctx.is_first, False
            with _as_written(saved[0]):
                results = Evaluation.backward(
                    head, tensors, wrt, state, upstreams, is_first=is_first
                )
        elif formula:
            results = dict(zip(wrt, by_formula(formula, tensors, wrt, upstreams), strict=True))
        else:
            raise RuntimeError(
                f"cupyloss.torch.{head.spec.name} has no second derivative, and no batched or "
                f"traced one"
            )
        return None, None, None, *map(results.get, tensors)


_apply = eager_apply(LinearHead)


def _as_written(tensor: Tensor) -> Any:
    """Each step has its dtype already, which autocast must not change."""
    return (
        torch.autocast(tensor.device.type, enabled=False) if is_autocast(tensor) else nullcontext()
    )


def _head(spec: HeadSpec, tensors: Mapping[str, Tensor], settings: Arguments, **more: Any) -> Head:
    for name, tensor in tensors.items():
        dtype_of(name, tensor)
    dtype = settings.get("dtype")
    given = {**tensors, **settings, "dtype": DTYPES.get(dtype, dtype)}
    storage, library = DTYPES.get(given.pop("storage", None)), Tensors(tensors[spec.leader].device)
    return Head(spec, library, tensors, spec.name_arguments((), given), storage=storage, **more)


def _new_values(spec: HeadSpec, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    head = _head(spec, tensors, settings)
    return [head.library.empty(head.value_shape, head.value_dtype) for _ in spec.values]


def _values(spec: HeadSpec, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    head = _head(spec, tensors, settings)
    with _as_written(tensors[spec.leader]):
        return Evaluation(head, tensors, (), Tokens.find(head, tensors)).value()


def _gradients(
    spec: HeadSpec,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wrt: tuple[str, ...],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    head = _head(spec, tensors, settings)
    with _as_written(tensors[spec.leader]):
        evaluation = Evaluation(head, tensors, wrt, Tokens.find(head, tensors, upstreams))
        evaluation.gradients(upstreams, gives_values=False)
    # The compiler has been promised the layout of each input.
    results = [
        (evaluation.results[key], torch.empty_like(tensors[key], device="meta")) for key in wrt
    ]
    return [
        x if x.stride() == like.stride() else torch.empty_like(like, device=x.device).copy_(x)
        for x, like in results
    ]
