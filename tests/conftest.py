import gc
import importlib.util
import os

import pytest

pytest.register_assert_rewrite("tests.checks")

from tests.backends import BACKENDS, EMULATOR, GPU, NUMPY, require_gpu  # noqa: E402
from tests.optional import library  # noqa: E402

# Each worker loads PyTorch and takes some of the GPU's memory, and a server has hundreds of cores.
MAX_WORKERS = 8


def pytest_configure(config):
    if importlib.util.find_spec("torch") is None:
        raise pytest.UsageError('the right answers come from PyTorch: run pip install ".[test]"')
    # Slow tests come in runs, and pytest-xdist would hand a whole run to one worker.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    # Workers inherit this. The idle threads of BLAS and PyTorch would spin on each other's cores.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # On ROCm, PyTorch must be imported before CuPy, which Dask imports as its tests are collected.
    if importlib.util.find_spec("cupy"):
        library("torch")
    else:
        # The manual's examples take a GPU if PyTorch sees one, and the kernels need CuPy there.
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min((yield), MAX_WORKERS)


def pytest_collection_finish():
    # Every full collection would walk the modules and the tests, which takes a third of a second.
    gc.freeze()


def pytest_sessionfinish():
    # Or Triton's bindings report their objects as leaked.
    gc.unfreeze()


def pytest_terminal_summary(terminalreporter, config):
    """List the tests that lacked a package, so that `.ci/run` can install it and run them alone."""
    if hasattr(config, "cache") and not hasattr(config, "workerinput"):
        skipped = terminalreporter.stats.get("skipped", [])
        lacking = {x.nodeid for x in skipped if "could not import" in x.longrepr[2]}
        path = config.cache.mkdir("skipped") / "lacking-a-package"
        path.write_text("".join(f"{name}\n" for name in sorted(lacking)))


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
    if bool(torch.version.hip) != gpu.runtime.is_hip or not torch.cuda.is_available():
        pytest.skip(f"PyTorch {torch.__version__} cannot use this GPU")
    return torch.device("cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where PyTorch's tensors go."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda").type


@pytest.fixture
def mesh(tmp_path):
    """One rank on the CPU, for DTensors."""
    distributed = library("torch.distributed")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()
