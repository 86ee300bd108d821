"""The library on CuPy's real ROCm wheel. CuPy's own kernels need Thrust, so these only copy."""

import gc
import mmap
import os
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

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
    # A real ROCm PyTorch would bring the real runtime with it.
    monkeypatch.setitem(sys.modules, "torch", None)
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


class Foreign:
    """Like PyTorch, it refuses the handles that DLPack does not allow on ROCm."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream, **options):
        assert stream not in (1, 2)
        return self.array.__dlpack__(stream=stream, **options)


class Interface:
    """Like Numba's arrays, it has no DLPack, and would let NumPy copy it."""

    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes

    def __array__(self, dtype=None, copy=None):
        return self.array.get()


def test_dlpack():
    placed = with_workspace(0).on(GPU)
    rocm = 10
    assert placed.first.__dlpack_device__() == (rocm, 0)
    foreign = placed.but(**{name: Foreign(x) for name, x in placed.inputs.items()})
    assert_same_bits(*(download(GPU, x.call(FUSED)) for x in (foreign, placed)))


def test_dlpack_on_the_per_thread_stream():
    placed = with_workspace(0).on(GPU)
    expected = download(GPU, placed.call(FUSED))
    with cupy.cuda.Stream(ptds=True):
        foreign = placed.but(logits=Foreign(placed.first))
        assert_same_bits(download(GPU, foreign.call(FUSED)), expected)


def test_a_second_hip_runtime_is_refused_before_any_stream_is_handed_over(tmp_path):
    class Tensor(Foreign):
        __module__, __dlpack__ = "lender.tensors", None

    paths = [tmp_path / name for name in ("libamdhip64.so", "libamdhip64.so.7.0.70002")]
    for path in paths:
        path.write_bytes(b"0")
    with ExitStack() as stack:
        for file in (stack.enter_context(path.open("r+b")) for path in paths):
            stack.enter_context(mmap.mmap(file.fileno(), 1))
        with pytest.raises(RuntimeError, match="put `import lender` at the top") as caught:
            cl.mse_loss(Tensor(cupy.asarray([1.0])), 0.0)
    assert all(str(path) in str(caught.value) for path in paths)


def test_an_interface_is_read_after_its_stream_and_done_with_on_return():
    problems = [CROSS_ENTROPY.draw((700, 50), F32, seed=seed) for seed in (0, 1)]
    stale, fresh = (problem.on(GPU) for problem in problems)
    expected = download(GPU, fresh.call(FUSED))
    with cupy.cuda.Stream(non_blocking=True):
        copy_arrays(GPU, stale, fresh)
        foreign = stale.but(**{name: Interface(x) for name, x in stale.inputs.items()})
    with cupy.cuda.Stream(non_blocking=True) as ours:
        results = foreign.call(FUSED)
        assert ours.done and {type(x) for x in leaves(results)} == {cupy.ndarray}
        assert_same_bits(download(GPU, results), expected)


def test_an_interface_is_written_where_it_lies_and_kept_by_the_result():
    with cupy.cuda.Device(1):
        x = cupy.asarray(np.array([[1, 2], [3, 4]], F32)).T
    lender = Interface(x)
    gradient = cl.mse_loss.backward(1.0, lender, 0.0, reduction="sum", out=lender)
    alive = weakref.ref(lender)
    del lender
    assert alive() and (gradient.device.id, gradient.data.ptr) == (1, x.data.ptr)
    with cupy.cuda.Device(1):
        assert GPU.asnumpy(x).tolist() == [[2, 6], [4, 8]]
    assert cl.mse_loss(Interface(cupy.empty(0, F32)), 0.0, reduction="none").shape == (0,)


def test_an_interface_that_is_read_only_or_masked():
    x = cupy.asarray(np.array([1, 2], F32))
    read_only = Interface(x, data=(x.data.ptr, True))
    assert cl.mse_loss(read_only, 0.0, reduction="none").get().tolist() == [1, 4]
    with pytest.raises(TypeError, match="is an immutable Interface"):
        cl.mse_loss(x, 0.0, reduction="none", out=read_only)
    with pytest.raises(TypeError, match="with a mask, which would be ignored"):
        cl.mse_loss(Interface(x, mask=Interface(x)), 0.0)
    assert x.get().tolist() == [1, 2]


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


class XlaBuffer:
    """As much of a CuPy array as a callback gets of XLA's buffers."""

    def __init__(self, array):
        self.shape, self.dtype, self._bytes = array.shape, array.dtype, array.ravel().view(np.uint8)

    def __dlpack__(self):
        return self._bytes.__dlpack__(stream=-1)

    def __dlpack_device__(self):
        return self._bytes.__dlpack_device__()


def as_xla_runs(step, *operands):
    """On the second device, and on a stream that is not CuPy's current one."""
    types = [*map(sys.modules["jax"].typeof, operands)]
    run, nbytes = step.lower(types, GPU.runtime)
    with cupy.cuda.Device(1):
        stream, workspace = cupy.cuda.Stream(non_blocking=True), cupy.empty(nbytes, np.uint8)
        results = [cupy.empty(x.shape, x.dtype) for x in step.results(types)]
        arrays = [*map(GPU.asarray, operands), *results, workspace]
        cupy.cuda.Device().synchronize()
    run(SimpleNamespace(stream=stream.ptr), [*map(XlaBuffer, arrays)])
    with cupy.cuda.Device(1):
        assert not stream.done
        stream.synchronize()
        return [*map(GPU.asnumpy, results)]


@pytest.mark.parametrize("check", [False, True])
def test_a_loss_on_xlas_buffers(check):
    from cupyloss.jax._passes import LossPass

    problem = with_workspace(0)
    logits, labels = problem.first, problem.inputs["labels"].astype(np.int32)
    settings = (*problem.options.items(), ("check", check))
    step = LossPass(problem.function, ("logits", "labels"), settings, ("logits",))
    assert_same_bits(tuple(as_xla_runs(step, logits, labels)), problem.results(GPU, FUSED))


def test_a_scatter_on_xlas_buffers():
    import jax

    from cupyloss._core.selection import ONE_ARRAY
    from cupyloss.jax._getitem import _Scatter

    upstream, index = np.float32([1, 2, 4, 8]), np.int32([0, -1, 0, 9])
    step = _Scatter(ONE_ARRAY, (4,), True, jax.typeof(upstream))
    assert as_xla_runs(step, upstream, index)[0].tolist() == [5, 0, 0, 2]


def test_cupys_arrays_take_and_free_pieces_of_xlas_workspace():
    from cupyloss.jax._buffers import Arena

    buffer = cupy.empty(1024, np.uint8)
    with cupy.cuda.using_allocator(Arena(GPU.runtime, buffer).allocate):
        view, second = cupy.empty(300, np.uint8)[1:], cupy.empty(512, np.uint8)
        beyond = cupy.empty(1, np.uint8)
        del view
        third = cupy.empty(512, np.uint8)
    offsets = [x.data.ptr - buffer.data.ptr for x in (second, third, beyond)]
    assert offsets[:2] == [512, 0] and offsets[2] not in range(1024)
