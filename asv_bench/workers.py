"""Worker processes, which compile side by side and keep a crash or a hang from ending a run.

`concurrent.futures` would not do: it gives up the whole pool when one process dies, and cannot
send a task to the process that holds the compiled function.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from asv_bench.results import describe

T = TypeVar("T")
R = TypeVar("R")


class WorkerError(RuntimeError):
    """A task raised, crashed or ran out of time."""


class Worker:
    """A process that runs one function at a time, and starts again after dying."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # The same path in the same order imports the same cupyloss, installed or not.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": path, **self._environment},
        )
        theirs.close()

    def call(self, function: Callable[..., R], *arguments: Any, timeout: float = 120) -> R:
        if self._connection.closed:
            self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                self.close()
                raise WorkerError(f"no result after {timeout:.0f} s")
            result, error, usable = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"the process died with status {self._process.returncode}") from None
        if not usable:
            self.close()
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        self.dismiss()
        self._process.wait()

    def dismiss(self) -> None:
        """Kill the process without waiting: an orderly exit from PyTorch takes seconds."""
        self._connection.close()
        self._process.kill()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*arguments), "", True))
        except Exception as error:
            if os.environ.get("ASV_BENCH_TRACEBACK"):
                traceback.print_exc()
            connection.send((None, describe(error), _gpu_is_usable()))


def _gpu_is_usable() -> bool:
    """An illegal access spoils the context for the rest of the process."""
    try:
        if "cupy" in sys.modules:
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
    except RuntimeError:
        return False
    return True


def share_out(
    workers: Sequence[Worker], function: Callable[[Worker, T], R], tasks: Iterable[T]
) -> Iterator[R]:
    """Start `function` on every task, each with whichever worker is free; iterate the results."""
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def borrow(task: T) -> R:
        worker = idle.get()
        try:
            return function(worker, task)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    results = threads.map(borrow, tasks)
    threads.shutdown(wait=False)
    return results


def close_all(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.close()


def default_jobs() -> int:
    return max(1, min(os.cpu_count() or 1, 16) - 2)
