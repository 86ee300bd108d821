"""PyTorch, eager and compiled, on the very memory that cupyloss reads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asv_bench.cases import DTYPES, Case
from asv_bench.devices import Array, Device
from asv_bench.inputs import Inputs
from asv_bench.peers.base import Peer, split
from asv_bench.timing import Call

Function = Callable[..., Any]


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _focal(x: Tensor, t: Tensor, *, reduction: str, gamma: float = 2.0) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    q = t + torch.sigmoid(x) * (1 - 2 * t)
    return _reduce((0.75 - 0.5 * t) * cross_entropy * q**gamma, reduction)


def _margin(
    pick: Function,
    x: Tensor,
    labels: Tensor,
    *,
    reduction: str,
    p: int = 1,
    weight: Tensor | None = None,
) -> Tensor:
    """Multi-margin spelt out, so that it fuses."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    losses = ((torch.relu(1 - pick(wide, labels) + wide) ** p).sum(-1) - 1) / x.shape[-1]
    if weight is not None:
        losses = losses * weight[labels]
    return _reduce(losses, reduction).to(x.dtype)


def _gather(x: Tensor, labels: Tensor) -> Tensor:
    return x.gather(-1, labels[:, None])


def _select(x: Tensor, labels: Tensor) -> Tensor:
    classes = torch.arange(x.shape[-1], device=x.device)
    return torch.where(classes == labels[:, None], x, 0).sum(-1, keepdim=True)


_LOSSES: dict[str, Function] = {
    "focal": _focal,
    "bce": functional.binary_cross_entropy_with_logits,
    "ce": functional.cross_entropy,
    "margin": functional.multi_margin_loss,
    "triplet": functional.triplet_margin_loss,
}


class Eager(Peer):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # Handing each backward pass to another thread is much of the cost of a small one.
        torch.autograd.set_multithreading_enabled(False)

    def bind(self, case: Case, inputs: Inputs) -> Call:
        tensors, keywords, upstream = split(case, self.tensors(inputs))
        if case.op == "getitem":
            return partial(self.scatter, case.shape, *tensors)
        forward = partial(_LOSSES[case.op], *tensors, **keywords, **case.keywords)
        if case.pass_ == "fwd":
            return forward
        leaves = [tensor.requires_grad_() for tensor in tensors[: case.differentiated]]
        if upstream is None:
            upstream = tensors[0].new_ones(case.loss_shape if case.reduction == "none" else ())
        if case.pass_ == "bwd":
            # The forward pass, and all that it saves, come free.
            return partial(torch.autograd.grad, forward(), leaves, upstream, retain_graph=True)

        def both() -> tuple[Tensor, tuple[Tensor, ...]]:
            loss = forward()
            return loss, torch.autograd.grad(loss, leaves, upstream)

        return both

    @staticmethod
    def scatter(shape: tuple[int, ...], rows: Tensor, index: Tensor) -> Tensor:
        """What autograd runs for ``x[index]``: accumulating, and without range checks."""
        return torch._index_put_impl_(rows.new_zeros(shape), (index,), rows, True, True)

    def tensors(self, inputs: Inputs) -> dict[str, Tensor]:
        # NumPy's DLPack has no bfloat16, so that crosses as integers.
        return {
            name: torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
            if array.dtype == DTYPES["bf16"]
            else torch.from_dlpack(array)
            for name, array in inputs.items()
        }

    def export(self, array: Tensor) -> Array:
        array = array.detach()
        if array.dtype == torch.bfloat16:
            return self.device.xp.from_dlpack(array.view(torch.int16)).view(DTYPES["bf16"])
        return self.device.xp.from_dlpack(array)

    def release(self) -> None:
        super().release()
        if self.device.kind == "gpu" and torch.cuda.memory_reserved() > 2**30:
            torch.cuda.empty_cache()


class IndexAdd(Eager):
    @staticmethod
    def scatter(shape: tuple[int, ...], rows: Tensor, index: Tensor) -> Tensor:
        return rows.new_zeros(shape).index_add_(0, index, rows)


class Compiled(Eager):
    """One static graph for the loss and `torch.func.grad` of it, so that the two can fuse."""

    pick = staticmethod(_gather)

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._compiled: dict[Case, Function] = {}
        # Every case is another specialisation of the same few lines.
        torch._dynamo.config.recompile_limit = 10_000
        torch._dynamo.config.accumulated_recompile_limit = 10_000

    def bind(self, case: Case, inputs: Inputs) -> Call:
        if case not in self._compiled:
            self._compiled[case] = torch.compile(self._graph(case), fullgraph=True, dynamic=False)
        tensors, keywords, upstream = split(case, self.tensors(inputs))
        if upstream is not None:
            keywords["upstream"] = upstream
        return partial(self._compiled[case], *tensors, **keywords)

    @staticmethod
    def scatter(shape: tuple[int, ...], rows: Tensor, index: Tensor) -> Tensor:
        return rows.new_zeros(shape).index_put((index,), rows, accumulate=True)

    def _graph(self, case: Case) -> Function:
        if case.op == "getitem":
            scatter, shape = self.scatter, case.shape
            return lambda rows, index: scatter(shape, rows, index)
        formula = partial(_margin, self.pick) if case.op == "margin" else _LOSSES[case.op]
        options, argnums = case.keywords, tuple(range(case.differentiated))
        with_loss = case.pass_ == "both"

        def forward(*tensors: Tensor, **keywords: Tensor) -> Tensor:
            return formula(*tensors, **keywords, **options)

        def gradients(*tensors: Tensor, upstream: Tensor | None = None, **keywords: Tensor) -> Any:
            def objective(*tensors: Tensor) -> tuple[Tensor, Tensor]:
                loss = forward(*tensors, **keywords)
                return (loss if upstream is None else loss * upstream).sum(), loss

            result, loss = torch.func.grad(objective, argnums, has_aux=True)(*tensors)
            return (loss, result) if with_loss else result

        return forward if case.pass_ == "fwd" else gradients


class OneHot(Compiled):
    """Picks the label's score by a mask, whose gradient needs no scatter."""

    pick = staticmethod(_select)


class Float32(Compiled):
    """Sums 16-bit rows with float32 atomics."""

    @staticmethod
    def scatter(shape: tuple[int, ...], rows: Tensor, index: Tensor) -> Tensor:
        return Compiled.scatter(shape, rows.float(), index).to(rows.dtype)
