"""Memory stays bounded in a large call and over a long run, and running out of it harms nothing."""

import gc
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

import cupyloss as cl
from tests.backends import GPU, NUMPY, only
from tests.cases import indices
from tests.checks import assert_same_bits, download
from tests.operators import REPRESENTATIVES, draw_getitem, several_launches
from tests.problems import FUSED, GETITEM, VALUE, leaves

MANY = 2**23
gb, softmax = cl.getitem_backward, cl.sparse_softmax_cross_entropy.value_and_grad
triplet = cl.triplet_margin_loss.value_and_grad


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def in_place(function, first, *others):
    return partial(function, first, *others, out=(None, (first, None, None)))


LARGE_CALLS = {
    "slice": lambda: partial(gb, ones(MANY // 64, 64), (MANY // 64 + 1, 64), np.s_[1:]),
    "mask": lambda: partial(gb, ones(MANY), MANY, ones(MANY, dtype=bool)),
    "accumulate": lambda: partial(
        gb,
        ones(MANY // 64, 64, dtype="f2"),
        (MANY // 64, 64),
        indices(MANY // 64, MANY // 64),
        out=ones(MANY // 64, 64, dtype="f2"),
        accumulate=True,
    ),
    "two-indices": lambda: partial(gb, 1.0, (2048, 2048), (indices(2048, MANY, "i2"),) * 2),
    "sparse": lambda: partial(gb, ones(2**20), 2**25, indices(2**25, 2**20)),
    "wide-rows": lambda: partial(gb, ones(2, MANY), (1, MANY), [0, 0]),
    "common-anchor": lambda: in_place(triplet, ones(2**15, 1, 256), *[ones(2**15, 2, 256)] * 2),
    "all-pairs": lambda: partial(triplet, *[ones(2**15, 1, 256)] * 2, ones(1, 2, 256)),
    "common-targets": lambda: partial(
        cl.sigmoid_focal_loss.backward, 1.0, ones(2, MANY), ones(MANY), wrt="targets"
    ),
    "ignored-labels": lambda: partial(
        softmax, ones(4 * MANY, 1), -ones(4 * MANY, dtype="i1"), ignore_index=-1, reduction="mean"
    ),
    "long-rows": lambda: partial(softmax, ones(2, MANY), [0, 1], label_smoothing=0.1),
    "long-triplets": lambda: partial(triplet, ones(1, MANY), ones(2, MANY), ones(2, MANY)),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_the_cpu_needs_no_memory_that_grows_with_its_arrays(name):
    """Each call has arrays of 32 MB or more."""
    call = LARGE_CALLS[name]()
    tracemalloc.start()
    try:
        results = call()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - held < 20 * 2**20
    assert all(isinstance(result, np.ndarray) for result in leaves(results))


@only(NUMPY, GPU)
def test_ten_thousand_calls_with_changing_shapes(backend):
    problems = [(loss.draw((2000, 8), reduction="sum"), FUSED) for loss in REPRESENTATIVES.values()]
    problems.append((draw_getitem((50, 8), indices(50, 2000)), VALUE))
    problems = [(problem.on(backend), method) for problem, method in problems]

    def run(calls):
        """Return the blocks that Python holds afterwards, and the bytes of the GPU's pool."""
        for call in calls:
            rows, which = divmod(call, len(problems))
            problem, method = problems[which]
            arrays = {k: x for k, x in problem.inputs.items() if isinstance(x, backend.array_type)}
            problem.but(**{name: x[: rows + 1] for name, x in arrays.items()}).call(method)
        gc.collect()
        pool = backend.cupy.get_default_memory_pool() if backend.has_kernels else None
        return sys.getallocatedblocks(), *(
            (pool.used_bytes(), pool.total_bytes()) if pool else (0, 0)
        )

    # Largest first, so that every later result fits in memory that the pool already has.
    blocks, used, total = run(range(9999, 4999, -1))
    later_blocks, later_used, later_total = run(range(4999, -1, -1))
    assert later_blocks - blocks < 5000, "a Python object is kept for each call"
    assert later_used <= used
    assert later_total <= total + 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])
def test_running_out_of_memory(gpu, operator):
    cupy = gpu.cupy
    (problem, method), (other, _) = (several_launches(operator, seed) for seed in (0, 1))
    expected = problem.results(gpu, method)
    placed, out = problem.on(gpu), other.on(gpu).call(method)
    before = download(gpu, out)

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=1)
    # Given `out`, it is the workspace that cannot be had.
    for call in (placed, placed.but(out=out)):
        with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
            call.call(method)
    assert_same_bits(download(gpu, out), before)

    # Given both, a call needs no memory at all.
    workspace = cupy.empty(placed.call("workspace_size"), "u1")
    with cupy.cuda.using_allocator(pool.malloc):
        placed.but(out=out, workspace=workspace).call(method)
    assert_same_bits(download(gpu, out), expected)
    assert_same_bits(download(gpu, placed.call(method)), expected)
