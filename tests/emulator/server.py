"""Send launches to the sanitized process of server.cpp, and turn its death into an exception."""

import atexit
import contextlib
import os
import signal
import struct
import subprocess
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.emulator.build import build_server
from tests.emulator.errors import EmulatorError
from tests.emulator.memory import ARENA_ADDRESS, ARENA_BYTES, HOST, arena

_REQUEST = struct.Struct("11q")
_SPAN = struct.Struct("2q")
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:intercept_tls_get_addr=0:print_legend=0:quarantine_size_mb=1",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
}


class Settings(NamedTuple):
    """How a launch is run; `Request` in server.cpp starts with these."""

    blocks: int
    threads_x: int
    threads_y: int
    shared: int
    wave: int
    reverse: bool
    garbage: int


class Server:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def launch(
        self, library: Path, settings: Settings, geometry: bytes, arguments: bytes, device_id: int
    ) -> None:
        """Run a kernel to its end. It may touch the live allocations of one device."""
        parts = (bytes(library) + b"\0", geometry, arguments)
        spans = [
            _SPAN.pack(a.ptr, a.size) for a in arena().live() if a.device_id in (device_id, HOST)
        ]
        request = b"".join((_REQUEST.pack(*settings, *map(len, parts), len(spans)), *parts, *spans))
        with self._lock:
            process = self._process = self._process or self._start()
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(request)
                    process.stdin.flush()
                # Its answer is a line with a full stop. Anything else begins a report.
                answer = process.stdout.readline()
                if answer == b".\n":
                    return
                report = (answer + process.stdout.read()).decode(errors="replace")
                if process.wait() == -signal.SIGVTALRM:
                    report += "the kernel did not end"
                raise EmulatorError(report or f"the server ended with status {process.returncode}")
            except BaseException:
                self._stop()
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [build_server(), *map(str, (arena().file, ARENA_ADDRESS, ARENA_BYTES))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[arena().file],
            env=os.environ | _SANITIZER_OPTIONS,
        )

    def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


server = cache(Server)
