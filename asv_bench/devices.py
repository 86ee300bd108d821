"""Where a benchmark runs. The CPU and the GPU offer the harness the same few services."""

from __future__ import annotations

import functools
import platform
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from asv_bench.cases import DTYPES, Operand

Array = Any
Shape = tuple[int, ...]

# In the order of the enums in support.hip.
FORMATS = ("f16", "bf16", "f32", "f64", "i64", "bool")
VALUES = ("normal", "uniform", "binary", "index", "boxes")
_THREADS = 256
_POOL_LIMIT = 2**30


class Cpu:
    kind = "cpu"

    def __init__(self) -> None:
        self.xp: Any = np
        self.name = f"{platform.machine()} CPU"

    def random(self, operand: Operand, size: int, seed: int) -> Array:
        """Return a flat array of `size` values, distributed as `operand` says."""
        generator = np.random.default_rng(seed)
        if operand.values == "normal":
            return generator.standard_normal(size, np.float32).astype(DTYPES[operand.dtype])
        u = generator.random(size)
        if operand.values == "index":
            top, rise = operand.bound + 1.0, 1 - operand.skew
            x = (1 + u * (top**rise - 1)) ** (1 / rise) if rise else top**u
            return np.clip(x.astype(np.int64) - 1, 0, operand.bound - 1) + int(operand.shift)
        if operand.values == "boxes":
            u += np.arange(size) % 4 >= 2
        values = u < 0.5 if operand.values == "binary" else u
        return (values * operand.scale + operand.shift).astype(DTYPES[operand.dtype])

    def view(self, flat: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        return np.ndarray(shape, flat.dtype, flat, offset, strides)

    def take(self, array: Array, positions: np.ndarray) -> np.ndarray:
        """Return, on the host, the elements at `positions` in row-major order."""
        return np.asarray(array).reshape(-1)[positions]

    def synchronize(self) -> None:
        pass

    def release(self) -> None:
        pass

    def peak_bytes(self, call: Callable[[], object]) -> int:
        """Return the most array memory that `call` holds at once, its results included."""
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes read plus bytes written each second by a large copy."""
        source, target = np.ones(2**26, np.uint8), np.ones(2**26, np.uint8)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            np.copyto(target, source)
            times.append(time.perf_counter() - start)
        return 2 * source.nbytes / min(times)


class Gpu:
    kind = "gpu"

    def __init__(self) -> None:
        import cupy

        self.xp: Any = cupy
        runtime = cupy.cuda.runtime
        self.name: str = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
        self.synchronize = runtime.deviceSynchronize
        self._module = cupy.RawModule(code=Path(__file__).with_name("support.hip").read_text())
        self._fill, self._gather, self._mark = (
            self._module.get_function(f"bench_{name}") for name in ("fill", "gather", "mark")
        )

    def random(self, operand: Operand, size: int, seed: int) -> Array:
        flat = self.xp.ndarray((size,), DTYPES[operand.dtype])
        arguments = (
            np.uint64(flat.data.ptr),
            np.int64(size),
            np.int32(FORMATS.index(operand.dtype)),
            np.int32(VALUES.index(operand.values)),
            np.int64(operand.bound),
            np.float64(operand.skew),
            np.float32(operand.scale),
            np.float32(operand.shift),
            np.uint64(seed),
        )
        self._fill((min(size // _THREADS + 1, 8192),), (_THREADS,), arguments)
        return flat

    def view(self, flat: Array, shape: Shape, offset: int, strides: Shape) -> Array:
        return self.xp.ndarray(shape, flat.dtype, flat.data + offset, strides)

    def take(self, array: Array, positions: np.ndarray) -> np.ndarray:
        if not isinstance(array, self.xp.ndarray):
            array = self.xp.from_dlpack(array)
        offsets = np.zeros(positions.size, np.int64)
        if array.ndim:
            offsets += np.dot(array.strides, np.unravel_index(positions, array.shape))
        on_device = self.xp.ndarray(offsets.shape, np.int64)
        on_device.set(offsets)
        out = self.xp.ndarray((offsets.size * array.itemsize,), np.uint8)
        sizes = np.int32(offsets.size), np.int32(array.itemsize)
        # A peer may have computed the array on a stream of its own.
        self.synchronize()
        arguments = (out, np.uint64(array.data.ptr), on_device, *sizes)
        self._gather((offsets.size // _THREADS + 1,), (_THREADS,), arguments)
        return out.get().view(array.dtype)

    def mark(self) -> None:
        """Run an empty kernel, alone, so that it divides the work on every stream."""
        self.synchronize()
        self._mark((1,), (1,), (np.int32(0),))
        self.synchronize()

    def release(self) -> None:
        """Hand cached memory back if there is much of it, since other processes share the card."""
        pool = self.xp.get_default_memory_pool()
        if pool.total_bytes() > _POOL_LIMIT:
            pool.free_all_blocks()

    def peak_bytes(self, call: Callable[[], object]) -> int:
        held = [0]

        class Tally(self.xp.cuda.MemoryHook):
            name = "Tally"

            def malloc_postprocess(self, **event: int) -> None:
                held.append(held[-1] + event["mem_size"])

            def free_postprocess(self, **event: int) -> None:
                held.append(held[-1] - event["mem_size"])

        with Tally():
            call()
        return max(held)

    def copy(self, nbytes: int, repeats: int) -> None:
        source, target = self.xp.cuda.alloc(nbytes), self.xp.cuda.alloc(nbytes)
        for _ in range(repeats):
            target.copy_from_device_async(source, nbytes)

    @functools.cached_property
    def bandwidth(self) -> float:
        cuda, nbytes, repeats = self.xp.cuda, 2**30, 8
        source = self.random(Operand("source", (), "f32"), nbytes // 4, 0).data
        target = cuda.alloc(nbytes)
        start, end = cuda.Event(), cuda.Event()
        times = []
        for _ in range(4):
            start.record()
            for _ in range(repeats):
                target.copy_from_device_async(source, nbytes)
            end.record()
            end.synchronize()
            times.append(cuda.get_elapsed_time(start, end) / 1e3)
        return 2 * nbytes * repeats / min(times)


Device = Cpu | Gpu


@functools.cache
def get_device(kind: str) -> Device:
    return Gpu() if kind == "gpu" else Cpu()


def has_gpu() -> bool:
    try:
        import cupy

        return bool(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False
