"""The only module that imports CuPy: devices, memory, compiling and launching.

It calls no CuPy routine that runs a kernel, only allocations and copies, so dtypes and indexing
that CuPy's ROCm build lacks do not matter here.
"""

from __future__ import annotations

import importlib
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cupyloss._core.layout import VECTOR_BYTES, DType, Layout, Shape
from cupyloss._gpu.flag import Flag
from cupyloss._gpu.launcher import Program, launcher
from cupyloss._gpu.lifetimes import Lifetimes
from cupyloss._gpu.source import assemble, compile_options
from cupyloss._plan.device import STATIC_SHARED, Device
from cupyloss._plan.launches import Kernel, Plan
from cupyloss._plan.tuning import CDNA, NVIDIA, RDNA

_INSTALL = (
    'install the extra for your GPU from the project\'s folder: pip install ".[rocm]", '
    '".[cuda12]" or ".[cuda13]"'
)
# CUDA gives a block more than this only on request. Static shared memory counts towards it.
_SHARED_WITHOUT_OPT_IN = 48 * 1024
# CUDA promises clusters of this size, except on a GPU, or a slice of one, with few multiprocessors.
_CLUSTER_BLOCKS, _MIN_CLUSTERING = 8, 64


class Runtime:
    """The GPUs behind one CuPy module."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.array_type: Any = cupy.ndarray
        self.is_hip: bool = cupy.cuda.runtime.is_hip
        self.current_device: Callable[[], int] = cupy.cuda.runtime.getDevice
        self.on_device = cupy.cuda.Device
        self._alloc = cupy.cuda.alloc
        self.current_stream = cupy.cuda.get_current_stream
        self._launch = launcher(cupy.cuda)
        self.devices: dict[int, Device] = {}
        self._functions: dict[tuple[int, Kernel], Any] = {}
        self._compiling = threading.Lock()
        self._of_thread = threading.local()
        lifetimes = Lifetimes(cupy.cuda)
        self.is_capturing, self.scratch = lifetimes.is_capturing, lifetimes.scratch
        self.hold_until_done = lifetimes.hold_until_done

    def made_current(self, device_id: int) -> AbstractContextManager[Any]:
        return nullcontext() if device_id == self.current_device() else self.on_device(device_id)

    def device(self, device_id: int) -> Device:
        if device_id not in self.devices:
            self.devices[device_id] = self.describe(device_id)
        return self.devices[device_id]

    def describe(self, device_id: int) -> Device:
        properties = self.cupy.cuda.runtime.getDeviceProperties(device_id)
        if self.is_hip:
            tuning = CDNA if properties["warpSize"] == 64 else RDNA
            # On a Radeon, HIP counts pairs of compute units, and reports the memory of one unit.
            per_block = properties["sharedMemPerBlock"]
            per_multiprocessor = per_block * (2 if tuning is RDNA else 1)
        else:
            tuning, per_block = NVIDIA, properties["sharedMemPerBlockOptin"]
            per_multiprocessor = properties["sharedMemPerMultiprocessor"]
        is_hopper_or_later = not self.is_hip and properties["major"] >= 9
        has_clusters = is_hopper_or_later and properties["multiProcessorCount"] >= _MIN_CLUSTERING
        return Device(
            name=properties["name"].decode(),
            tuning=tuning,
            wave=properties["warpSize"],
            multiprocessors=properties["multiProcessorCount"],
            max_threads=min(properties["maxThreadsPerBlock"], tuning.max_threads),
            shared_per_block=per_block - STATIC_SHARED,
            shared_per_multiprocessor=per_multiprocessor,
            atomic_floats=4 if is_hopper_or_later else 1,
            cluster_blocks=_CLUSTER_BLOCKS if has_clusters else 1,
        )

    def load(self, plan: Plan) -> Program:
        """Compile what `plan` needs for the current device, before any of it is launched."""
        device_id = self.current_device()
        self._provide(device_id, [launch.kernel for launch in plan.launches])
        steps = [
            (self._functions[device_id, x.kernel].ptr, x.blocks, *x.threads, x.shared, x.geometry)
            for x in plan.launches
        ]
        return Program(self._launch, tuple(steps))

    def _provide(self, device_id: int, kernels: Sequence[Kernel]) -> None:
        def missing() -> list[Kernel]:
            return [k for k in dict.fromkeys(kernels) if (device_id, k) not in self._functions]

        def provide(kernel: Kernel) -> None:
            self._functions[device_id, kernel] = self._compile(kernel, self.device(device_id))

        if not missing():
            return
        with self._compiling:
            # NVRTC compiles side by side, which a sort's half-dozen kernels need for a quick
            # first call. Of hiprtc that has not been seen.
            if self.is_hip or len(missing()) < 2:
                for kernel in missing():
                    provide(kernel)
                return
            # CuPy's first compilation probes the compiler, which each thread would do again. An
            # empty module has that done soonest.
            if not self._functions:
                options = compile_options(self.device(device_id).wave)
                self.cupy.RawModule(code="", options=options).compile()
            with ThreadPoolExecutor(initializer=self.on_device(device_id).use) as threads:
                list(threads.map(provide, missing()))

    def _compile(self, kernel: Kernel, device: Device) -> Any:
        if self.is_hip and shutil.which("hipcc") is None:
            raise RuntimeError(
                "CuPy needs hipcc to compile for AMD GPUs, and it is not on PATH: install ROCm's "
                "SDK (the package amdrocm-core-sdk, or rocm-hip-sdk up to ROCm 7.2) and add "
                "/opt/rocm/bin to PATH"
            )
        module = self.cupy.RawModule(code=assemble(kernel), options=compile_options(device.wave))
        raw = module.get_function(kernel.name)
        if not self.is_hip and device.shared_per_block + STATIC_SHARED > _SHARED_WITHOUT_OPT_IN:
            raw.max_dynamic_shared_size_bytes = (
                device.shared_per_block + STATIC_SHARED - max(raw.shared_size_bytes, STATIC_SHARED)
            )
        return raw.kernel

    def allocation(self, layout: Layout) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Return the cheapest way to make a new array of the dense `layout`, and its arguments."""
        shape, strides, dtype, _ = layout
        if layout.is_c_contiguous:
            return self.array_type, (shape, dtype)
        return self._new_strided, (shape, dtype, layout.nbytes, strides)

    def _new_strided(self, shape: Shape, dtype: DType, nbytes: int, strides: Shape) -> Any:
        return self.array_type(shape, dtype, self._alloc(nbytes), strides)

    def flag(self) -> Flag:
        flags: dict[int, Flag] = vars(self._of_thread).setdefault("flags", {})
        device_id = self.current_device()
        return flags.get(device_id) or flags.setdefault(device_id, Flag(self.cupy.cuda))

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        # The GPU would read pinned memory later, when the caller may have changed it. From a new
        # array, which is pageable, the driver has taken the data by the time that `set` returns.
        array = np.array(array, order="C")
        result = self.array_type(array.shape, array.dtype)
        if array.size:
            result.set(array)
        return result

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        """Wait for the current stream and return a host array with the same strides."""
        layout = Layout.of(array, array.data.ptr)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = layout.extent
        span = self.array_type((high - low,), np.uint8, array.data + low).get()
        return np.ndarray(array.shape, array.dtype, span, -low, array.strides)

    def snapshot(self, array: Any) -> Any:
        """Return a copy of `array` with the same strides and alignment, which a plan relies on."""
        low, high = Layout.of(array, array.data.ptr).extent
        memory = self.scratch(high - low + VECTOR_BYTES - 1)
        memory = memory + (array.data.ptr + low - memory.ptr) % VECTOR_BYTES
        memory.copy_from_device_async(array.data + low, high - low)
        return self.array_type(array.shape, array.dtype, memory + -low, array.strides)


