"""What neither a GPU nor the ROCm stand-in can show of the runtime, on mocks of CuPy."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cupyloss._core.workspace import Workspace
from cupyloss._gpu import runtime as _runtime
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.device import STATIC_SHARED, Device
from cupyloss._plan.launches import Kernel, Launch, Plan
from cupyloss._plan.tuning import CDNA, NVIDIA, RDNA
from tests import emulator
from tests.arrays import F32

# The figures for CUDA's opt-in to more shared memory are left out: ROCm must not need them.
MI300X = {
    "name": b"AMD Instinct MI300X",
    "warpSize": 64,
    "multiProcessorCount": 304,
    "maxThreadsPerBlock": 1024,
    "sharedMemPerBlock": 65536,
}
H200 = {
    "name": b"NVIDIA H200",
    "major": 9,
    "warpSize": 32,
    "multiProcessorCount": 132,
    "maxThreadsPerBlock": 1024,
    "sharedMemPerBlock": 49152,
    "sharedMemPerBlockOptin": 232448,
    "sharedMemPerMultiprocessor": 233472,
}
KERNEL = Kernel("entry", ("core/platform.hip",), "Skeleton", (), 256, 8, 8)
PLAN = Plan("test", (), (Launch("test", KERNEL, 3, (64, 4), 96, b"geometry"),), Workspace({}))


def stand_in(properties):
    """Return a mock of CuPy. On ROCm, to use what only CUDA has is an error."""
    is_hip = properties["name"].startswith(b"AMD")
    cupy = Mock(spec_set=["ndarray", "cuda", "RawModule"], ndarray=type("ndarray", (), {}))
    cupy.cuda.runtime.is_hip = is_hip
    cupy.cuda.runtime.getDevice.return_value = 0
    cupy.cuda.runtime.getDeviceProperties.return_value = properties
    cupy.cuda.alloc.side_effect = lambda nbytes: Mock(ptr=4096)
    cupy.cuda.Stream = MagicMock()
    raw = Mock(spec_set=["kernel"]) if is_hip else Mock(shared_size_bytes=128)
    stream = Mock(ptr=1234, _graph_host_funcargs=None, **{"is_capturing.return_value": False})
    cupy.RawModule.return_value.get_function.return_value = raw
    cupy.cuda.get_current_stream.return_value = stream
    return cupy


@pytest.fixture
def hipcc(monkeypatch, tmp_path):
    """An empty program of that name, alone on PATH."""
    path = tmp_path / "hipcc"
    path.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return path


@pytest.fixture
def own_runtimes(monkeypatch):
    monkeypatch.setattr(_runtime, "RUNTIMES", {})


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (MI300X, Device("AMD Instinct MI300X", CDNA, 64, 304, 512, 65536 - STATIC_SHARED, 65536)),
        (
            MI300X | {"name": b"AMD Radeon", "warpSize": 32, "multiProcessorCount": 48},
            Device("AMD Radeon", RDNA, 32, 48, 512, 65536 - STATIC_SHARED, 2 * 65536),
        ),
        (H200, Device("NVIDIA H200", NVIDIA, 32, 132, 1024, 232448 - STATIC_SHARED, 233472, 4, 8)),
        (
            H200 | {"multiProcessorCount": 16},
            Device("NVIDIA H200", NVIDIA, 32, 16, 1024, 232448 - STATIC_SHARED, 233472, 4, 1),
        ),
    ],
)
def test_describes_a_device_from_what_its_build_reports(properties, expected):
    assert Runtime(stand_in(properties)).device(0) == expected


@pytest.mark.parametrize("wave", [32, 64])
def test_compiles_on_rocm_for_the_devices_wave_and_in_a_way_that_is_cached(hipcc, wave):
    cupy = stand_in(MI300X | {"warpSize": wave})
    Runtime(cupy).load(PLAN)
    keywords = cupy.RawModule.call_args.kwargs
    assert f"-DCUPYLOSS_WAVE={wave}" in keywords["options"]
    # Name expressions bypass the disk cache on HIP, and included files are not in its key.
    assert set(keywords) == {"code", "options"}
    assert "#include" not in keywords["code"]


def test_a_missing_hipcc_says_what_to_install(hipcc):
    hipcc.unlink()
    with pytest.raises(RuntimeError, match=r"hipcc.*install.*amdrocm-core-sdk.*rocm-hip-sdk"):
        Runtime(stand_in(MI300X)).load(PLAN)


def test_cuda_needs_no_hipcc_and_opts_in_to_large_shared_memory(hipcc):
    hipcc.unlink()
    cupy = stand_in(H200)
    runtime = Runtime(cupy)
    runtime.load(PLAN)
    raw = cupy.RawModule().get_function()
    assert raw.max_dynamic_shared_size_bytes == runtime.device(0).shared_per_block


def passed_structs(cupy, *sizes):
    """Return the bytes that the last launch handed to the driver."""
    pointers = (ctypes.c_void_p * 2).from_address(cupy.cuda.driver.launchKernel.call_args.args[9])
    return list(map(ctypes.string_at, pointers, sizes))


@pytest.mark.parametrize(("per_thread", "expected"), [("0", 0), ("1", 2)])
def test_the_null_stream_on_cuda_is_cupys(monkeypatch, per_thread, expected):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", per_thread)
    cupy = stand_in(H200)
    cupy.cuda.get_current_stream().ptr, cupy.cuda.runtime.streamPerThread = 0, 2
    Runtime(cupy).load(PLAN)(b"argument")
    assert cupy.cuda.driver.launchKernel.call_args.args[8] == expected


def test_each_thread_gets_a_context_and_buffers_of_its_own():
    cupy = stand_in(H200)
    program = Runtime(cupy).load(PLAN)
    program(b"argument")
    own = cupy.cuda.driver.launchKernel.call_args
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(program, [b"another!", b"another!"]))
    assert cupy.cuda.runtime.memGetInfo.call_count == 2
    cupy.cuda.driver.launchKernel.call_args = own
    assert passed_structs(cupy, 8, 8) == [b"geometry", b"argument"]


def test_compiles_once_for_each_device_however_many_threads_ask(hipcc):
    cupy = stand_in(MI300X)
    runtime, together = Runtime(cupy), Barrier(4)

    def load(_):
        together.wait()
        runtime.load(PLAN)

    for device_id in (0, 1):
        cupy.cuda.runtime.getDevice.return_value = device_id
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load, range(4)))
        assert cupy.RawModule.call_count == device_id + 1


@pytest.mark.parametrize("properties", [MI300X, H200], ids=["rocm", "cuda"])
def test_scratch_in_a_capture_that_began_elsewhere(properties):
    cupy = stand_in(properties)
    cupy.cuda.get_current_stream().is_capturing.return_value = True
    if properties is MI300X:
        with pytest.raises(RuntimeError, match="pass workspace="):
            Runtime(cupy).scratch(100)
    else:
        assert Runtime(cupy).scratch(100) is cupy.cuda.malloc_async.return_value


def test_a_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"CuPy is not installed.*\[rocm\].*\[cuda13\]"):
        _runtime.require_gpu()


def test_cupy_without_rocm_says_what_to_install(monkeypatch, tmp_path):
    # This is how cupy-rocm-7-0 fails where ROCm is absent.
    (tmp_path / "cupy.py").write_text("raise ImportError('libamdhip64.so.7: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(RuntimeError, match="cannot load its GPU libraries: install ROCm 7"):
        _runtime.require_gpu()


@pytest.mark.parametrize(("properties", "driver"), [(MI300X, "amdgpu"), (H200, "NVIDIA driver")])
@pytest.mark.parametrize("count", [0, RuntimeError("ErrorNoDevice")])
def test_a_missing_driver_says_what_to_install(
    monkeypatch, own_runtimes, properties, driver, count
):
    cupy = stand_in(properties)
    cupy.cuda.runtime.getDeviceCount.side_effect = [count]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(RuntimeError, match=f"finds no GPU.*install.*{driver}"):
        _runtime.require_gpu()


@pytest.mark.emulator
@pytest.mark.parametrize("index", [np.s_[::-1, 1::2], np.s_[1, 2, ...], np.s_[:0]])
def test_a_snapshot_is_a_copy_with_the_same_strides_and_alignment(index):
    emulator.require()
    gpu = emulator.Emulator()
    host = np.arange(24, dtype=F32).reshape(4, 6).T
    array = gpu.runtime.upload(host)[index]
    copy = gpu.runtime.snapshot(array)
    array[...] = -1
    assert copy.strides == array.strides
    assert (copy.data.ptr - array.data.ptr) % 16 == 0
    assert_array_equal(gpu.runtime.download(copy), host[index], strict=True)
