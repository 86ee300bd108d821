"""The runtime against stand-ins for CuPy on ROCm and CUDA, and the real CuPy with no driver."""

import ctypes
import gc
import re
import struct
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cupyloss as cl
from cupyloss._core.layout import Layout
from cupyloss._core.workspace import Workspace
from cupyloss._gpu import runtime as _runtime
from cupyloss._gpu.runtime import Runtime
from cupyloss._plan.device import STATIC_SHARED, Device
from cupyloss._plan.launches import Kernel, Launch, Plan
from cupyloss._plan.tuning import CDNA, NVIDIA
from tests import emulator
from tests.arrays import BF16, F32
from tests.backends import EmulatorBackend
from tests.checks import verify
from tests.operators import FOCAL
from tests.toolchain import unavailable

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
    with pytest.raises(RuntimeError, match=r"hipcc.*install.*rocm-hip-sdk"):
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


def test_launches_with_both_structs_by_value(hipcc):
    cupy = stand_in(MI300X)
    program = Runtime(cupy).load(PLAN)
    program(b"argument")
    function, *shape, stream, _, extra = cupy.cuda.driver.launchKernel.call_args.args
    assert function is cupy.RawModule().get_function().kernel.ptr
    assert (shape, stream, extra) == ([3, 1, 1, 64, 4, 1, 96], 1234, 0)
    assert passed_structs(cupy, 8, 8) == [b"geometry", b"argument"]


@pytest.mark.parametrize("properties", [MI300X, H200], ids=["rocm", "cuda"])
@pytest.mark.parametrize(("per_thread", "expected"), [("0", 0), ("1", 2)])
def test_the_null_stream_is_cupys(monkeypatch, hipcc, properties, per_thread, expected):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", per_thread)
    cupy = stand_in(properties)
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


either_vendor = pytest.mark.parametrize("properties", [MI300X, H200], ids=["rocm", "cuda"])


@either_vendor
def test_scratch_belongs_to_the_graph_that_captured_it(properties):
    cupy = stand_in(properties)
    runtime, stream = Runtime(cupy), cupy.cuda.get_current_stream()
    stream.is_capturing.return_value, stream._graph_host_funcargs = True, []
    memory = weakref.ref(runtime.scratch(100))
    gc.collect()
    assert stream._graph_host_funcargs == [memory()]
    stream._graph_host_funcargs = None
    gc.collect()
    assert memory() is None


@either_vendor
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


@pytest.mark.emulator
def test_a_call_runs_on_the_device_of_its_first_input():
    """The emulator lets a kernel touch its own device's memory only."""
    backend = EmulatorBackend()
    problem = FOCAL.draw((37, 24))
    expected = verify(problem, backend)[0]
    with backend.runtime.on_device(1):
        elsewhere = problem.on(backend)
    result = elsewhere.call()
    assert (result.data.device_id, backend.runtime.current_device()) == (1, 0)
    assert_array_equal(backend.asnumpy(result), expected)
    with pytest.raises(TypeError, match="targets is on GPU 0 but logits is on GPU 1"):
        elsewhere.but(targets=backend.asarray(problem.inputs["targets"])).call()


@pytest.fixture
def undriven(monkeypatch):
    """The real CuPy's arrays, over memory that is not there, posing as ROCm."""
    try:
        import cupy
    except ImportError:
        unavailable("needs CuPy, but no GPU: pip install cupy-cuda13x")
    addresses = iter(range(2**40, 2**41, 2**30))

    def alloc(nbytes):
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(next(addresses), nbytes, None, 0), 0)

    def new(shape, dtype):
        return cupy.ndarray(shape, dtype, alloc(2**20))

    module = stand_in(MI300X)
    module.ndarray, module.cuda.alloc = cupy.ndarray, alloc
    runtime = Runtime(module)
    monkeypatch.setitem(_runtime.RUNTIMES, cupy.ndarray, runtime)
    return SimpleNamespace(cupy=cupy, runtime=runtime, new=new, module=module)


def test_real_cupy_has_what_a_launch_needs(undriven):
    cuda = undriven.cupy.cuda
    parameters = re.findall(r"(\w+)[,)]", cuda.driver.launchKernel.__doc__)
    sides = [f"{what}_dim_{axis}" for what in ("grid", "block") for axis in "xyz"]
    assert parameters == ["f", *sides, "shared_mem_bytes", "stream", "kernel_params", "extra"]
    assert hasattr(cuda.function.Function, "ptr")
    assert cuda.runtime.streamPerThread == 2
    assert cuda.Stream.null._graph_host_funcargs is None


def test_real_cupy_makes_arrays_of_the_planned_layout(undriven):
    layout = Layout.dense((3, 4, 5), BF16, like=(8, 2, 24))
    array = undriven.runtime.allocator(layout)()
    assert Layout.of(array, array.data.ptr) == layout


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_real_cupy_views_reach_the_kernel_by_their_addresses(undriven, hipcc, dtype):
    logits, targets, out = (undriven.new((40, 30), dtype)[1:, ::-2] for _ in range(3))
    assert cl.sigmoid_focal_loss(logits, targets, out=out) is out
    passed = passed_structs(undriven.module, 0, 12 * 8)[1]
    for array in (logits, targets, out):
        assert struct.pack("Q", array.data.ptr) in passed
