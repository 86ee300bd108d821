"""View tensors as NumPy or CuPy arrays, in their memory and on PyTorch's current stream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cupyloss._core.operands import Array
from cupyloss._gpu.runtime import cupy_runtime
from cupyloss.torch._tensors import as_numpy, check_served, dtype_of, materialised, raw_stream

_NOTHING = nullcontext()
_WORKSPACE_SIZES: dict[Hashable, int] = {}
_MAX_SIZES = 1024


def view(name: str, value: Any) -> Array:
    """Return a tensor as a NumPy or CuPy array in the same memory, and all else as it is."""
    if not isinstance(value, Tensor):
        return value
    dtype = dtype_of(name, value)
    check_served(name, value := materialised(value))
    return _device_view(value, dtype, value.get_device()) if value.is_cuda else as_numpy(value)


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
    address = raw_stream(device_id)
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
