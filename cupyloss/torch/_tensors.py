"""What a prepared call has to know of a tensor, found out without the dispatcher."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from cupyloss._call.arrays import host_view
from cupyloss._call.classes import Sizes
from cupyloss._call.library import Allocation, Kind, Library
from cupyloss._core.layout import VECTOR_BYTES, Layout
from cupyloss._gpu.hip_runtimes import require_shared
from cupyloss._gpu.runtime import cupy_runtime
from cupyloss.torch._private import is_known_zero

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
DTYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

_PLAIN = (Tensor, torch.nn.Parameter)

as_numpy = partial(host_view, "a tensor")


def describe(tensors: Iterable[Any]) -> tuple[tuple[Any, ...], Sizes] | None:
    """Return their kinds and their sizes, or None unless each tensor's memory holds its values."""
    kinds: tuple[Any, ...] = ()
    sizes: Sizes = ()
    for x in tensors:
        if type(x) not in _PLAIN or x.is_neg():
            return None
        try:
            address, strides = x.data_ptr(), x.stride()
            sizes += (x.shape, strides)
        except RuntimeError:
            # It is sparse, nested, or a wrapper of `torch.func`.
            return None
        # A tensor that is known to be all zeros has no memory, and nor has one on "meta".
        if not address and (x.numel() or x.is_meta):
            return None
        kinds += (x.dtype, len(strides), address % VECTOR_BYTES, x.device)
    return kinds, sizes


def kinds_of(slots: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Kind, ...]:
    return tuple(
        (slot, dtype_of("x", x), x.ndim, x.data_ptr() % VECTOR_BYTES, x.get_device())
        for slot, x in zip(slots, tensors, strict=True)
    )


@cache
def library_on(device: torch.device) -> Library:
    makers = {
        ours: partial(torch.empty_strided, dtype=theirs, device=device)
        for ours, theirs in TORCH_DTYPES.items()
    }

    def allocation(layout: Layout) -> Allocation:
        shape, strides, dtype, _ = layout
        return makers[dtype], (shape, tuple(stride // dtype.itemsize for stride in strides))

    if device.type == "cpu":
        return Library(None, -1, allocation, is_framework=True)
    require_shared(runtime := cupy_runtime(), "torch")
    return Library(runtime, device.index, allocation, is_framework=True)


def savable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Autograd refuses to keep a tensor that was made in inference mode, but takes a copy."""
    return [x.clone() if x.is_inference() else x for x in tensors]


def materialised(tensor: Tensor) -> Tensor:
    """Put into memory a sign that PyTorch has yet to apply, or zeros that it only knows of."""
    if is_known_zero(tensor):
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


def check_served(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"{name} must be on the CPU, or a CUDA or ROCm GPU, got {tensor.device}")


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def autocast_of(factor: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a factor of a matrix product, or None if it gives none."""
    if not is_autocast(factor) or factor.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype("cuda" if factor.is_cuda else "cpu")
