"""Arrays of other libraries, taken through DLPack."""

import ml_dtypes
import numpy as np
import pytest

import cupyloss as cl
from cupyloss import _arrays
from tests.backends import EMULATOR, only
from tests.optional import library

LOGITS = np.array([[1, 0, -2], [0.5, 3, 1]], np.float32)
LABELS = np.array([0, 2], np.int32)
SOFTMAX = cl.sparse_softmax_cross_entropy


class Foreign:
    def __init__(self, array, device_type):
        self.array, self.device_type = array, device_type

    def __dlpack_device__(self):
        return self.device_type, 0


@only(EMULATOR)
@pytest.mark.parametrize("device_type", [2, 10, 13], ids=["cuda", "rocm", "managed"])
def test_every_argument_may_be_foreign(backend, monkeypatch, device_type):
    monkeypatch.setattr(_arrays, "cupy_runtime", lambda: backend.runtime)
    monkeypatch.setattr(backend.runtime.cupy, "from_dlpack", lambda x: x.array, raising=False)
    arrays = (LOGITS, LABELS, np.zeros(2, np.float32))
    logits, labels, out = (Foreign(backend.asarray(array), device_type) for array in arrays)
    assert SOFTMAX(logits, labels, out=out) is out.array
    np.testing.assert_allclose(backend.asnumpy(out.array), SOFTMAX(LOGITS, LABELS), rtol=2e-6)
    with pytest.raises(TypeError, match="labels is on the GPU"):
        SOFTMAX(LOGITS, labels)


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
def torch(gpu):
    torch = library("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return torch


@pytest.mark.gpu
def test_bfloat16_tensors_are_read_and_written_in_place(gpu, torch):
    logits = torch.from_numpy(LOGITS).cuda().bfloat16()
    gradient = SOFTMAX.backward(1.0, logits, torch.from_numpy(LABELS).cuda(), out=logits)
    assert type(gradient) is gpu.array_type
    assert (gradient.dtype, gradient.data.ptr) == (ml_dtypes.bfloat16, logits.data_ptr())
    expected = SOFTMAX.backward(1.0, LOGITS, LABELS)
    np.testing.assert_allclose(logits.float().cpu().numpy(), expected, rtol=2**-8)


@pytest.mark.gpu
def test_a_call_waits_for_the_producers_stream(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()), gpu.cupy.cuda.Stream(non_blocking=True):
        fresh, labels = torch.from_numpy(LOGITS).cuda(), torch.from_numpy(LABELS).cuda()
        logits = torch.zeros_like(fresh)
        gpu.asnumpy(SOFTMAX(logits, labels))
        torch.cuda._sleep(50_000_000)
        result = gpu.asnumpy(SOFTMAX(logits.copy_(fresh), labels))
    np.testing.assert_allclose(result, SOFTMAX(LOGITS, LABELS), rtol=2e-6)


@pytest.mark.gpu
def test_jax_arrays(gpu, monkeypatch):
    # By default JAX takes most of the GPU's memory for good.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU support")
    logits, labels = jax.device_put((LOGITS.astype(ml_dtypes.bfloat16), LABELS))
    gradient = SOFTMAX.backward(1.0, logits, labels)
    assert (type(gradient), gradient.dtype) == (gpu.array_type, ml_dtypes.bfloat16)
    expected = SOFTMAX.backward(1.0, LOGITS, LABELS)
    np.testing.assert_allclose(gpu.asnumpy(gradient).astype(float), expected, rtol=2**-8)
