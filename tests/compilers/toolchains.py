"""The compilers: where `.ci/install-toolchains` puts them, and the options that CuPy gives them."""

import os
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.toolchain import CHECKOUT, cached_build, unavailable

_TOOLCHAINS = CHECKOUT / ".toolchains"
_PYTHON = (sys.executable, "-I", "-S")
_RTC = (*_PYTHON, Path(__file__).with_name("rtc.py"))
_FLUSH_ON_AMD = "-fcuda-flush-denormals-to-zero"

READELF = "llvm-readelf-22"
OBJDUMP = "llvm-objdump-22"
NVDISASM = _TOOLCHAINS / "triton/nvidia/bin/nvdisasm"


class CompileError(Exception):
    """A compiler failed, or had something to say."""


class Compiler(ABC):
    name: str
    package: str
    """Its name for `.ci/install-toolchains`."""
    needs: tuple[Path | str, ...]
    """Files, and names of programs. The first is the compiler itself."""

    @abstractmethod
    def command(self, arch: str, options: tuple[str, ...], output: Path | str) -> list:
        """Return the command that compiles stdin, with what CuPy adds to `options`."""

    def environment(self) -> dict[str, str]:
        return {}

    def require(self) -> None:
        for need in self.needs:
            if not _find(need).exists():
                unavailable(f"{self.name} is missing: run `.ci/install-toolchains {self.package}`")

    def compile(self, code: str, arch: str, options: tuple[str, ...]) -> Path:
        """Return the code object. A warning is an error."""
        return self._build(code, partial(self.command, arch, options))

    def _build(self, code: str, command: Callable[[Path | str], list]) -> Path:
        def build(path: Path) -> None:
            result = subprocess.run(
                command(path),
                input=code,
                env=os.environ | self.environment(),
                capture_output=True,
                text=True,
                check=False,
            )
            if result.returncode or result.stderr.strip():
                raise CompileError(result.stderr or f"exit status {result.returncode}")

        version = _find(self.needs[0]).stat().st_mtime
        return cached_build("compilers", (version, command(""), code), build)


class Hiprtc(Compiler):
    """What CuPy calls on ROCm, at version 6.3."""

    name = package = "hiprtc"
    needs = (_TOOLCHAINS / "hiprtc/lib/libhiprtc.so", READELF, OBJDUMP)

    def command(self, arch, options, output):
        # CuPy leaves the architecture to hiprtc, which asks the GPU.
        return [*_RTC, self.needs[0], output, *options, _FLUSH_ON_AMD, f"--offload-arch={arch}"]


class Rocm7(Compiler):
    """ROCm 7.0's optimiser and code generator. They come without clang, so hiprtc parses."""

    name = package = "rocm7"
    needs = (_TOOLCHAINS / "rocm-llvm/rocm/llvm/librocmllvm.so", *Hiprtc.needs, "ld.lld-22")

    def command(self, arch, options, output):
        return [
            *_PYTHON,
            Path(__file__).with_name("codegen.py"),
            self.needs[0],
            arch,
            *options,
            output,
        ]

    def compile(self, code, arch, options):
        unoptimised = (*options, "-fgpu-rdc", "-Xclang", "-disable-llvm-passes")
        return super().compile("", arch, (HIPRTC.compile(code, arch, unoptimised),))


class Clang(Compiler):
    """Near ROCm 7, which rejects code that 6.3 accepts: a later clang with HIP 7's headers."""

    name = package = "clang"
    _headers = _TOOLCHAINS / "triton/amd/include"
    _libraries = _TOOLCHAINS / "device-libs/lib/amdgcn/bitcode"
    needs = ("clang-22", "ld.lld-22", _headers, _libraries, READELF, OBJDUMP)

    def command(self, arch, options, output):
        # hiprtc reads these two before any source. They take longer than a kernel, so once must do.
        includes = ("-include", "__clang_hip_runtime_wrapper.h", "-include", "hip/hip_runtime.h")
        precompile = partial(
            self._command, arch, (*options, *includes, "-S", "-Xclang", "-emit-pch")
        )
        headers = ("-Xclang", "-include-pch", "-Xclang", self._build("", precompile))
        return self._command(arch, (*options, *headers), output)

    def _command(self, arch, options, output):
        return [
            *("clang-22", "-xhip", "-O3", "-Wall", *options, _FLUSH_ON_AMD),
            *(f"--offload-arch={arch}", "--offload-device-only", "--no-gpu-bundle-output"),
            *("-nogpuinc", f"-isystem{self._headers}", f"--rocm-device-lib-path={self._libraries}"),
            *("-", "-o", output),
        ]


class Nvrtc(Compiler):
    package = "nvrtc"

    def __init__(self, version: int, folder: str) -> None:
        self.name = f"nvrtc{version}"
        self._folder = _TOOLCHAINS / self.name / "nvidia" / folder / "lib"
        self.needs = (self._folder / f"libnvrtc.so.{version}",)

    def command(self, arch, options, output):
        added = ("-ftz=true", f"-arch={arch}", "--device-as-default-execution-space")
        return [*_RTC, self.needs[0], output, *options, *added]

    def environment(self):
        # NVRTC loads its built-in headers from a library beside it, by name.
        return {"LD_LIBRARY_PATH": str(self._folder)}


def _find(need: Path | str) -> Path:
    return Path(shutil.which(need) or need)


HIPRTC = Hiprtc()
ROCM_7 = Rocm7()
CLANG = Clang()
NVRTC_12 = Nvrtc(12, "cuda_nvrtc")
NVRTC_13 = Nvrtc(13, "cu13")
