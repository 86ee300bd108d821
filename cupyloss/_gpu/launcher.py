"""Launch loaded kernels through the driver call that CuPy's own kernels end in.

A kernel object converts its grid and every argument on each call, which adds a quarter to the
launch. A plan's grids and geometry never change, so here they are converted once.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from cupyloss._plan.launches import Launch


class Program(Protocol):
    def __call__(self, packed: bytes, handle: int | None = None) -> Any:
        """Launch a plan with a call's packed addresses and numbers, on the stream of that `handle`.

        Without one, take CuPy's current stream, and return it.
        """


_MAX_ARGUMENT_BYTES = 4096


class Launcher(threading.local):
    """Each thread has its own buffers. The driver has copied them by the time a launch returns."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._buffers: tuple[Any, Any, int] | None = None

    def program(self, steps: Iterable[tuple[Any, Launch]]) -> Program:
        """`steps` pair each launch with its loaded function."""
        cuda, launches = self._cuda, []
        for function, launch in steps:
            grid = (launch.blocks, 1, 1, *launch.threads, 1)
            start = partial(cuda.driver.launchKernel, function.ptr, *grid, launch.shared)
            geometry = ctypes.create_string_buffer(launch.geometry)
            # The last two are here to stay alive for as long as their addresses are used.
            launches.append((start, ctypes.addressof(geometry), (function, geometry)))
        current_stream, null_stream = cuda.get_current_stream, _null_stream(cuda)

        def run(packed: bytes, handle: int | None = None) -> Any:
            arguments, pointers, address = self._buffers or self._enter_thread()
            arguments.raw = packed
            stream = None
            if handle is None:
                stream = current_stream()
                handle = stream.ptr or null_stream
            for start, geometry, _ in launches:
                pointers[0] = geometry
                start(handle, address, 0)
            return stream

        return run

    def _enter_thread(self) -> tuple[Any, Any, int]:
        # The driver needs the thread to have a context, which only a call of the runtime gives it.
        self._cuda.runtime.memGetInfo()
        arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        pointers = (ctypes.c_void_p * 2)(None, ctypes.addressof(arguments))
        self._buffers = (arguments, pointers, ctypes.addressof(pointers))
        return self._buffers


def _null_stream(cuda: Any) -> int:
    """Where CuPy sends the work of stream 0."""
    is_per_thread = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
    return int(cuda.runtime.streamPerThread) if is_per_thread else 0
