"""Every private name of PyTorch that is used. Each stands where PyTorch has no public one as quick.

``tests/test_private_names.py`` says which of them a new PyTorch has broken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyloss._gpu.dlpack import is_instance

_C: Any = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_new_sparse = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default

# Inductor and Triton ask this way too: the public call builds a Stream object each time.
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def is_known_zero(tensor: Tensor) -> bool:
    """Whether it is a gradient that PyTorch knows to be all zeros, and has given no memory."""
    return bool(tensor._is_zerotensor())


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Neither has a rule for these kernels."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_within(transform: Literal["Vmap", "Functionalize"]) -> bool:
    """Whether that transform of `torch.func` is at work. The compiler cannot ask, and knows `vmap`
    alone, so under the compiler any transform counts as that one."""
    if torch.compiler.is_dynamo_compiling():
        return transform == "Vmap" and is_transformed()
    return any(x.key().name == transform for x in _C._functorch.get_interpreter_stack() or ())


def is_tracked(tensor: Tensor) -> bool:
    """`requires_grad` at any level of `torch.func`, where a wrapper speaks only for its own."""
    if torch.compiler.is_dynamo_compiling():
        return tensor.requires_grad or is_transformed()
    while not tensor.requires_grad and _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """The compiler runs this. Were it traced, that of PyTorch 2.11 would always answer yes."""
    return torch.compiler.is_exporting()


def is_eager() -> bool:
    """Whether nothing traces, transforms or watches the operators that run now."""
    return not (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or is_transformed()
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def makes_cuda_graphs() -> bool:
    """Whether Inductor is compiling for CUDA graphs, as under ``mode="reduce-overhead"``."""
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def eager_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` first prepares for `torch.func`, which takes as long as a launch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def coalesced(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A sparse tensor of distinct, ascending `rows`. The public way warns that it checks none."""
    kind = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    result: Tensor = _new_sparse(1, len(shape) - 1, shape, rows[None], values, **kind)
    return result._coalesced_(True)


def keep_coalesced(leaf: Tensor, rows: Tensor) -> None:
    """Autograd drops that mark as it stores a gradient. Put it back after this backward pass."""

    def restore() -> None:
        grad = leaf.grad
        if grad is not None and grad.is_sparse and grad._indices().data_ptr() == rows.data_ptr():
            grad._coalesced_(True)

    torch.autograd.Variable._execution_engine.queue_callback(restore)


def arrived(tensor: Tensor) -> Tensor:
    """The result of a collective may still be on its way. A copy waits for it."""
    module = "torch.distributed._functional_collectives"
    return tensor.clone() if is_instance(tensor, module, "AsyncCollectiveTensor") else tensor
