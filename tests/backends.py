"""The places where a call can run, behind one interface, so that a test is written once."""

import dataclasses
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest

from cupyloss._call import cache as _cache
from cupyloss._gpu import runtime as _runtime
from tests.arrays import extent, image

NUMPY = pytest.param("numpy")
EMULATOR = pytest.param("emulator", marks=pytest.mark.emulator)
FUSING = pytest.param("fusing", marks=pytest.mark.emulator)
"""The emulator with a GPU's roundings, for tests of extreme values. It is run only on request."""
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def only(*backends):
    """Run a test that takes the `backend` fixture on these backends alone."""
    return pytest.mark.parametrize("backend", backends, indirect=True)


class NumpyBackend:
    name = "numpy"
    has_kernels = False
    array_type = np.ndarray

    def asarray(self, array):
        """Return a copy with the same strides and the same address modulo 16."""
        memory, start = image(array)
        return self.view(memory, array.shape, array.dtype, start, array.strides)

    def asnumpy(self, array):
        return np.array(array)

    def view(self, memory, shape, dtype, offset=0, strides=None):
        """Return an array that lies `offset` bytes into the ``uint8`` array `memory`."""
        return np.ndarray(shape, dtype, memory, offset, strides)

    @contextmanager
    def shrunk(self, figures, wave=32):
        """Yield this backend on a device with other `figures`. Only an emulator takes `wave`."""
        yield self


class DeviceBackend:
    has_kernels = True

    def __init__(self, runtime):
        self.runtime = runtime
        self.array_type = runtime.array_type

    def view(self, memory, shape, dtype, offset=0, strides=None):
        return self.array_type(shape, np.dtype(dtype), memory.data + offset, strides)


class EmulatorBackend(DeviceBackend):
    name = "emulator"

    def __init__(self, wave=32, reverse=False, fuses=False, **figures):
        emulator = _emulator(wave, reverse, fuses, **figures)
        super().__init__(emulator.runtime)
        self._fuses = fuses
        self.asarray, self.asnumpy = emulator.asarray, emulator.asnumpy

    @contextmanager
    def shrunk(self, figures, wave=32):
        yield EmulatorBackend(wave, fuses=self._fuses, **figures)


class GpuBackend(DeviceBackend):
    """Moves arrays as plain bytes, so that no CuPy kernel sees their dtype or alignment."""

    name = "gpu"

    def __init__(self):
        super().__init__(_runtime.require_gpu())
        self.cupy = self.runtime.cupy

    def asarray(self, array):
        if not array.size:
            return self.array_type(array.shape, array.dtype)
        host, start = image(array)
        memory = self.array_type(host.shape, np.uint8)
        memory.set(host)
        return self.view(memory, array.shape, array.dtype, start, array.strides)

    def asnumpy(self, array):
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = extent(array.shape, array.strides, array.dtype.itemsize)
        host = self.view(array, (high - low,), np.uint8, low).get()
        return np.ndarray(array.shape, array.dtype, host, -low, array.strides)

    @contextmanager
    def shrunk(self, figures, wave=32):
        device_id = self.runtime.current_device()
        real = self.runtime.device(device_id)
        smaller = {name: min(value, getattr(real, name)) for name, value in figures.items()}
        build = self.runtime._compile
        self._pretend(device_id, dataclasses.replace(real, **smaller))
        try:
            # A loaded kernel outlives the pretence, so it keeps the real limit on shared memory.
            with patch.object(self.runtime, "_compile", lambda kernel, _: build(kernel, real)):
                yield self
        finally:
            self._pretend(device_id, real)

    def _pretend(self, device_id, device):
        self.runtime.devices[device_id] = device
        forget_plans()


def forget_plans():
    _cache.forget()


@cache
def _emulator(wave, reverse, fuses, **figures):
    from tests.emulator import Emulator, require

    require()
    return Emulator(wave=wave, reverse=reverse, fuses=fuses, **figures)


@cache
def _why_no_gpu():
    try:
        _runtime.require_gpu()
    except RuntimeError as error:
        return str(error)
    return None


def require_gpu():
    """Return the GPU backend, or skip the test saying what is missing."""
    if reason := _why_no_gpu():
        pytest.skip(reason)
    return GpuBackend()


BACKENDS = {
    "numpy": NumpyBackend,
    "emulator": EmulatorBackend,
    "fusing": partial(EmulatorBackend, fuses=True),
    "gpu": require_gpu,
}
