"""Launch loaded kernels through the driver call that CuPy's own kernels end in.

A kernel object converts its grid and every argument on each call, which adds a quarter to the
launch. Here a plan's geometry comes as bytes, which only need copying.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

_MAX_ARGUMENT_BYTES = 4096

Step: TypeAlias = tuple[int, int, int, int, int, bytes]
"""A loaded function's handle, the blocks, the two sides of one, shared bytes, and the geometry."""


class Program(NamedTuple):
    """A plan's launches, as the driver takes them."""

    launch: Callable[[tuple[Step, ...], bytes, int | None], Any]
    steps: tuple[Step, ...]

    def __call__(self, packed: bytes, handle: int | None = None) -> Any:
        """Launch with a call's packed addresses and numbers, on the stream of that `handle`.

        Without one, take CuPy's current stream, and return it.
        """
        return self[0](self[1], packed, handle)


def launcher(cuda: Any) -> Callable[[tuple[Step, ...], bytes, int | None], Any]:
    start, current_stream = cuda.driver.launchKernel, cuda.get_current_stream
    null_stream, of_thread = _null_stream(cuda), threading.local()

    def launch(steps: tuple[Step, ...], packed: bytes, handle: int | None) -> Any:
        try:
            geometry, arguments, address, _ = of_thread.buffers
        except AttributeError:
            geometry, arguments, address, _ = of_thread.buffers = _enter_thread(cuda)
        arguments.raw, stream = packed, None
        if handle is None:
            stream = current_stream()
            handle = stream.ptr or null_stream
        for function, blocks, x, y, shared, words in steps:
            geometry.raw = words
            start(function, blocks, 1, 1, x, y, 1, shared, handle, address, 0)
        return stream

    return launch


def _enter_thread(cuda: Any) -> tuple[Any, Any, int, Any]:
    """Return a thread's own buffers. The driver has copied them by the time a launch returns."""
    # The driver needs the thread to have a context, which only a call of the runtime gives it.
    cuda.runtime.memGetInfo()
    buffers = [ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES) for _ in range(2)]
    pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, buffers))
    return buffers[0], buffers[1], ctypes.addressof(pointers), pointers


def _null_stream(cuda: Any) -> int:
    """Where CuPy sends the work of stream 0."""
    is_per_thread = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
    return int(cuda.runtime.streamPerThread) if is_per_thread else 0
