"""The GPUs that are compiled for: each architecture with one card's figures, and a compiler."""

from dataclasses import dataclass
from pathlib import Path

from cupyloss._plan import Device
from cupyloss._runtime import STATIC_SHARED
from cupyloss._source import Kernel, assemble, compile_options
from tests.compilers.toolchains import CLANG, HIPRTC, NVRTC_12, NVRTC_13, Compiler


def _card(name: str, wave: int, multiprocessors: int, block_kib: int, total_kib: int) -> Device:
    per_block = block_kib * 1024 - STATIC_SHARED
    return Device(name, wave, multiprocessors, 1024, per_block, total_kib * 1024)


CARDS = {
    "gfx90a": _card("MI210", 64, 104, 64, 64),
    "gfx942": _card("MI300X", 64, 304, 64, 64),
    "gfx950": _card("MI355X", 64, 256, 160, 160),
    # On RDNA a multiprocessor is a pair of compute units.
    "gfx1100": _card("RX 7900 XTX", 32, 48, 64, 64),
    "gfx1201": _card("RX 9070 XT", 32, 32, 64, 64),
    "sm_75": _card("T4", 32, 40, 64, 64),
    "sm_90": _card("H200", 32, 132, 227, 228),
    "sm_120": _card("RTX 5090", 32, 170, 99, 100),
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

    def compile(self, kernel: Kernel) -> Path:
        return self.compiler.compile(assemble(kernel), self.arch, compile_options(self.device.wave))

    def __str__(self) -> str:
        return f"{self.compiler.name}-{self.arch}"


TARGETS = [
    # hiprtc 6.3 predates gfx950.
    *(Target(HIPRTC, arch) for arch in ("gfx90a", "gfx942", "gfx1100", "gfx1201")),
    *(Target(CLANG, arch) for arch in ("gfx942", "gfx950")),
    *(Target(c, arch) for c in (NVRTC_12, NVRTC_13) for arch in ("sm_75", "sm_90", "sm_120")),
]
