"""The heads as custom operators, for whatever traces them.

An operator's backward pass gets nothing of its forward pass, and so makes the logits again. Where
it can, a compiled head avoids that. One operator, which autograd does not see, makes the values and
the gradients for an upstream of 1. Then each value passes through an operator that ties it to the
inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cupyloss._heads.evaluation import Evaluation
from cupyloss._heads.planner import Upstream
from cupyloss._heads.spec import HeadSpec
from cupyloss._heads.tokens import Tokens
from cupyloss._heads.tuning import COMPILED_SUMS
from cupyloss.torch import _operators
from cupyloss.torch._head_library import as_written, head_of, scaled
from cupyloss.torch._passes import Arguments
from cupyloss.torch._private import is_exporting

Named = Mapping[str, Tensor]
_WRT, _VALUE, _EARLY = "wrt", "value", "early "


def register(spec: HeadSpec) -> None:
    _operators.KERNELS[spec.key] = _operators.Kernels(
        spec.title, partial(_new_values, spec), partial(_values, spec), partial(_gradients, spec)
    )
    _operators.KERNELS[f"{spec.key}(tied)"] = _operators.Kernels(
        spec.title, _tied_value, _tied_value, partial(_tied_gradients, spec)
    )


def values(spec: HeadSpec, tensors: Named, settings: Arguments, wrt: tuple[str, ...]) -> Any:
    if not _is_early(spec, tensors, settings, wrt):
        results = _operators.values(spec.key, tensors, settings)
        return results if isinstance(results, tuple) else (results,)
    constants, tie = {name: x.detach() for name, x in tensors.items()}, f"{spec.key}(tied)"
    first, *rest = _operators.values(spec.key, constants, {**settings, _WRT: ",".join(wrt)})
    others, early = rest[: -len(wrt)], {_EARLY + k: rest[i - len(wrt)] for i, k in enumerate(wrt)}
    first = _operators.values(tie, {_VALUE: first, **{k: tensors[k] for k in wrt}, **early}, {})
    if others:
        # If the entropy gets no gradient, its operator is not in the backward graph.
        others = [_operators.values(tie, {_VALUE: others[0], **tensors}, settings), *others[1:]]
    return first, *others


def _is_early(spec: HeadSpec, tensors: Named, settings: Arguments, wrt: tuple[str, ...]) -> bool:
    """Whether scaling will do, as `Sizes.may_be_early` has it, and the sums leave enough memory."""
    if not (wrt and spec.layers and torch.compiler.is_compiling()) or is_exporting():
        return False
    labels = tensors.get("labels")
    has_ids = labels is not None and labels.ndim == tensors["hidden"].ndim and labels.shape[-1] > 1
    is_reduced = len(spec.values) == 1 and settings.get("reduction") != "none"
    return (
        (is_reduced or (not has_ids and all(name.endswith("hidden") for name in wrt)))
        and not spec.has_tail
        and settings.get("max_memory") is None
        and sum(tensors[name].numel() for name in wrt) <= COMPILED_SUMS
    )


def _split(settings: Arguments) -> tuple[Arguments, list[str]]:
    """Return a head's own settings, and the inputs whose early gradients follow the values."""
    own = dict(settings)
    return own, own.pop(_WRT).split(",") if _WRT in own else []


def _new_values(spec: HeadSpec, tensors: Named, settings: Arguments) -> list[Tensor]:
    settings, wrt = _split(settings)
    head = head_of(spec, tensors, settings)
    outlines = [*head.values, *((tensors[name].shape, head.real) for name in wrt)]
    return [head.library.empty(*outline) for outline in outlines]


def _values(spec: HeadSpec, tensors: Named, settings: Arguments) -> list[Tensor]:
    settings, wrt = _split(settings)
    head = head_of(spec, tensors, settings)
    with as_written(tensors[spec.leader]):
        evaluation = Evaluation(head, tensors, wrt, Tokens.find(head, tensors), Upstream.EARLY)
        results = evaluation.early() if wrt else evaluation.value()
    return results + [evaluation.results[name].contiguous() for name in wrt]


def _gradients(
    spec: HeadSpec,
    tensors: Named,
    settings: Arguments,
    wrt: tuple[str, ...],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    head, upstreams = head_of(spec, tensors, settings), upstreams[: len(spec.values)]
    with as_written(tensors[spec.leader]):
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


def _tied_value(tensors: Named, settings: Arguments) -> list[Tensor]:
    return [tensors[_VALUE].clone()]


def _tied_gradients(
    spec: HeadSpec,
    tensors: Named,
    settings: Arguments,
    wrt: tuple[str, ...],
    upstreams: Sequence[Tensor],
) -> list[Tensor]:
    (upstream,) = upstreams
    if _EARLY + wrt[0] in tensors:
        return [scaled(tensors[name], tensors[_EARLY + name], upstream) for name in wrt]
    own = {name: x for name, x in tensors.items() if name != _VALUE}
    return _gradients(spec, own, settings, wrt, [upstream.new_zeros(()), upstream])
