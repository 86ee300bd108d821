"""Arrays of more elements than 32 bits can count.

A huge input is one small block many times over, so an oracle for the block answers for all of it.
The block's size is no power of two: an index that wrapped would land on another value.
"""

import gc
from contextlib import contextmanager

import numpy as np
import pytest

import cupyloss
from tests.arrays import F16, F32
from tests.checks import assert_close
from tests.operators import CROSS_ENTROPY, FOCAL, MULTI_MARGIN, TRIPLET, Random, draw_getitem
from tests.oracles import loss_reference
from tests.problems import FUSED, Problem, leaves, map_arrays

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.gpu

ROWS = 251
# CuPy's own comparison would need a temporary as large as the arrays.
COUNT_UNLIKE = """
extern "C" __global__ void count_unlike(const BITS* array, const BITS* block, long long size,
                                        long long period, long long ulps,
                                        unsigned long long* count) {
  unsigned long long mine = 0;
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) {
    const long long distance = (long long)array[i] - (long long)block[i % period];
    mine += distance > ulps || distance < -ulps;
  }
  if (mine) atomicAdd(count, mine);
}
"""


@pytest.fixture
def room(gpu, tmp_path_factory):
    """Gives a context with this many GB of the GPU to itself, even among parallel workers."""
    cupy = gpu.cupy

    @contextmanager
    def reserve(gigabytes):
        with (tmp_path_factory.getbasetemp().parent / "cupyloss-gpu.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if cupy.cuda.runtime.memGetInfo()[0] < gigabytes * 1e9:
                pytest.skip(f"needs {gigabytes} GB of free GPU memory")
            pool = cupy.cuda.MemoryPool()
            with cupy.cuda.using_allocator(pool.malloc):
                yield
            gc.collect()
            pool.free_all_blocks()

    return reserve


def tile(gpu, block, repeats):
    """Repeat `block` along its first axis, by copies that double what is there."""
    result = gpu.cupy.empty((repeats * len(block), *block.shape[1:]), block.dtype)
    result[: len(block)].set(np.ascontiguousarray(block))
    done = block.nbytes
    while done < result.nbytes:
        step = min(done, result.nbytes - done)
        (result.data + done).copy_from_device_async(result.data, step)
        done += step
    return result


def count_unlike(gpu, array, block, ulps):
    """Count the elements of the dense `array` that are over `ulps` from the repeated `block`."""
    bits = {2: "unsigned short", 4: "unsigned int"}[array.dtype.itemsize]
    count = gpu.asarray(np.zeros(1, np.uint64))
    numbers = map(np.int64, (array.size, block.size, ulps))
    kernel = gpu.cupy.RawKernel(COUNT_UNLIKE.replace("BITS", bits), "count_unlike")
    kernel((4096,), (256,), (array, block, *numbers, count))
    return int(count.get()[0])


def assert_repeats(gpu, array, expected):
    """Check the first block against `expected`, and the others against it to the last place."""
    first = array[: len(expected)]
    assert_close(first.get(), expected)
    assert count_unlike(gpu, array, first, ulps=1) == 0


def count_nonzero(gpu, array):
    return count_unlike(gpu, array, gpu.asarray(np.zeros(1, array.dtype)), ulps=0)


def check_loss(gpu, block, elements):
    repeats = elements // block.first.size + 2
    huge = Problem(
        block.operator, map_arrays(lambda x: tile(gpu, x, repeats), block.inputs), block.options
    )
    assert huge.first.size > elements
    expected = loss_reference(block).values()
    for result, values in zip(leaves(huge.call(FUSED)), expected, strict=True):
        assert_repeats(gpu, result, values)
    mean = loss_reference(block.but(reduction="mean"))["value"]
    assert_close(gpu.asnumpy(huge.but(reduction="mean").call()), mean)


@pytest.mark.parametrize(
    ("loss", "length", "arguments", "gigabytes"),
    [
        pytest.param(FOCAL, 1024, {"targets": Random(dtype=bool)}, 17, id="focal"),
        pytest.param(CROSS_ENTROPY, 1024, {}, 10, id="cross-entropy"),
        pytest.param(CROSS_ENTROPY, 3, {"labels": Random(dtype="u1")}, 12, id="tiny-rows"),
        pytest.param(MULTI_MARGIN, 1024, {}, 10, id="multi-margin"),
        pytest.param(TRIPLET, 1024, {}, 28, id="triplet"),
    ],
)
def test_a_loss_past_2_to_the_31(gpu, room, loss, length, arguments, gigabytes):
    block = loss.draw((ROWS, length), F16, reduction="none", **arguments)
    with room(gigabytes):
        check_loss(gpu, block, 2**31)


def check_cross_entropy_past_2_to_the_32(gpu):
    logits = gpu.cupy.zeros((65537, 65536), F32)
    logits[-1, 7:8].set(np.array([10], F32))
    labels = gpu.asarray(np.full(65537, 7))
    function = cupyloss.sparse_softmax_cross_entropy
    expected = np.append(np.full(65536, 11.090355), 1.3800963)
    np.testing.assert_allclose(function(logits, labels).get(), expected, rtol=2e-6)

    loss, gradient = function.value_and_grad(logits, labels, out=(None, logits))
    np.testing.assert_allclose(loss.get(), expected, rtol=2e-6)
    for rows, peak in ((gradient[:-1], 1), (gradient[-1:], np.exp(10))):
        row = np.full((1, 65536), 1 / (65535 + peak))
        row[0, 7] *= -65535
        assert_repeats(gpu, rows, row)


def test_cross_entropy_past_2_to_the_32(gpu, room):
    with room(20):
        check_cross_entropy_past_2_to_the_32(gpu)


def check_one_row(gpu):
    length = 2**31 + 1024
    logits = gpu.cupy.zeros((1, length), F16)
    logits[0, -2:].set(np.array([21, 0], F16))
    function = cupyloss.sparse_softmax_cross_entropy
    loss, gradient = function.value_and_grad(logits, [length - 2], reduction="sum")
    others = (length - 1) / np.exp(21)
    assert_close(loss.get(), np.log1p(others))
    assert_close(gradient[0, -3:].get(), [0, -others / (1 + others), 0])
    assert count_nonzero(gpu, gradient) == 1


def test_one_row_past_2_to_the_31(gpu, room):
    with room(10):
        check_one_row(gpu)


def check_many_rows(gpu):
    block = draw_getitem((ROWS, 1024), ..., F16).first
    grad_output = tile(gpu, block, 2**31 // block.size + 2)
    shifted = gpu.asarray(np.roll(np.arange(len(grad_output)), -1))
    for index, expected in ((shifted, np.roll(block, 1, 0)), (np.s_[::-1], block[::-1])):
        result = cupyloss.getitem_backward(grad_output, grad_output.shape, index)
        assert_repeats(gpu, result, expected)
        del result


def test_getitem_of_a_gradient_past_2_to_the_31(gpu, room):
    with room(12):
        check_many_rows(gpu)


def check_far_cells(gpu, count):
    length = 2**32 + 9
    index = gpu.asarray(np.resize([0, 2**31 + 3, 2**32 + 1, -1, length - 1], count))
    result = cupyloss.getitem_backward(gpu.asarray(np.ones(count, F16)), (length,), index)
    cells = [float(result[at].get()) for at in (0, 2**31 + 3, 2**32 + 1, length - 1)]
    assert cells == [count // 5 * share for share in (1, 1, 1, 2)]
    assert count_nonzero(gpu, result) == 4


@pytest.mark.parametrize("count", [5, 5 * 4096])
def test_getitem_into_cells_past_2_to_the_32(gpu, room, count):
    with room(10):
        check_far_cells(gpu, count)
