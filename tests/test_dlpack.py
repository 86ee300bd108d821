"""Arrays of other libraries, taken through DLPack or `__cuda_array_interface__`."""

import contextlib
import os
import subprocess
import sys
import time
import weakref
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

import cupyloss as cl
from cupyloss._call import arrays as _arrays
from tests.backends import EMULATOR, only
from tests.checks import assert_same_bits
from tests.operators import CROSS_ENTROPY
from tests.optional import library
from tests.test_streams import delay
from tests.toolchain import CHECKOUT

LOGITS = np.array([[1, 0, -2], [0.5, 3, 1]], np.float32)
LABELS = np.array([0, 2], np.int32)
SOFTMAX = cl.sparse_softmax_cross_entropy
LAST_EXPORTED = []
STREAMS = {"default": {"null": True}, "own": {"non_blocking": True}, "per-thread": {"ptds": True}}


class Foreign:
    """An array of an unknown library. NumPy makes its capsule, for the sake of the flags."""

    def __init__(self, array, device_type=2, *, is_read_only=False):
        self.array, self.device_type, self.flags = array, device_type, np.zeros(1)
        self.flags.flags.writeable = not is_read_only

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        LAST_EXPORTED[:] = [self.array]
        return self.flags.__dlpack__(**options)


@pytest.fixture
def importer(backend, monkeypatch):
    def from_dlpack(value):
        value.__dlpack__(max_version=(1, 0))
        return LAST_EXPORTED.pop()

    monkeypatch.setattr(_arrays, "cupy_runtime", lambda: backend.runtime)
    monkeypatch.setattr(backend.runtime.cupy, "from_dlpack", from_dlpack, raising=False)


@only(EMULATOR)
@pytest.mark.parametrize("device_type", [2, 10, 13], ids=["cuda", "rocm", "managed"])
def test_every_argument_may_be_foreign(backend, importer, device_type):
    arrays = (LOGITS, LABELS, np.zeros(2, np.float32))
    logits, labels, out = (Foreign(backend.asarray(array), device_type) for array in arrays)
    assert SOFTMAX(logits, labels, out=out) is out.array
    np.testing.assert_allclose(backend.asnumpy(out.array), SOFTMAX(LOGITS, LABELS), rtol=2e-6)
    with pytest.raises(TypeError, match="labels is on the GPU"):
        SOFTMAX(LOGITS, labels)


@only(EMULATOR)
def test_a_call_waits_for_an_array_of_an_unknown_library(backend, importer, monkeypatch):
    monkeypatch.setattr(backend.runtime.current_stream(), "synchronize", wait := Mock())
    logits, labels = backend.asarray(LOGITS), backend.asarray(LABELS)
    SOFTMAX(logits, labels)
    assert wait.call_count == 0
    SOFTMAX(logits, Foreign(labels))
    cl.getitem_backward(logits, (3, 3), (Foreign(labels), ...))
    assert wait.call_count == 2


@only(EMULATOR)
def test_a_read_only_array_is_refused_as_out(backend, importer):
    logits, labels = backend.asarray(LOGITS), backend.asarray(LABELS)
    out = Foreign(backend.asarray(np.ones((2, 3), np.float32)), is_read_only=True)
    with pytest.raises(TypeError, match=r"out.* is an immutable Foreign"):
        SOFTMAX.backward(1.0, logits, labels, out=out)
    with pytest.raises(TypeError, match="out is an immutable Foreign"):
        cl.getitem_backward(1.0, (2, 3), ..., out=out)
    assert (backend.asnumpy(out.array) == 1).all()


def negated(torch, device):
    """Return `LOGITS` as a tensor whose memory holds their negatives."""
    values = torch.from_numpy(LOGITS).to(device)
    tensor = torch.complex(values, -values).conj().imag
    assert tensor.is_neg()
    return tensor


def test_a_lazily_negated_cpu_tensor():
    result = SOFTMAX(negated(library("torch"), "cpu"), LABELS)
    np.testing.assert_array_equal(result, SOFTMAX(LOGITS, LABELS))