RUNTIMES: dict[type, Runtime] = {}
"""The runtime of each GPU array type met so far."""


def runtime_of(array: object) -> Runtime | None:
    """Return the runtime that owns `array`, or None if it is no GPU array."""
    # Whoever holds a CuPy array has imported CuPy, so there is never a need to do it here.
    cupy_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    if cupy_type is not None and isinstance(array, cupy_type):
        return cupy_runtime()
    return RUNTIMES.get(type(array))


def cupy_runtime() -> Runtime:
    """Import CuPy, or raise `RuntimeError` saying what to install."""
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"CuPy is not installed: {_INSTALL}") from error
    except ImportError as error:
        raise RuntimeError(
            f"CuPy is installed but cannot load its GPU libraries: install ROCm 7 or later, or "
            f"the CUDA driver, and the CuPy build that matches it ({_INSTALL})"
        ) from error
    if cupy.ndarray not in RUNTIMES:
        RUNTIMES.setdefault(cupy.ndarray, Runtime(cupy))
    return RUNTIMES[cupy.ndarray]


def require_gpu() -> Runtime:
    """Return CuPy's runtime if it sees a GPU, or raise `RuntimeError` saying what is missing."""
    runtime = cupy_runtime()
    driver = "ROCm 7 or later with the amdgpu driver" if runtime.is_hip else "the NVIDIA driver"
    try:
        if runtime.cupy.cuda.runtime.getDeviceCount() > 0:
            return runtime
        cause = "no device"
    except RuntimeError as error:
        cause = str(error)
    raise RuntimeError(f"CuPy finds no GPU ({cause}): if this machine has one, install {driver}")
