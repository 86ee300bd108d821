"""What can be known of a tensor, and of the mode that PyTorch is in, without the dispatcher."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import VECTOR_BYTES, Layout

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
DTYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

_PLAIN = (Tensor, torch.nn.Parameter)
_C: Any = torch._C
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
# Inductor and Triton ask this way too: the public call builds a Stream object each time.
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Neither has a rule for these kernels."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_eager() -> bool:
    """Whether nothing traces, transforms or watches the operators that run now."""
    return not (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or is_transformed()
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def describe(tensors: Iterable[Any]) -> tuple[Any, ...] | None:
    """Return all that a plan depends on, or None unless each tensor's memory holds its values."""
    key: tuple[Any, ...] = ()
    for x in tensors:
        if type(x) not in _PLAIN or not _C._has_storage(x) or x.is_nested or x.is_neg():
            return None
        # A tensor that is known to be all zeros has no memory, and nor has one on "meta".
        if not (address := x.data_ptr()) and (x.numel() or x.is_meta):
            return None
        key += (x.shape, x.stride(), x.dtype, x.device, address % VECTOR_BYTES)
    return key


def materialised(tensor: Tensor) -> Tensor:
    """Put into memory a sign that PyTorch has yet to apply, or zeros that it only knows of."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()


def dtype_of(name: str, tensor: Any) -> np.dtype[Any]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {tensor!r}")
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor of float16, bfloat16, float32, float64, integers or "
            f"bools, got {tensor.dtype} with layout {tensor.layout}"
        )
    return DTYPES[tensor.dtype]


def layout_of(name: str, tensor: Tensor) -> Layout:
    dtype = dtype_of(name, tensor)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return Layout(tuple(tensor.shape), strides, dtype, tensor.data_ptr() % VECTOR_BYTES)


def check_served(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"{name} must be on the CPU, or a CUDA or ROCm GPU, got {tensor.device}")


def as_numpy(tensor: Tensor) -> NDArray:
    """Return a CPU tensor as an array in the same memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DTYPES[torch.bfloat16])
    return tensor.detach().numpy()


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")
