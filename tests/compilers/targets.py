"""The GPUs that are compiled for: each architecture with one card's figures, and a compiler."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock

from cupyloss._gpu.runtime import Runtime
from cupyloss._gpu.source import assemble, compile_options
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Kernel
from tests.compilers.toolchains import CLANG, HIPRTC, NVRTC_12, NVRTC_13, ROCM_7, Compiler


def _card(is_hip: bool, name: str, multiprocessors: int, **properties: int) -> Device:
    """Return what the library makes of a card of which CuPy reports these figures."""
    cupy = MagicMock()
    cupy.cuda.runtime.is_hip = is_hip
    cupy.cuda.runtime.getDeviceProperties.return_value = {
        "name": name.encode(),
        "multiProcessorCount": multiprocessors,
        "maxThreadsPerBlock": 1024,
        **properties,
    }
    return Runtime(cupy).describe(0)


def _amd(name: str, multiprocessors: int, wave: int, block_kib: int = 64) -> Device:
    return _card(True, name, multiprocessors, warpSize=wave, sharedMemPerBlock=block_kib * 1024)


def _nvidia(name: str, multiprocessors: int, major: int, block_kib: int, total_kib: int) -> Device:
    return _card(
        False,
        name,
        multiprocessors,
        major=major,
        warpSize=32,
        sharedMemPerBlockOptin=block_kib * 1024,
        sharedMemPerMultiprocessor=total_kib * 1024,
    )


CARDS = {
    "gfx90a": _amd("MI210", 104, wave=64),
    "gfx942": _amd("MI300X", 304, wave=64),
    "gfx950": _amd("MI355X", 256, wave=64, block_kib=160),
    # On RDNA a multiprocessor is a pair of compute units.
    "gfx1100": _amd("RX 7900 XTX", 48, wave=32),
    "gfx1201": _amd("RX 9070 XT", 32, wave=32),
    "sm_75": _nvidia("T4", 40, major=7, block_kib=64, total_kib=64),
    "sm_90": _nvidia("H200", 132, major=9, block_kib=227, total_kib=228),
    "sm_120": _nvidia("RTX 5090", 170, major=12, block_kib=99, total_kib=100),
}


@dataclass(frozen=True)
class Target:
    compiler: Compiler
    arch: str

    @property
    def device(self) -> Device:
        return CARDS[self.arch]

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    def compile(self, *kernels: Kernel) -> Path:
        """Return one code object. Starting a compiler can take longer than a kernel does."""
        code = "".join(map(_set_apart, kernels, count())) if kernels[1:] else assemble(*kernels)
        return self.compiler.compile(code, self.arch, compile_options(self.device.wave))

    def __str__(self) -> str:
        return f"{self.compiler.name}-{self.arch}"


def _set_apart(kernel: Kernel, number: int) -> str:
    """Return its text, under a namespace and a name of its own. The names sort by `number`."""
    return (
        f"#define cupyloss cupyloss{number}\n#define {kernel.name} kernel{number:03}\n"
        f"{assemble(kernel)}#undef cupyloss\n#undef {kernel.name}\n"
    )


TARGETS = [
    # hiprtc 6.3 predates gfx950.
    *(Target(HIPRTC, arch) for arch in ("gfx90a", "gfx942", "gfx1100", "gfx1201")),
    *(Target(ROCM_7, arch) for arch in ("gfx942", "gfx1100")),
    *(Target(CLANG, arch) for arch in ("gfx942", "gfx950")),
    *(Target(c, arch) for c in (NVRTC_12, NVRTC_13) for arch in ("sm_75", "sm_90", "sm_120")),
]
# Each compiler, and each branch of the sources: both waves, gfx950's bfloat16, and NVIDIA with and
# without asynchronous copies and clusters.
COVERING_TARGETS = [
    *(Target(compiler, arch) for compiler in (HIPRTC, ROCM_7) for arch in ("gfx942", "gfx1100")),
    Target(CLANG, "gfx950"),
    Target(NVRTC_13, "sm_75"),
    Target(NVRTC_12, "sm_90"),
]
