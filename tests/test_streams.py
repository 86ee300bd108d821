"""Streams, graphs, threads and devices."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from tests.arrays import F32
from tests.backends import NUMPY, forget_plans, only
from tests.checks import assert_same_bits, download
from tests.operators import CROSS_ENTROPY, FOCAL, REPRESENTATIVES, several_launches
from tests.problems import GETITEM, Problem, leaves

THREADS = 8
DELAY = """
extern "C" __global__ void delay(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""

every_operator = pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])


def copy_arrays(gpu, target, source):
    """Queue copies, on the current stream, between two placed problems of one dense layout."""
    pairs = zip(*(leaves((p.inputs, p.options)) for p in (target, source)), strict=True)
    for old, new in pairs:
        if isinstance(old, gpu.array_type):
            old.data.copy_from_device_async(new.data, new.nbytes)


def delay(cupy, cycles=50_000_000):
    cupy.RawKernel(DELAY, "delay")((1,), (1,), (np.int64(cycles),))


@pytest.mark.gpu
def test_a_call_on_a_side_stream_sees_what_was_queued_before_it(gpu):
    def problem(*logits):
        inputs = {"logits": np.array([logits], F32), "labels": np.array([0])}
        return Problem(CROSS_ENTROPY.name, inputs).on(gpu)

    with gpu.cupy.cuda.Stream(non_blocking=True):
        stale, fresh = problem(0, 9), problem(1, 0)
        stale.call()
        delay(gpu.cupy)
        copy_arrays(gpu, stale, fresh)
        np.testing.assert_allclose(gpu.asnumpy(stale.call()), [0.3132617], rtol=2e-6)


@pytest.mark.gpu
@every_operator
def test_every_launch_is_on_the_current_stream(gpu, operator):
    (old, method), (new, _) = (several_launches(operator, seed) for seed in (0, 1))
    expected = new.results(gpu, method)
    with gpu.cupy.cuda.Stream(non_blocking=True):
        stale, fresh = old.on(gpu), new.on(gpu)
        # With its plan and memory at hand, the next call is queued well before the delay ends.
        download(gpu, stale.call(method))
        delay(gpu.cupy)
        copy_arrays(gpu, stale, fresh)
        assert_same_bits(download(gpu, stale.call(method)), expected)


@pytest.mark.gpu
@every_operator
def test_a_captured_graph_replays_on_new_data(gpu, operator):
    """A capture fails if anything waits for the GPU, so this shows that nothing does."""
    problem, method = several_launches(operator, 0)
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        placed = problem.on(gpu)
        download(gpu, placed.call(method))
        stream.begin_capture()
        try:
            results = placed.call(method)
        finally:
            graph = stream.end_capture()
        for seed in (1, 2):
            new, _ = several_launches(operator, seed)
            # This also takes from the pool whatever memory the graph wrongly gave back.
            fresh = new.on(gpu)
            expected = download(gpu, fresh.call(method))
            copy_arrays(gpu, placed, fresh)
            graph.launch(stream)
            assert_same_bits(download(gpu, results), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("captures", [False, True])
def test_a_call_may_be_the_first_thing_that_a_thread_does(gpu, captures):
    """With its plan cached and nothing to allocate, only the launch can give it a context."""
    placed = FOCAL.draw((37, 24)).on(gpu)
    expected = download(gpu, placed.call())
    out = gpu.asarray(np.zeros((37, 24), F32))
    placed.but(out=gpu.asarray(np.zeros((37, 24), F32))).call()

    def work():
        if not captures:
            return placed.but(out=out).call()
        with gpu.cupy.cuda.Stream() as stream:
            stream.begin_capture()
            placed.but(out=out).call()
            stream.end_capture().launch(stream)
            return stream.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert_same_bits(download(gpu, out), expected)


@pytest.mark.gpu
def test_with_a_default_stream_for_each_thread(gpu):
    """The legacy stream would wait for the side stream's delay, and CuPy's own kernels do not."""
    program = f"""
import cupy, cupyloss, numpy
x, side = cupy.zeros(100, "f4"), cupy.cuda.Stream()
delay = cupy.RawKernel({DELAY!r}, "delay")
for _ in range(2):
    with side:
        delay((1,), (1,), (numpy.int64(2_000_000_000),))
    loss = cupyloss.binary_cross_entropy_with_logits(x, x).get()
    is_running = not side.done
    side.synchronize()
print(is_running, f"{{loss.mean():.4f}}")
"""
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["True", "0.6931"]


def assert_threads_agree_with_a_serial_run(backend, enter_stream, go_cold):
    jobs = [
        [several_launches(op, seed) for op in (*REPRESENTATIVES, GETITEM)]
        for seed in range(THREADS)
    ]
    serial = [[problem.results(backend, method) for problem, method in job] for job in jobs]
    start = threading.Barrier(THREADS, timeout=120)

    def work(job):
        with enter_stream():
            placed = [(problem.on(backend), method) for problem, method in job]
            start.wait()
            queued = [[problem.call(method) for problem, method in placed] for _ in range(3)]
            return [[download(backend, results) for results in turn] for turn in queued]

    go_cold()
    with ThreadPoolExecutor(THREADS) as pool:
        for turns, expected in zip(pool.map(work, jobs), serial, strict=True):
            for turn in turns:
                for results, values in zip(turn, expected, strict=True):
                    assert_same_bits(results, values)


@pytest.mark.gpu
def test_threads_on_their_own_streams_from_a_cold_cache(gpu):
    def go_cold():
        gpu.cupy.cuda.Device().synchronize()
        forget_plans()
        gpu.runtime._functions.clear()
        gpu.runtime.devices.clear()
        gpu.cupy.clear_memo()

    def enter_stream():
        return gpu.cupy.cuda.Stream(non_blocking=True)

    assert_threads_agree_with_a_serial_run(gpu, enter_stream, go_cold)


@only(NUMPY)
def test_threads_on_the_cpu(backend):
    assert_threads_agree_with_a_serial_run(backend, nullcontext, forget_plans)


@pytest.mark.gpu
@every_operator
def test_the_first_input_chooses_the_device(gpu, operator):
    if gpu.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    problem, method = several_launches(operator, 0)
    other = gpu.cupy.cuda.Device(1)
    with other:
        there = problem.on(gpu)
        expected = download(gpu, there.call(method))
    results = there.call(method)
    assert gpu.cupy.cuda.runtime.getDevice() == 0
    assert {array.device.id for array in leaves(results)} == {1}
    with other:
        assert_same_bits(download(gpu, results), expected)
    last = list(problem.inputs)[-1]
    with pytest.raises(TypeError, match=f"{last}.* is on GPU 0"):
        there.but(**{last: problem.on(gpu).inputs[last]}).call(method)
