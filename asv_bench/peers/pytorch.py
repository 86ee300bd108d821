"""PyTorch, eager and compiled, on the very memory that cupyloss reads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asv_bench.cases import DTYPES, Case
from asv_bench.devices import Array, Device
from asv_bench.inputs import Inputs
from asv_bench.peers.base import Peer, split
from asv_bench.peers.torch_formulas import LOSSES, gather, margin, select
from asv_bench.timing import Call

Function = Callable[..., Any]


class Eager(Peer):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # Handing each backward pass to another thread is much of the cost of a small one.
        torch.autograd.set_multithreading_enabled(False)

    def bind(self, case: Case, inputs: Inputs) -> Call:
        tensors, keywords, upstream = split(case, self.tensors(inputs))
        if case.op == "getitem":
            return partial(self.scatter, case.shape, *tensors)
        forward = partial(LOSSES[case.op], *tensors, **keywords, **case.keywords)
        if case.pass_ == "fwd":
            return forward
        leaves = [tensor.requires_grad_() for tensor in tensors[: case.differentiated]]
        if case.op == "logprob":
            return lambda: (pair := forward(), torch.autograd.grad(sum(pair).sum(), leaves))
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

    pick = staticmethod(gather)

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
        formula = partial(margin, self.pick) if case.op == "margin" else LOSSES[case.op]
        options, argnums = case.keywords, tuple(range(case.differentiated))
        with_loss = case.pass_ == "both"

        def forward(*tensors: Tensor, **keywords: Tensor) -> Tensor:
            return formula(*tensors, **keywords, **options)

        def gradients(*tensors: Tensor, upstream: Tensor | None = None, **keywords: Tensor) -> Any:
            def objective(*tensors: Tensor) -> tuple[Tensor, Tensor]:
                loss = forward(*tensors, **keywords)
                total = loss[0] + loss[1] if isinstance(loss, tuple) else loss
                return (total if upstream is None else total * upstream).sum(), loss

            result, loss = torch.func.grad(objective, argnums, has_aux=True)(*tensors)
            return (loss, result) if with_loss else result

        return forward if case.pass_ == "fwd" else gradients


class OneHot(Compiled):
    """Picks the label's score by a mask, whose gradient needs no scatter."""

    pick = staticmethod(select)


class Float32(Compiled):
    """Sums 16-bit rows with float32 atomics."""

    @staticmethod
    def scatter(shape: tuple[int, ...], rows: Tensor, index: Tensor) -> Tensor:
        return Compiled.scatter(shape, rows.float(), index).to(rows.dtype)
