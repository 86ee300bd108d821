import os

import pytest

pytest.register_assert_rewrite("tests.checks")

from tests.backends import BACKENDS, EMULATOR, GPU, NUMPY, require_gpu  # noqa: E402
from tests.optional import library  # noqa: E402


def pytest_configure(config):
    # Slow tests come in runs, and pytest-xdist would hand a whole run to one worker.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    # Workers inherit this. The idle threads of BLAS and PyTorch would spin on each other's cores.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=[NUMPY, EMULATOR, GPU])
def backend(request):
    return BACKENDS[request.param]()


@pytest.fixture
def gpu(request):
    """The GPU backend, for tests that make sense nowhere else."""
    assert request.node.get_closest_marker("gpu"), "mark this test, or `-m gpu` will miss it"
    return require_gpu()


@pytest.fixture
def cuda(gpu):
    torch = library("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU support")
    return torch.device("cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where PyTorch's tensors go."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda").type
