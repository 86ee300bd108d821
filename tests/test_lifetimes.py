"""What a queued kernel or a graph uses stays alive and unchanged for just as long as it must."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import cupyloss as cl
from tests.arrays import F32
from tests.checks import assert_same_bits, download
from tests.operators import CROSS_ENTROPY, FOCAL, REPRESENTATIVES, several_launches
from tests.problems import GETITEM
from tests.test_streams import delay

pytestmark = pytest.mark.gpu
LONG = 1_000_000_000
every_operator = pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])


@contextmanager
def capture(stream):
    captured = SimpleNamespace()
    stream.begin_capture()
    try:
        yield captured
    finally:
        captured.graph = stream.end_capture()


@pytest.fixture
def stream(gpu):
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
        stream.synchronize()


@pytest.mark.parametrize("rows", [8, 2048, 300_000])
def test_pinned_labels_may_be_refilled_at_once(gpu, stream, rows):
    problem = CROSS_ENTROPY.draw((rows, 16))
    (expected,) = problem.results(gpu)
    labels = np.frombuffer(gpu.cupy.cuda.alloc_pinned_memory(8 * rows), np.int64, rows)
    labels[:] = problem.inputs["labels"]
    placed = problem.on(gpu).but(labels=labels)
    delay(gpu.cupy)
    result = placed.call()
    labels[:] = 0
    assert_same_bits(gpu.asnumpy(result), expected)


@every_operator
def test_with_check_off_a_call_does_not_wait(gpu, stream, operator):
    problem, method = several_launches(operator, 0)
    placed = problem.but(check=False).on(gpu)
    download(gpu, placed.call(method))
    delay(gpu.cupy, LONG)
    placed.call(method)
    assert not stream.done


def test_an_index_is_checked_after_what_was_queued_before(gpu, stream):
    rows, index, late = (gpu.asarray(np.array(x)) for x in ([1.0, 2.0], [0, 1], [0, 5]))
    cl.getitem_backward(rows, 4, index)
    delay(gpu.cupy)
    index.data.copy_from_device_async(late.data, late.nbytes)
    with pytest.raises(IndexError, match="index 5"):
        cl.getitem_backward(rows, 4, index)


def test_in_a_graph_a_bad_index_adds_to_no_cell(gpu, stream):
    rows, index = gpu.asarray(np.array([1.0, 2.0])), gpu.asarray(np.array([0, 1]))
    cl.getitem_backward(rows, 4, index)
    with capture(stream) as captured:
        result = cl.getitem_backward(rows, 4, index)
    index.set(np.array([0, 5]))
    captured.graph.launch()
    assert gpu.asnumpy(result).tolist() == [1, 0, 0, 0]


@every_operator
def test_dropped_graphs_give_their_memory_back(gpu, stream, operator):
    problem, method = several_launches(operator, 0)
    placed, pool = problem.on(gpu), gpu.cupy.get_default_memory_pool()
    download(gpu, placed.call(method))
    gc.collect()
    before = pool.used_bytes()
    for _ in range(30):
        with capture(stream) as captured:
            placed.call(method)
        captured.graph.launch()
        assert pool.used_bytes() > before
    del captured
    assert pool.used_bytes() == before


def test_a_graph_does_not_write_into_later_arrays(gpu, stream):
    """Neither through its scratch memory, nor through a result that was dropped."""
    problem, method = several_launches(FOCAL.name, 0)
    placed = problem.on(gpu)
    expected = download(gpu, placed.call(method))[0]
    with capture(stream) as captured:
        value = placed.call(method)[0]
    later = [gpu.asarray(np.ones(size, F32)) for size in (problem.first.size, 4096, 64) * 4]
    captured.graph.launch()
    assert_same_bits(gpu.asnumpy(value), expected)
    assert all((gpu.asnumpy(array) == 1).all() for array in later)


def test_a_stream_that_joins_a_capture(gpu, stream):
    if gpu.runtime.is_hip:
        pytest.skip("on ROCm such a call needs workspace=")
    problem, method = several_launches(GETITEM, 0)
    placed, side = problem.on(gpu), gpu.cupy.cuda.Stream(non_blocking=True)
    expected, pool = download(gpu, placed.call(method)), gpu.cupy.get_default_memory_pool()
    out = gpu.asarray(np.ones_like(expected[0]))
    gc.collect()
    before = pool.used_bytes()
    with capture(stream) as captured:
        side.wait_event(stream.record())
        with side:
            placed.but(out=out).call(method)
        stream.wait_event(side.record())
    assert pool.used_bytes() == before
    for _ in range(2):
        captured.graph.launch()
        assert_same_bits(download(gpu, out), expected)


def test_what_a_graph_cannot_capture_is_refused(gpu, stream):
    logits, mask = gpu.asarray(np.zeros((2, 3), F32)), gpu.asarray(np.ones(2, bool))
    with capture(stream):
        with pytest.raises(TypeError, match=r"labels is on the host.*before the capture"):
            cl.sparse_softmax_cross_entropy(logits, [0, 1])
        with pytest.raises(TypeError, match=r"boolean mask.*before the capture"):
            cl.getitem_backward(logits, (2, 3), mask)
