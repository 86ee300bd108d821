"""The heads on tensors: PyTorch's BLAS and autograd, and a vocabulary split over processes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cupyloss._api.loss import Loss
from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._heads.api import DECLARED
from cupyloss._heads.evaluation import Evaluation
from cupyloss._heads.head import ARRAYS, MAY_UPLOAD, REQUIRED, STUDENT, TEACHER, Head
from cupyloss._heads.library import Library, multiply_on_host
from cupyloss.torch import _operators
from cupyloss.torch._arguments import Function, binder, option, place, publish
from cupyloss.torch._eager import Formula, by_formula
from cupyloss.torch._losses import evaluate
from cupyloss.torch._passes import Arguments
from cupyloss.torch._shards import Group, is_dtensor, localised, replicated
from cupyloss.torch._tensors import (
    DTYPES,
    TORCH_DTYPES,
    as_numpy,
    describe,
    dtype_of,
    is_autocast,
    is_eager,
    materialised,
)

_GROUP_DOC = """\
process_group : ProcessGroup, optional
    Its ranks each hold some rows of `linear_weight` and `linear_bias`, in rank order. All other
    arguments are the same on every rank, as are the loss and the gradient of `hidden`.
sample_weight :"""


class Tensors(Library):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device, self.is_host = device, device.type == "cpu"

    def dtype(self, x: Tensor) -> DType:
        return dtype_of("each array", x)

    def strides(self, x: Tensor) -> Shape:
        return x.stride()

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self._device)

    def full(self, shape: Shape, value: float, dtype: DType) -> Tensor:
        return torch.full(shape, value, dtype=TORCH_DTYPES[dtype], device=self._device)

    def copy(self, out: Tensor, source: Tensor, scale: Tensor | None = None) -> None:
        if scale is None:
            out.copy_(source)
        elif self.is_host:
            # PyTorch would make the whole product first, and then round it.
            np.multiply(as_numpy(source), as_numpy(scale), out=as_numpy(out), casting="unsafe")
        else:
            torch.mul(source, scale, out=out)

    def multiply(self, out: Tensor, a: Tensor, b: Tensor, *, adds: bool) -> None:
        if out.dtype == a.dtype and not (self.is_host and a.itemsize == 2):
            out.addmm_(a, b, beta=int(adds))
        elif self.is_host:
            multiply_on_host(as_numpy(out), as_numpy(a), as_numpy(b), adds=adds)
        else:
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(adds), out=out)

    def positions(self, mask: Tensor) -> Tensor | None:
        is_capturing = not self.is_host and torch.cuda.is_current_stream_capturing()
        return None if is_capturing else mask.nonzero()[:, 0]

    def to_host(self, x: Tensor) -> NDArray:
        is_capturing = not self.is_host and torch.cuda.is_current_stream_capturing()
        return np.zeros(0, bool) if is_capturing else as_numpy(x.cpu())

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


def function_of(loss: Loss[...]) -> Function:
    name = loss.__name__

    def function(*args: Any, **kwargs: Any) -> Any:
        given = name_arguments(args, kwargs)
        group, hidden = given.pop("process_group", None), given["hidden"]
        tensors, settings = {}, {}
        for key, value in given.items():
            if key not in ARRAYS:
                settings[key] = option(key, value)
            elif value is not None or key in REQUIRED:
                tensors[key] = place(key, value, hidden.device, may_upload=key in MAY_UPLOAD)
        if "labels" in given and not (
            isinstance(given["labels"], Tensor) and given["labels"].device == hidden.device
        ):
            settings["check"] = True
        return run(name, tensors, settings, group=group)

    has_labels = "labels" in inspect.signature(loss).parameters
    group = Parameter("process_group", Parameter.KEYWORD_ONLY, default=None, annotation="Any")
    publish(function, loss, *[group] * has_labels)
    if has_labels:
        function.__doc__ = (function.__doc__ or "").replace("sample_weight :", _GROUP_DOC, 1)
    name_arguments = binder(function)
    _operators.KERNELS[name] = _operators.Kernels(
        partial(_new_values, name), partial(_values, name), partial(_gradients, name)
    )
    return function


def run(
    name: str,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    formula: Formula | None = None,
    group: Any = None,
) -> Any:
    hidden = tensors["hidden"]
    if any(map(is_dtensor, tensors.values())):
        if group is not None:
            raise TypeError("leave out process_group: a DTensor's mesh has the group")
        local, group = localised(tensors, may_split="labels" in tensors)
        values = run(name, local, settings, None, group)
        if isinstance(values, tuple):
            return tuple(replicated(x, hidden) for x in values)
        return replicated(values, hidden)
    if is_autocast(hidden) and hidden.dtype != torch.float64:
        storage = torch.get_autocast_dtype("cuda" if hidden.is_cuda else "cpu")
        settings = {**settings, "storage": storage, "dtype": settings.get("dtype") or torch.float32}
    wrt = tuple(key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    for key in wrt:
        if key not in (*STUDENT, *TEACHER):
            raise ValueError(f"{key} requires a gradient, but it gets none: pass {key}.detach()")
    if not is_eager() or describe(tensors.values()) is None:
        if group is not None:
            raise RuntimeError(f"{name} takes a process_group only eagerly, on plain tensors")
        return _operators.values(name, tensors, settings)
    shards = None if group is None else Group(group, tensors["linear_weight"], tensors["labels"])
    call = partial(_head, name, settings=settings, shards=shards)
    values = LinearHead.apply(call, tuple(tensors), wrt, formula, *tensors.values())  # type: ignore[no-untyped-call]
    return values if len(values) > 1 else values[0]


class LinearHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Any,
        names: tuple[str, ...],
        wrt: tuple[str, ...],
        formula: Formula | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        with _as_written(tensors[0]):
            evaluation = Evaluation(
                call(dict(zip(names, tensors, strict=True))), wrt, is_staged=True
            )
            values, kept = evaluation.forward()
        ctx.save_for_backward(*tensors, *kept.values())
        ctx.call, ctx.names, ctx.wrt, ctx.formula = call, names, wrt, formula
        ctx.plan, ctx.kept, ctx.has_logits = evaluation.plan, tuple(kept), True
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.names)
        tensors = dict(zip(ctx.names, saved, strict=False))
        if (
            torch.is_grad_enabled()
            or not is_eager()
            or describe(upstreams := tuple(map(materialised, upstreams))) is None
        ):
            if not ctx.formula:
                raise RuntimeError(
                    f"cupyloss.torch.{ctx.call.args[0]} has no second derivative, and no "
                    "batched or traced one"
                )
            results = dict(
                zip(ctx.wrt, by_formula(ctx.formula, tensors, ctx.wrt, upstreams), strict=True)
            )
        else:
            # With `retain_graph`, an earlier pass has turned the logits into their gradient. They
            # are not read again, so `data` hides that from autograd's check.
            kept = {
                k: x.data
                for k, x in zip(ctx.kept, saved[count:], strict=True)
                if ctx.has_logits or not k.startswith("logits")
            }
            ctx.has_logits = False
            with _as_written(saved[0]):
                evaluation = Evaluation(
                    ctx.call(tensors), ctx.wrt, is_staged=True, plan=ctx.plan, kept=kept
                )
                evaluation.backward(upstreams)
            results = evaluation.results
        return None, None, None, None, *map(results.get, ctx.names)


def _as_written(tensor: Tensor) -> Any:
    """Each step has its dtype already, which autocast must not change."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def _head(
    name: str, tensors: Mapping[str, Tensor], settings: Arguments, shards: Group | None = None
) -> Head:
    given = {
        **tensors,
        **settings,
        "dtype": DTYPES.get(settings.get("dtype"), settings.get("dtype")),
    }
    storage, library = DTYPES.get(given.pop("storage", None)), Tensors(tensors["hidden"].device)
    return Head(DECLARED[name](**given), library, given, shards=shards, storage=storage)


def _new_values(name: str, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    head = _head(name, tensors, settings)
    shape = head.shape if head.reduction == "none" else ()
    return [head.library.empty(shape, head.value_dtype) for _ in range(head.results)]


def _values(name: str, tensors: Mapping[str, Tensor], settings: Arguments) -> list[Tensor]:
    with _as_written(tensors["hidden"]):
        return Evaluation(_head(name, tensors, settings), ()).value()


def _gradients(
    name: str,
    tensors: Mapping[str, Tensor],
    settings: Arguments,
    wrt: tuple[str, ...],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    with _as_written(tensors["hidden"]):
        evaluation = Evaluation(_head(name, tensors, settings), wrt)
        evaluation.value_and_gradients(upstreams)
    # The compiler has been promised the layout of each input.
    results = [
        (evaluation.results[key], torch.empty_like(tensors[key], device="meta")) for key in wrt
    ]
    return [
        x if x.stride() == like.stride() else torch.empty_like(like, device=x.device).copy_(x)
        for x, like in results
    ]