def test_sparse_matrices_and_nullable_frames_are_told_the_way():
    with pytest.raises(TypeError, match=r"logits is a sparse csr_array: pass logits\.toarray"):
        SOFTMAX(library("scipy.sparse").csr_array(LOGITS), LABELS)
    with pytest.raises(TypeError, match=r"logits is a DataFrame with nullable.*to_numpy"):
        SOFTMAX(library("pandas").DataFrame(LOGITS).astype("Float32"), LABELS)
    with pytest.raises(TypeError, match=r"labels\.long\(\)"):
        SOFTMAX(LOGITS, library("torch").zeros(2))


@pytest.mark.parametrize("name", ["logits", "weight", "sample_weight"])
def test_a_tensor_that_requires_a_gradient_is_refused(name):
    arguments = {"logits": LOGITS, "labels": LABELS}
    arguments[name] = library("torch").ones(3, requires_grad=True)
    with pytest.raises(TypeError, match=rf"{name} is a tensor .* use cupyloss\.torch"):
        SOFTMAX(**arguments)


def test_cpu_tensors_take_the_numpy_path():
    torch = library("torch")
    result = SOFTMAX(torch.from_numpy(LOGITS), torch.from_numpy(LABELS))
    np.testing.assert_array_equal(result, SOFTMAX(LOGITS, LABELS), strict=True)


@pytest.fixture
def torch(cuda):
    return library("torch")


@pytest.mark.gpu
def test_bfloat16_tensors_are_read_and_written_in_place(gpu, torch):
    logits = torch.from_numpy(LOGITS).cuda().bfloat16()
    gradient = SOFTMAX.backward(1.0, logits, torch.from_numpy(LABELS).cuda(), out=logits)
    assert type(gradient) is gpu.array_type
    assert (gradient.dtype, gradient.data.ptr) == (ml_dtypes.bfloat16, logits.data_ptr())
    expected = SOFTMAX.backward(1.0, LOGITS, LABELS)
    np.testing.assert_allclose(logits.float().cpu().numpy(), expected, rtol=2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize("cupys", STREAMS)
def test_a_call_waits_for_the_producers_stream(gpu, torch, cupys):
    with torch.cuda.stream(torch.cuda.Stream()), gpu.cupy.cuda.Stream(**STREAMS[cupys]):
        fresh, labels = torch.from_numpy(LOGITS).cuda(), torch.from_numpy(LABELS).cuda()
        logits = torch.zeros_like(fresh)
        gpu.asnumpy(SOFTMAX(logits, labels))
        torch.cuda._sleep(50_000_000)
        result = gpu.asnumpy(SOFTMAX(logits.copy_(fresh), labels))
    np.testing.assert_allclose(result, SOFTMAX(LOGITS, LABELS), rtol=2e-6)


@pytest.mark.gpu
def test_a_lazily_negated_gpu_tensor(gpu, torch):
    logits = negated(torch, "cuda")
    result = gpu.asnumpy(SOFTMAX(logits, LABELS))
    np.testing.assert_allclose(result, SOFTMAX(LOGITS, LABELS), rtol=2e-6)
    with pytest.raises(TypeError, match="resolve_neg"):
        SOFTMAX.backward(1.0, logits, LABELS, out=logits)


@pytest.mark.gpu
@pytest.mark.parametrize("cupys", STREAMS)
@pytest.mark.parametrize("torch_has_a_stream", [False, True])
def test_pytorch_may_free_change_and_read_tensors_at_once(gpu, torch, cupys, torch_has_a_stream):
    problem = CROSS_ENTROPY.draw((2048, 512))
    expected = problem.results(gpu)[0]
    ours = gpu.cupy.cuda.Stream(**STREAMS[cupys])
    with torch.cuda.stream(torch.cuda.Stream() if torch_has_a_stream else None), ours:
        for cycles in (1, 1_000_000_000):
            logits, labels = (torch.from_numpy(x).cuda() for x in problem.inputs.values())
            out = logits.new_zeros(2048)
            delay(gpu.cupy, cycles)
            SOFTMAX(logits * 1, labels, out=out)
            is_running = not ours.done
            torch.zeros_like(logits)
            labels.zero_()
            assert_same_bits(out.cpu().numpy(), expected)
    assert is_running


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_tensors_with_per_thread_default_streams():
    """CuPy reads the variable as it is imported, so the tests of order get a new process."""
    chosen = "(at_once and default) or (producers_stream and default)"
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen],
        env=os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"},
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0 and "3 passed" in finished.stdout, finished.stdout


