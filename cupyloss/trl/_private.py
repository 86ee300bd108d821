"""All that `fuse_heads` knows of TRL and DeepSpeed beyond their public interfaces."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, NoReturn
from unittest.mock import ANY

import torch
import trl
from torch import Tensor

TESTED = "1.21"


class LogProbs(NamedTuple):
    """The parameters of TRL's `ChunkedLogProbFunction`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None = None
    logit_scale: float = 1.0
    outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    vocab_size: int | None = None


class Scores(NamedTuple):
    """Its results. Those that were not asked for are None."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


class Divergence(NamedTuple):
    """The parameters of `ChunkedDivergenceFunction`. It returns divergences and entropies."""

    student_hidden: Tensor
    student_weight: Tensor
    student_bias: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    beta: float
    temperature: float = 1.0
    student_logit_scale: float = 1.0
    student_final_logit_softcapping: float | None = None
    teacher_logit_scale: float = 1.0
    teacher_final_logit_softcapping: float | None = None
    vocab_size: int | None = None


Head = Callable[[Any], tuple[Tensor | None, ...] | None]
"""Takes the parameters of a seam, and returns its results, or None to leave the call to TRL."""


class StandIn(NamedTuple):
    stock: Any
    call: Any
    head: Head

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(self, *args: Any) -> Any:
        results = self.head(self.call(*args))
        return self.stock.apply(*args) if results is None else results


class Seam(NamedTuple):
    """A global of one of TRL's modules, which that module looks up at each step."""

    module: str
    name: str
    call: Any

    def stock(self) -> Any:
        """Return TRL's own function, if it is declared and called as in the tested release."""
        try:
            module = import_module(self.module)
            found = getattr(module, self.name)
            stock = found.stock if isinstance(found, StandIn) else found
            own = _parameters(stock.forward)[1:]
            _gatherer()
        except (ImportError, AttributeError) as error:
            self.refuse(f"or its helper cannot be found ({error})")
        if own != _parameters(self.call):
            self.refuse(f"has the parameters {', '.join(name for name, _ in own)}")
        if f"{self.name}.apply(" not in inspect.getsource(module):
            self.refuse("is no longer called there")
        return stock

    def install(self, head: Head) -> None:
        setattr(import_module(self.module), self.name, StandIn(self.stock(), self.call, head))

    def restore(self) -> None:
        module = sys.modules.get(self.module)
        if isinstance(found := getattr(module, self.name, None), StandIn):
            setattr(module, self.name, found.stock)

    def refuse(self, how: str) -> NoReturn:
        raise RuntimeError(
            f"cupyloss cannot fuse the heads of TRL {trl.__version__}, which differs from the "
            f"tested TRL {TESTED}: {self.module}.{self.name} {how}. Install the extra "
            f"cupyloss[trl], or leave fuse_heads out"
        )


def _parameters(function: Any) -> list[tuple[str, Any]]:
    return [(name, x.default) for name, x in inspect.signature(function).parameters.items()]


LOG_PROBS = Seam("trl.trainer.utils", "_ChunkedLogProbFunction", LogProbs)
DIVERGENCE = Seam("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", Divergence)


def _gatherer() -> Any:
    return import_module(LOG_PROBS.module).maybe_gather_lm_head_ctx


def mark_as_whole(tensor: Tensor) -> None:
    """Once ZeRO-3 is configured, TRL asks every weight for its status, and gathers any other."""
    tensor.ds_status = ANY  # type: ignore[attr-defined]


@contextmanager
def gathered(*weights: Tensor | None) -> Iterator[None]:
    """Gather those that ZeRO-3 shards: now, and again for the backward pass of what runs meanwhile.

    ZeRO-3 exchanges a parameter's data for an empty tensor. Autograd is therefore given the
    parameter to save, and gets back a view of newly gathered data, which dies with its pass.
    """
    if not (sharded := [x for x in weights if x is not None and hasattr(x, "ds_id")]):
        yield
        return
    gather = _gatherer()

    def pack(tensor: Tensor) -> tuple[Tensor, int | None]:
        owner = next((x for x in sharded if x.data_ptr() == tensor.data_ptr()), None)
        return (tensor.detach(), None) if owner is None else (owner, len(tensor))

    def unpack(packed: tuple[Tensor, int | None]) -> Tensor:
        tensor, words = packed
        if words is None:
            return tensor
        with gather(tensor):
            return tensor.detach()[:words]

    with gather(*sharded), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
