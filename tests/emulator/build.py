"""Build the server and the kernels with g++, once for each text."""

import hashlib
import os
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from uuid import uuid4

from tests.emulator.errors import EmulatorError

_HERE = Path(__file__).parent
_CACHE = _HERE.parents[1] / ".cache" / "emulator"

_KERNEL_FLAGS = (
    # Building takes longer than running, so nothing is optimised and each check is a call.
    "-O0",
    "-g1",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fsanitize=address,alignment,bounds-strict,shift,signed-integer-overflow",
    "-fsanitize=integer-divide-by-zero,bool,return,unreachable",
    # A kernel's local arrays are checked by bounds-strict, which knows nothing of fibres' stacks.
    "--param=asan-stack=0",
    "--param=asan-globals=0",
    "-ftrivial-auto-var-init=pattern",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-extern-tls-init",
    # Or the `__shared__` variables of two kernels could be merged by name.
    "-fvisibility=hidden",
    # The server has loaded the libraries already, and linking them is slow.
    "-nostdlib",
    "-shared",
    "-fPIC",
    f"-include{_HERE / 'hip.h'}",
)
# The server is not instrumented: it only links the sanitizers, which must be loaded first.
_SERVER_FLAGS = ("-std=c++17", "-O2", "-rdynamic", f"-I{_HERE}", "-Wl,--no-as-needed")
_SERVER_LIBRARIES = ("-lasan", "-lubsan", "-lm", "-lgcc_s", "-ldl")


def build_kernel(code: str, name: str, options: Sequence[str]) -> Path:
    return _build(f"{code}\nEMULATOR_EXPORT({name})\n", (*options, *_KERNEL_FLAGS))


def build_server() -> Path:
    text = (_HERE / "block.h").read_text() + (_HERE / "server.cpp").read_text()
    return _build(f'#include "server.cpp"\n// {_digest(text)}', _SERVER_FLAGS + _SERVER_LIBRARIES)


def _build(text: str, flags: Sequence[str]) -> Path:
    path = _CACHE / _digest(_environment(), text, *flags)
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        # Another test process may be building the same file, so it appears whole or not at all.
        partial = _CACHE / f"{uuid4()}.partial"
        command = ["g++", "-pipe", "-xc++", "-", *flags, "-o", partial]
        result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if result.returncode:
            raise EmulatorError(f"g++ failed:\n{result.stderr}")
        os.replace(partial, path)
    return path


@cache
def _environment() -> str:
    """What every build depends on besides its own text and flags."""
    return subprocess.check_output(["g++", "--version"], text=True) + (_HERE / "hip.h").read_text()


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
