"""A call of a model that returns log-probabilities and entropies in the place of its outputs.

They are computed inside the model's `forward`, since DDP, FSDP and ZeRO-3 follow a backward pass
through what `forward` returns. The request travels through those wrappers as a keyword.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import cupyloss.torch as ct
from cupyloss.transformers import _layer
from cupyloss.transformers._logits import Logits
from cupyloss.transformers._step import Settings, Step

KEYWORD = "cupyloss_scores"


@dataclass(frozen=True)
class Request:
    temperature: float
    max_memory: int | None
    count: int
    """So many labels at the end of each row are scored. A wrapper may put a prompt before them."""


def count_scored(model: Any, labels: Tensor, inputs: Mapping[str, Any]) -> int:
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")
    if "shift_labels" in inputs:
        raise TypeError("token_log_probs shifts the labels itself, and takes no shift_labels")
    if labels.dim() != 2 or not labels.shape[1]:
        raise ValueError(f"labels must have shape (batch, length), got {tuple(labels.shape)}")
    tokens = inputs.get("input_ids")
    if tokens is not None and not _has_encoder(model) and tokens.shape[:2] != labels.shape:
        raise ValueError(
            f"labels must have the shape of input_ids, {tuple(tokens.shape[:2])}, and not be "
            f"shifted, got {tuple(labels.shape)}"
        )
    return labels.shape[1] - _is_causal(model)


def _has_encoder(model: Any) -> bool:
    return any(
        getattr(config, "is_encoder_decoder", False)
        for config in (model.config, getattr(model.config, "text_config", None))
    )


def _is_causal(model: Any) -> bool:
    # XLM and XLNet can generate, but are causal only if their configurations say so.
    config = model.config
    looks_ahead = not getattr(config, "causal", True) or getattr(config, "attn_type", "") == "bi"
    return model.can_generate() and not (looks_ahead or _has_encoder(model))


@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def run(model: Any, forward: Callable[..., Any], /, **inputs: Any) -> tuple[Tensor, Tensor]:
    request, labels = inputs.pop(KEYWORD), inputs["labels"]
    # Only an encoder-decoder model needs its labels: they are its decoder's input.
    if not _has_encoder(model):
        del inputs["labels"]
    step = _begin(model, request)
    with step.running():
        outputs = forward(**inputs | {"return_dict": True})
    return _end(step, outputs, labels, request, _is_causal(model))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(model: Any, request: Request) -> Step:
    return _layer.prepare(model, Settings(0.0, 0.0, request.max_memory), wants_loss=False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(
    step: Step, outputs: Any, labels: Tensor, request: Request, is_causal: bool
) -> tuple[Tensor, Tensor]:
    step.check_called()
    if not isinstance(logits := getattr(outputs, "logits", None), Logits):
        step.refuse("the logits that it returns are not the result of its output layer")
    formula, count = logits.formula, request.count
    formula.check_writes()
    if len(formula.shape) != 3 or (end := formula.shape[1] - is_causal) < count:
        step.refuse(
            f"its logits have shape {tuple(formula.shape)}, and lack some labels' positions"
        )
    results = replace(formula, hidden=formula.hidden[:, end - count : end]).through(
        ct.linear_log_prob_and_entropy,
        labels[:, labels.shape[1] - count :],
        request.temperature,
        ignore_index=-100,
    )
    thread = logits.as_subclass(Tensor).sum()
    log_probs, entropy = ((x + thread).to(labels.device) for x in results)
    return log_probs, entropy
