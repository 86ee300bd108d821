"""The buffers that XLA lends to a callback, as NumPy or CuPy arrays."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from cupyloss._core.operands import Array
from cupyloss._core.workspace import align
from cupyloss._gpu.dlpack import address_of
from cupyloss._gpu.runtime import Runtime


@contextmanager
def as_arrays(
    runtime: Runtime | None, context: Any, buffers: Sequence[Any]
) -> Iterator[list[Array]]:
    """On a GPU, XLA's device and stream are CuPy's current ones meanwhile."""
    if runtime is None:
        yield [np.asarray(buffer) for buffer in buffers]
        return
    cuda, device = runtime.cupy.cuda, buffers[0].__dlpack_device__()[1]
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, context.stream))
    with runtime.on_device(device), cuda.Stream.from_external(stream):
        yield [_view(runtime, buffer, device) for buffer in buffers]


def _view(runtime: Runtime, buffer: Any, device: int) -> Array:
    shape, dtype, cuda = buffer.shape, buffer.dtype, runtime.cupy.cuda
    if not (nbytes := int(np.prod(shape)) * dtype.itemsize):
        return runtime.array_type(shape, dtype)
    memory = cuda.UnownedMemory(address_of(buffer), nbytes, None, device)
    return runtime.array_type(shape, dtype, cuda.MemoryPointer(memory, 0))


class Arena:
    """Gives CuPy's temporary arrays their memory from one buffer. They must all use one stream."""

    def __init__(self, runtime: Runtime, buffer: Array) -> None:
        self._cupy, self._device = runtime.cupy, buffer.data.device_id
        self._start, self._end = buffer.data.ptr, buffer.data.ptr + buffer.size
        self._taken: dict[int, int] = {}
        """Where each piece that is in use ends, by its address."""

    def allocate(self, nbytes: int) -> Any:
        """Take the first gap that is large enough."""
        cuda, address = self._cupy.cuda, align(self._start)
        for start, end in sorted(self._taken.copy().items()):
            if address + nbytes <= start:
                break
            address = align(end)
        if not nbytes or address + nbytes > self._end:
            # The planner bounds the bytes that are alive at once, but not the gaps between them.
            return self._cupy.get_default_memory_pool().malloc(nbytes)
        self._taken[address], owner = address + nbytes, _Owner()
        weakref.finalize(owner, self._taken.pop, address)
        return cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, owner, self._device), 0)


class _Owner:
    """It lives as long as any array in one piece."""
