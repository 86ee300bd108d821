"""The library on CuPy's real ROCm wheel. CuPy's own kernels need Thrust, so these only copy."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupyloss as cl
from cupyloss import _selfcheck
from cupyloss._gpu.blas import gemm
from cupyloss._selfcheck import cases
from tests.arrays import BF16, F32, F64, arrange
from tests.backends import GpuBackend
from tests.checks import assert_close, assert_same_bits, download
from tests.operators import CROSS_ENTROPY, FOCAL, draw_getitem
from tests.problems import FUSED, VALUE, leaves
from tests.rocm.runtime import Runtime
from tests.test_docs import README, run_examples, session
from tests.test_selfcheck import SMALL
from tests.test_streams import copy_arrays

STAND_IN = Runtime(os.environ["CUPYLOSS_TEST_ARCH"])
STAND_IN.install()
GPU = GpuBackend()
cupy = GPU.cupy
IS_PER_THREAD = "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM" in os.environ


FAMILIES = [
    cases.Logits("softmax_kl_div", F32, (3, 700)),
    cases.Labelled("dice_loss", F32, (2, 3, 4, 4), {"axis": 1}),
    cases.Speech("ctc_loss", F32, (2, 5, 4)),
]


def with_workspace(seed):
    """Its launches pass a total on through scratch memory."""
    return CROSS_ENTROPY.draw((700, 50), BF16, seed=seed, ignore_index=0, reduction="mean")


def test_the_wheel_is_amds_and_so_is_the_plan():
    assert cupy.cuda.runtime.is_hip and GPU.runtime.device(0) == STAND_IN.card


def test_the_self_check(monkeypatch, capsys):
    monkeypatch.setattr(_selfcheck, "CASES", [*SMALL, *FAMILIES])
    monkeypatch.setattr(_selfcheck, "_GPU_COPIES", 1)
    monkeypatch.setattr(_selfcheck, "_GPU_CALLS", 1)
    monkeypatch.setattr(_selfcheck.rocm, "_about_libraries", list)
    status, report = _selfcheck.main([]), capsys.readouterr().out
    assert status == 0 and report.endswith("passed on the GPU.\n"), report
    assert STAND_IN.arch in report and "HIP version" in report and "Advice" not in report
    assert all("-fcuda-flush-denormals-to-zero" in options for options in STAND_IN.compiled)


def test_the_readme():
    run_examples(session(README), "README")


def test_views_in_bfloat16():
    problem = FOCAL.draw((37, 24), BF16, "fortran reversed")
    for result, expected in zip(problem.results(GPU, FUSED), problem.call(FUSED), strict=True):
        assert_allclose(result.astype(F32), expected.astype(F32), rtol=2**-7)


def test_an_index_out_of_range_is_reported_through_pinned_memory():
    rows, index = cupy.asarray([1.0, 2.0]), cupy.asarray([0, 5])
    assert cl.getitem_backward(rows, 6, index).get().tolist() == [1, 0, 0, 0, 0, 2]
    with pytest.raises(IndexError, match="index 5"):
        cl.getitem_backward(rows, 4, index)


def test_dlpack():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    placed = with_workspace(0).on(GPU)
    rocm = 10
    assert placed.first.__dlpack_device__() == (rocm, 0)
    foreign = placed.but(**{name: Foreign(x) for name, x in placed.inputs.items()})
    assert_same_bits(*(download(GPU, x.call(FUSED)) for x in (foreign, placed)))


def test_every_launch_is_on_the_current_stream():
    expected = with_workspace(1).results(GPU, FUSED)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stale, fresh = (with_workspace(seed).on(GPU) for seed in (0, 1))
        copy_arrays(GPU, stale, fresh)
        results = stale.call(FUSED)
        assert not stream.done and cupy.cuda.Stream.null.done
        assert_same_bits(download(GPU, results), expected)


def test_the_default_stream_is_cupys():
    """The legacy stream would wait for another thread's, and for a side stream."""
    placed, side = with_workspace(0).on(GPU), cupy.cuda.Stream()
    expected = download(GPU, placed.call(FUSED))
    with side:
        placed.call(FUSED)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(lambda: download(GPU, placed.call(FUSED))).result(), expected)
    assert side.done != IS_PER_THREAD
    side.synchronize()


def test_a_graph_replays_and_owns_its_scratch_for_as_long_as_it_lives():
    pool = cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        placed, fresh = (with_workspace(seed).on(GPU) for seed in (0, 1))
        expected = download(GPU, fresh.call(FUSED))
        gc.collect()
        before = pool.used_bytes()
        stream.begin_capture()
        results = placed.call(FUSED)
        graph = stream.end_capture()
        later = [GPU.asarray(np.ones(size, F32)) for size in (64, 128, 256, 512, 1024)]
        copy_arrays(GPU, placed, fresh)
        graph.launch()
        assert_same_bits(download(GPU, results), expected)
        assert all((GPU.asnumpy(array) == 1).all() for array in later)
        del graph, results, later
        assert pool.used_bytes() == before


def test_running_out_of_memory_leaves_the_library_usable():
    one = cupy.asarray(np.ones(1, F32))
    huge = cupy.ndarray((2**31,), F32, one.data, (0,))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cl.mse_loss(huge, huge, reduction="none")
    assert cl.mse_loss(one, one, reduction="none").get() == 0


@pytest.mark.parametrize(
    ("problem", "method"),
    [(with_workspace(0), FUSED), (draw_getitem((6,), np.array([0, 5]), F64), VALUE)],
    ids=["loss", "getitem"],
)
def test_the_first_input_chooses_the_device(problem, method):
    """The emulator lets a kernel touch its own device's memory only."""
    expected, last = problem.results(GPU, method), list(problem.inputs)[-1]
    with cupy.cuda.Device(1):
        there = problem.on(GPU)
    results = there.call(method)
    assert cupy.cuda.runtime.getDevice() == 0 and {x.device.id for x in leaves(results)} == {1}
    with cupy.cuda.Device(1):
        assert_same_bits(download(GPU, results), expected)
    with pytest.raises(TypeError, match=re.compile(f"{last}.* is on GPU 0")):
        there.but(**{last: problem.on(GPU).inputs[last]}).call(method)


@pytest.mark.parametrize("layouts", [("", "fortran", "padded"), ("fortran padded", "", "fortran")])
def test_the_heads_product_as_hipblas_documents_it(layouts):
    rng, shapes = np.random.default_rng(0), [((3, 5), BF16), ((5, 7), BF16), ((3, 7), F32)]
    a, b, c = (
        arrange(rng.random(s).astype(d), x) for (s, d), x in zip(shapes, layouts, strict=True)
    )
    gemm(GPU.runtime, out := GPU.asarray(c), GPU.asarray(a), GPU.asarray(b), adds=True)
    assert_close(GPU.asnumpy(out), a.astype(F64) @ b.astype(F64) + c)