@pytest.mark.gpu
def test_autograd_notices_a_saved_tensor_that_was_overwritten(gpu, torch):
    logits = torch.from_numpy(LOGITS).cuda().requires_grad_().exp()
    SOFTMAX.backward(1.0, logits.detach(), LABELS, out=logits.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


@pytest.fixture
def jax(gpu, monkeypatch):
    # By default JAX takes most of the GPU's memory for good.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU support")
    return jax


@pytest.mark.gpu
@pytest.mark.parametrize("fate", ["dropped", "deleted", "donated"])
def test_a_jax_array_lasts_until_it_is_read_and_no_longer(gpu, jax, fate):
    problem = CROSS_ENTROPY.draw((131_072, 64))
    expected, labels = problem.results(gpu)[0], gpu.asarray(problem.inputs["labels"])
    source, stream = jax.device_put(problem.first), gpu.cupy.cuda.get_current_stream()
    same, zeros = jax.jit(lambda x: x + 0), jax.jit(lambda x: x * 0)
    overwrite = jax.jit(lambda x: x * 0, donate_argnums=0)
    for cycles in (1, 1_000_000_000):
        delay(gpu.cupy, cycles)
        logits = same(source)
        result, is_running, alive = SOFTMAX(logits, labels), not stream.done, weakref.ref(logits)
        if fate == "deleted":
            logits.delete()
        elif fate == "donated":
            # JAX may refuse to donate what it has lent out.
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
                overwrite(logits)
        del logits
        for _ in range(3):
            zeros(source).block_until_ready()
        assert_same_bits(gpu.asnumpy(result), expected)
    assert is_running
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


@pytest.mark.gpu
def test_a_jax_array_is_refused_as_out(gpu, jax):
    logits, out = jax.device_put((LOGITS, np.ones(2, np.float32)))
    with pytest.raises(TypeError, match=r"out.* is an immutable"):
        SOFTMAX(logits, LABELS, out=out)


@pytest.mark.gpu
def test_jax_arrays(gpu, jax):
    logits, labels = jax.device_put((LOGITS.astype(ml_dtypes.bfloat16), LABELS))
    gradient = SOFTMAX.backward(1.0, logits, labels)
    assert (type(gradient), gradient.dtype) == (gpu.array_type, ml_dtypes.bfloat16)
    expected = SOFTMAX.backward(1.0, LOGITS, LABELS)
    np.testing.assert_allclose(gpu.asnumpy(gradient).astype(float), expected, rtol=2**-8)


@pytest.fixture
def numba(gpu):
    numba = library("numba.cuda")
    if gpu.runtime.is_hip or not numba.is_available():
        pytest.skip("Numba cannot use this GPU")
    return numba


@pytest.mark.gpu
def test_numba_arrays_are_read_and_written_on_the_gpu(gpu, numba):
    logits, labels = numba.to_device(np.asfortranarray(LOGITS)), numba.to_device(LABELS)
    gradient = SOFTMAX.backward(1.0, logits, labels, out=logits)
    assert type(gradient) is gpu.array_type
    assert gradient.data.ptr == logits.__cuda_array_interface__["data"][0]
    expected = SOFTMAX.backward(1.0, LOGITS, LABELS)
    np.testing.assert_allclose(logits.copy_to_host(), expected, rtol=2e-6, atol=1e-7)


@pytest.mark.gpu
def test_a_call_is_ordered_with_a_numba_arrays_stream(gpu, numba):
    theirs, ours = (gpu.cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    stream, fresh = numba.external_stream(theirs.ptr), gpu.asarray(LOGITS)
    logits, labels = numba.to_device(np.zeros_like(LOGITS), stream), gpu.asarray(LABELS)
    out, alias = numba.device_array(2, np.float32, stream=stream), gpu.cupy.asarray(logits)
    SOFTMAX(logits, labels, out=out)
    with theirs:
        delay(gpu.cupy)
        alias.data.copy_from_device_async(fresh.data, fresh.nbytes)
    with ours:
        SOFTMAX(logits, labels, out=out)
        assert ours.done
    result = out.copy_to_host()
    stream.synchronize()
    np.testing.assert_allclose(result, SOFTMAX(LOGITS, LABELS), rtol=2e-6)
