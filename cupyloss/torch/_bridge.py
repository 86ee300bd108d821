"""Run a function of arrays on tensors: in their memory, and on PyTorch's current stream.

PyTorch allocates every result and the workspace. So CuPy's pool stays empty, and PyTorch's rules
for streams and graph capture cover all the memory that a kernel touches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import cupy_runtime

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
DTYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)
_NOTHING = nullcontext()
_PLAIN = (Tensor, torch.nn.Parameter)
_WORKSPACE_SIZES: dict[Hashable, int] = {}
_MAX_SIZES = 1024


def needs_dispatcher(values: Iterable[object]) -> bool:
    """Whether a tensor may have no memory to read: it is traced, on "meta", or a subclass."""
    if torch.compiler.is_compiling():
        return True
    for value in values:
        if isinstance(value, Tensor) and (type(value) not in _PLAIN or value.is_meta):
            return True
    return False


def dtype_of(name: str, tensor: Any) -> np.dtype[Any]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {tensor!r}")
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor of float16, bfloat16, float32, float64, integers or "
            f"bools, got {tensor.dtype} with layout {tensor.layout}"
        )
    return DTYPES[tensor.dtype]


def view(name: str, value: Any) -> Array:
    """Return a tensor as a NumPy or CuPy array in the same memory, and all else as it is."""
    if not isinstance(value, Tensor):
        return value
    dtype = dtype_of(name, value)
    if value.is_neg():
        value = value.resolve_neg()
    if value.is_cuda:
        return _device_view(value, dtype, value.get_device())
    if not value.is_cpu:
        raise TypeError(f"{name} must be on the CPU, or a CUDA or ROCm GPU, got {value.device}")
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(dtype)
    return value.detach().numpy()


@cache
def _cupy() -> Any:
    return cupy_runtime().cupy


def _device_view(tensor: Tensor, dtype: np.dtype[Any], device_id: int) -> Array:
    # DLPack would order two streams for each tensor, where there is only one.
    cupy, itemsize = _cupy(), dtype.itemsize
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, device_id)
    strides = [stride * itemsize for stride in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


class _StreamHandle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@cache
def _cupy_stream(address: int) -> Any:
    return _cupy().cuda.Stream.from_external(_StreamHandle(address))


def current_stream(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context in which CuPy uses the tensor's GPU and PyTorch's stream on it."""
    if not tensor.is_cuda:
        return _NOTHING
    cuda, device_id = _cupy().cuda, tensor.get_device()
    # Inductor and Triton ask this way too: the public call builds a Stream object each time.
    address = torch._C._cuda_getCurrentRawStream(device_id)
    if cuda.get_current_stream(device_id).ptr == address:
        return _NOTHING
    with ExitStack() as stack:
        stack.enter_context(cuda.Device(device_id))
        stack.enter_context(_cupy_stream(address))
        return stack.pop_all()


def workspace(
    first: Tensor, key: Hashable, values: Iterable[object], size: Callable[[], int]
) -> Array:
    """Allocate ``size()`` bytes beside `first`. The size is kept under `key` and `values`."""
    if not first.is_cuda:
        return None
    # By its repr, even an option that has no hash makes a key.
    parts = [(v.shape, v.stride(), v.dtype) if isinstance(v, Tensor) else repr(v) for v in values]
    key = (key, first.get_device(), *parts)
    nbytes = _WORKSPACE_SIZES.get(key)
    if nbytes is None:
        if len(_WORKSPACE_SIZES) >= _MAX_SIZES:
            _WORKSPACE_SIZES.clear()
        nbytes = _WORKSPACE_SIZES[key] = size()
    return view("workspace", first.new_empty(nbytes, dtype=torch.uint8)) if nbytes else None


def refuse_second_derivative(name: str) -> Callable[..., Any]:
    """Return the backward function of a gradient's operator.

    `once_differentiable` would not do: under a constant upstream gradient it returns a constant,
    and a gradient penalty would silently be dropped.
    """

    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(f"cupyloss.torch.{name} has no second derivative")

    return backward
