"""All that `fuse_loss` knows of other libraries beyond their public interfaces.

``tests/test_transformers_private.py`` says which of it a new release has broken.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

REPLICATE = "_replicate_for_data_parallel"
"""The method with which `nn.DataParallel` copies a module, in the thread that called it."""
TRL_HEAD = "fused_lm_head"
"""The keyword with which TRL's trainers have a model skip its output layer and its loss."""


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before `forward`, and those that run after it, each in their order."""
    return module._forward_pre_hooks, module._forward_hooks


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def version(tensor: Tensor) -> int:
    """It grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def hide_from_the_compiler(*classes: type[Tensor]) -> None:
    torch._dynamo.config.nontraceable_tensor_subclasses.update(classes)


def is_part_of_a_flat_buffer(weight: Tensor) -> bool:
    """FSDP1 lends a layer its weight in this form."""
    return weight._base is not None and weight._base.dim() == 1


def only_waits(hook: Any) -> bool:
    """Whether it is a hook with which FSDP, ZeRO-3 or a profiler learns how far a pass has come."""
    home = str(getattr(hook, "func", hook).__module__)
    return home.startswith(("torch.distributed.fsdp", "deepspeed", "torch.autograd.graph"))


def has_zero_3_replaced_linear() -> bool:
    return nn.functional.linear.__name__ == "zero3_linear_wrap"


def is_under_zero_3(module: nn.Module) -> bool:
    return hasattr(module, "ds_id")


class Wishes(NamedTuple):
    """What a `Trainer` wants of the call that it is making."""

    loss_alone: bool
    """An evaluation will drop the logits."""
    smoothing_factor: float
    """The labels were kept back, to compute a smoothed loss from the logits."""


def trainers_wishes() -> Wishes:
    """Read them from the stack.

    `Trainer` tells a model neither, and has no hook that a model could register. The only other way
    to learn them would be to patch `Trainer` for the whole process.
    """
    factor, frame = 0.0, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "prediction_step":
            return Wishes(frame.f_locals.get("prediction_loss_only") is True, factor)
        if frame.f_code.co_qualname == "Trainer.compute_loss":
            trainer = frame.f_locals["self"]
            if getattr(trainer, "label_smoother", None) and not trainer.compute_loss_func:
                factor = trainer.label_smoother.epsilon
    return Wishes(False, factor)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def trainers_wish(name: str) -> Any:
    """The compiler asks once. At worst, a later evaluation then makes logits that it drops."""
    return getattr(trainers_wishes(), name)
