"""Build the server and the kernels with g++, once for each text."""

import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tests.emulator.errors import EmulatorError
from tests.toolchain import cached_build

_HERE = Path(__file__).parent

_CHECKING_FLAGS = (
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
)
# As a GPU's compiler does, it makes one instruction of a product and a sum, with one rounding.
_FUSING_FLAGS = (
    "-O1",
    "-fexpensive-optimizations",
    "-mfma",
    "-ffp-contract=fast",
    "-DEMULATOR_FUSES",
)
_KERNEL_FLAGS = (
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


def build_kernel(code: str, name: str, options: Sequence[str], fuses: bool = False) -> Path:
    flags = (*options, *(_FUSING_FLAGS if fuses else _CHECKING_FLAGS), *_KERNEL_FLAGS)
    return _build(f"{code}\nEMULATOR_EXPORT({name})\n", flags)


def build_server() -> Path:
    return _build((_HERE / "server.cpp").read_text(), _SERVER_FLAGS + _SERVER_LIBRARIES)


def _build(text: str, flags: Sequence[str]) -> Path:
    def build(path: Path) -> None:
        command = ["g++", "-pipe", "-xc++", "-", *flags, "-o", path]
        result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if result.returncode:
            raise EmulatorError(f"g++ failed:\n{result.stderr}")

    return cached_build("emulator", (_environment(), text, flags), build)


@cache
def _environment() -> list[str]:
    """What a build depends on besides its own text and flags."""
    headers = (path.read_text() for path in sorted(_HERE.glob("*.h")))
    return [subprocess.check_output(["g++", "--version"], text=True), *headers]
