"""Run the real kernels, plans and argument packing on the CPU, under sanitizers.

``driver`` stands in for CuPy beneath the library's own `Runtime`. It has g++ compile the HIP branch
of each kernel against ``hip.h``, and a server process run it with one fibre per GPU thread.
"""

import ctypes
import platform
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cupyloss._core.layout import VECTOR_BYTES, Layout
from cupyloss._gpu.runtime import RUNTIMES, Runtime
from cupyloss._gpu.source import assemble, compile_options
from cupyloss._plan.device import STATIC_SHARED, Device
from cupyloss._plan.launches import Kernel
from cupyloss._plan.tuning import CDNA, NVIDIA
from tests.emulator.array import Array
from tests.emulator.driver import Driver
from tests.emulator.errors import EmulatorError
from tests.toolchain import unavailable

__all__ = ["EmulatedRuntime", "Emulator", "EmulatorError", "require"]

_FULL_SIZE = Device(
    name="emulator",
    tuning=CDNA,
    wave=64,
    multiprocessors=304,
    max_threads=1024,
    shared_per_block=64 * 1024 - STATIC_SHARED,
    shared_per_multiprocessor=64 * 1024,
)


def require() -> None:
    """Skip the calling test where the emulator cannot run; in CI, fail it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        unavailable("the emulator needs Linux on x86-64")
    if _compiler_version() < 12:
        unavailable("the emulator needs g++ 12 or later: run `.ci/install-toolchains g++`")


@cache
def _compiler_version() -> int:
    if shutil.which("g++") is None:
        return 0
    return int(subprocess.check_output(["g++", "-dumpversion"], text=True).partition(".")[0])


class Emulator:
    """An emulated GPU, with these `figures` of a `Device`.

    `reverse` runs blocks and threads last first. With `fuses`, kernels round as on a GPU, and have
    no sanitizers: multiply-adds are fused, and the fast functions are up to one ulp off.
    """

    def __init__(
        self, wave: int = 64, reverse: bool = False, fuses: bool = False, **figures: Any
    ) -> None:
        if fuses and "fma" not in Path("/proc/cpuinfo").read_text().split():
            unavailable("this processor has no fused multiply-add")
        figures.setdefault("tuning", CDNA if wave == 64 else NVIDIA)
        self.device = replace(_FULL_SIZE, wave=wave, **figures)
        self.runtime = _runtime(self.device, reverse, fuses)

    def asarray(self, array: Any) -> Array:
        """Copy to the device, keeping the strides and the alignment, with no byte to spare."""
        array = np.asarray(array)
        low, high = Layout.of(array, 0).extent
        start = array.ctypes.data + low
        memory = self.runtime.cupy.alloc(high - low, start % VECTOR_BYTES)
        ctypes.memmove(memory.span(high - low).ctypes.data, start, high - low)
        return self.runtime.array_type(array.shape, array.dtype, memory + -low, array.strides)

    def asnumpy(self, array: Array) -> np.ndarray:
        """Copy to the host, keeping the strides."""
        return self.runtime.download(array)


class EmulatedRuntime(Runtime):
    def describe(self, device_id: int) -> Device:
        return self.cupy.device

    def _compile(self, kernel: Kernel, device: Device) -> Any:
        # As the parent does on HIP, less its search for hipcc.
        module = self.cupy.RawModule(code=assemble(kernel), options=compile_options(device.wave))
        return module.get_function(kernel.name).kernel


@cache
def _runtime(device: Device, reverse: bool, fuses: bool) -> Runtime:
    runtime = EmulatedRuntime(Driver(device, reverse, fuses))
    RUNTIMES[runtime.array_type] = runtime
    return runtime
