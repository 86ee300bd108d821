"""One fused call of a model. It belongs to its thread, so nothing that others share is swapped."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import nn


class Settings(NamedTuple):
    """The options of `fuse_loss`. Pickles of fused models name this class."""

    label_smoothing: float
    z_loss: float
    max_memory: int | None


def refuse(name: str, reason: str, *, wants_loss: bool = True) -> NoReturn:
    if not wants_loss:
        raise ValueError(f"cupyloss cannot score the tokens of {name} without logits: {reason}")
    raise ValueError(
        f"cupyloss cannot fuse the loss of {name}: {reason}. Leave fuse_loss out, or undo it with "
        "unfuse_loss(model)"
    )


@dataclass
class Step:
    name: str
    settings: Settings
    layers: list[nn.Module]
    """The output layer, and then the modules inside it."""
    may_lose_weights: bool
    """Whether a wrapper may free the layer's weights before the model comes to its loss."""
    wants_loss: bool = True
    """If not, the call is one of `token_log_probs`, and the model's own loss is dropped."""
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    hidden: torch.Tensor | None = None
    """The input of a layer that is running on one token."""
    is_in_layer: bool = False
    was_called: bool = False
    has_loss: bool = False

    def refuse(self, reason: str) -> NoReturn:
        refuse(self.name, reason, wants_loss=self.wants_loss)

    def check_called(self) -> None:
        if not self.was_called:
            self.refuse("its forward pass does not call its output layer")

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, THREAD.step = THREAD.step, self
        try:
            yield
        finally:
            THREAD.step = outer


class _Thread(threading.local):
    # torch.compile can trace a read of a thread's attribute, but not of a ContextVar.
    def __init__(self) -> None:
        self.step: Step | None = None


THREAD = _Thread()
