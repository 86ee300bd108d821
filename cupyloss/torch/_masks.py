"""PyTorch's own formulas, made to mask as the kernels do.

An upstream gradient of 0, a weight of 0 or an ignored label leaves no trace of a sample, whatever
that holds. All else stays PyTorch's, its errors and warnings too. So a helper that does not know
the shapes of a call leaves the call as it is, for PyTorch to judge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from cupyloss._core.layout import broadcasts_to
from cupyloss.torch import _gates
from cupyloss.torch._private import is_exporting, is_tracked, is_within
from cupyloss.torch._shards import is_dtensor
from cupyloss.torch._tensors import autocast_of

_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def masked(
    theirs: Callable[..., Tensor], inputs: Sequence[Any], *rest: Any, axes: tuple[int, ...] = ()
) -> Tensor:
    """Return ``theirs(*inputs, *rest)``, whose samples an upstream gradient of 0 masks.

    A sample extends along `axes` of each input. Inputs that broadcast have none, or the last.
    """
    given = [x for x in inputs if isinstance(x, Tensor)]
    if not (are_dense(*given) and any(map(_may_learn, given))):
        return theirs(*inputs, *rest)
    dtype, broadcasts = None, any(x.shape != given[0].shape for x in given)
    # PyTorch judges the shapes as they were given, and by them it also chooses the dtype.
    if broadcasts and (plain := theirs(*inputs, *rest)).ndim:
        dtype = plain.dtype
        # The gradient of an input that samples share must be masked before it is summed.
        inputs = [_spread(x, plain, bool(axes)) if isinstance(x, Tensor) else x for x in inputs]
    if given[1:] and is_within("Vmap"):
        # So too where `vmap` maps only some inputs. This zero is mapped as any of them is.
        zero = sum(x.new_zeros((), dtype=torch.bool) for x in given)
        inputs = [x + zero if _may_learn(x) else x for x in inputs]
    pairs = [_gates.enter(x, axes) if _may_learn(x) else (x, None) for x in inputs]
    value = theirs(*[x for x, _ in pairs], *rest)
    tokens = [token for _, token in pairs if token is not None]
    return _gates.leave(value.to(dtype or value.dtype), tokens)


def without_weightless(
    x: Tensor, targets: Tensor, weight: Tensor | None, losses: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Put zeros in the place of each element whose weight is 0 and whose loss is not finite.

    A finite loss stays, since it is the gradient of its weight.
    """
    if weight is None or not are_dense(x, targets, weight):
        return x, targets
    if not (broadcasts_to(targets.shape, x.shape) and broadcasts_to(weight.shape, x.shape)):
        return x, targets
    is_kept = (weight != 0) | losses(x.detach(), targets.detach(), reduction="none").isfinite()
    return x.where(is_kept, x.new_zeros(())), targets.where(is_kept, targets.new_zeros(()))


def without_uncounted(
    scores: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int | None = None
) -> Tensor:
    """Put zeros in each row whose label is ignored, or whose class has a `weight` of 0."""
    given = [x for x in (scores, labels, weight) if x is not None]
    # Only PyTorch's own loss may mix DTensors with plain tensors, as under `loss_parallel`.
    if not are_dense(*given) or any(is_dtensor(x) != is_dtensor(scores) for x in given):
        return scores
    axis = int(scores.ndim > 1)
    classes = scores.shape[axis : axis + 1]
    if not scores.numel() or not classes or labels.is_floating_point():
        return scores
    if labels.shape != scores.shape[:axis] + scores.shape[axis + 1 :]:
        return scores
    if ignore_index is not None and _may_learn(scores):
        scores = scores.where((labels.long() != ignore_index).unsqueeze(axis), 0)
    if weight is not None and weight.shape == classes:
        own = weight[labels.long().clamp(0, classes[0] - 1).unsqueeze(axis)]
        scores = scores.where(own != 0, 0)
    return scores


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight's gradient multiplies by `hidden`, where a masked token's NaN would spoil it all.

    So what is not finite goes around the product, and is added to that token's logits.
    """
    if not (are_dense(hidden, weight) and hidden.is_floating_point() and _may_learn(weight)):
        return linear(hidden, weight, bias)
    if (dtype := autocast_of(hidden)) is not None:
        # The cast may overflow.
        hidden = hidden.to(dtype)
    is_finite = hidden.isfinite()
    logits = linear(hidden.where(is_finite, 0), weight, bias)
    return logits + hidden.where(~is_finite, 0).sum(-1, keepdim=True).to(logits.dtype)


def are_dense(*values: Any) -> bool:
    """Whether all are strided tensors. TorchScript's tracer could not save what is added here."""
    return not _is_tracing() and all(
        isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested for x in values
    )


def _may_learn(x: Any) -> bool:
    if not (isinstance(x, Tensor) and x.is_floating_point() and torch.is_grad_enabled()):
        return False
    # Exported and functionalised programs hold no rules for the backward pass.
    return is_tracked(x) and not (is_exporting() or is_within("Functionalize"))


def _spread(x: Tensor, losses: Tensor, has_rows: bool) -> Tensor:
    """Give each sample its own view. A number may be on the host, beside inputs on a GPU."""
    row = (x.shape[-1] if x.ndim else 1,) if has_rows else ()
    return x.to(losses.device).expand((*losses.shape, *row))
