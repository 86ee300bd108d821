"""Keep memory alive for work that runs later: a captured graph, or kernels that are queued."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cupyloss._gpu.private import owned_by_graph


class Lifetimes:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._graph_streams: dict[int, Any] = {}
        # A stream's own callback would not do: freeing may call the driver, which it must not.
        self._waiter = ThreadPoolExecutor(1, "cupyloss")

    def is_capturing(self) -> bool:
        stream = self._cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())

    def hold_until_done(self, things: object) -> None:
        """Keep `things` until the current stream has done what is queued on it now."""
        done = self._cuda.Event(block=True, disable_timing=True)
        done.record()
        self._waiter.submit(_wait, done, things)

    def scratch(self, nbytes: int) -> Any:
        """Return memory for the launches that are queued on the current stream while it is held."""
        stream = self._cuda.get_current_stream()
        if not (stream.ptr and stream.is_capturing()):
            return self._cuda.alloc(nbytes)
        if (owned := owned_by_graph(stream)) is not None:
            # A graph may be dropped while it runs, on any stream. The pool keeps each stream's
            # memory apart, so this does not then go to the user's next array.
            with self._graph_stream():
                owned.append(memory := self._cuda.alloc(nbytes))
            return memory
        # The stream has joined another's capture, or another library began it.
        if self._cuda.runtime.is_hip:
            raise RuntimeError(
                "this stream is in a capture that its own begin_capture() did not start, so on "
                "ROCm its graph cannot own scratch memory: pass workspace="
            )
        # Taking and freeing this become nodes of the graph.
        return self._cuda.malloc_async(nbytes)

    def _graph_stream(self) -> Any:
        device_id = self._cuda.runtime.getDevice()
        if device_id not in self._graph_streams:
            self._graph_streams[device_id] = self._cuda.Stream(non_blocking=True)
        return self._graph_streams[device_id]


def _wait(event: Any, _things: object) -> None:
    event.synchronize()
