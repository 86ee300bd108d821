"""`getitem_backward` of narrow rows: sums in fixed point on the GPU, and by ranges on the CPU."""

import math

import numpy as np
import pytest

import cupyloss as cl
from cupyloss._core import blocks
from tests.arrays import F32, F64
from tests.backends import EMULATOR, GPU, NUMPY, only
from tests.cases import SMALL, indices
from tests.checks import assert_same_bits, verify
from tests.operators import Random, draw_getitem

INF, NAN = np.inf, np.nan
ENTRIES = 40_000
each_table = pytest.mark.parametrize(("keys", "strategy"), [(700, "table"), (9000, "dealt")])
each_real = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def scatter(backend, values, index, keys, strategy):
    with backend.shrunk(SMALL) as device:
        arguments = device.asarray(values), (keys,), device.asarray(index)
        assert not device.has_kernels or strategy in repr(cl.getitem_backward.explain(*arguments))
        return device.asnumpy(cl.getitem_backward(*arguments))


def exact_sums(values, index, keys):
    order = np.argsort(index, kind="stable")
    runs = np.split(values[order].astype(F64), np.searchsorted(index[order], range(1, keys)))
    return np.array([math.fsum(run) for run in runs])


def among_ones(cells, dtype, keys):
    """Spread the terms of the first cells over entries whose others are ones, on the other keys."""
    values, index = np.ones(ENTRIES, dtype), indices(keys, ENTRIES, low=len(cells))
    places = iter(np.random.default_rng(0).permutation(ENTRIES))
    for key, terms in enumerate(cells):
        for term, place in zip(terms, places, strict=False):
            values[place], index[place] = term, key
    return values, index


@each_table
@each_real
def test_each_cell_has_its_own_scale(backend, dtype, keys, strategy):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    scales = np.ldexp(1.0, rng.integers(info.minexp + 1, info.maxexp - 10, keys))
    index = indices(keys, ENTRIES)
    values = (scales[index] * rng.uniform(1, 2, ENTRIES) * (-1) ** index).astype(dtype)
    result = scatter(backend, values, index, keys, strategy)
    roundings = 2 if backend.has_kernels or dtype == F32 else 8
    np.testing.assert_allclose(result, exact_sums(values, index, keys), rtol=roundings * info.eps)


@only(EMULATOR, GPU)
@each_table
@each_real
def test_small_terms_count_beside_a_large_one(backend, dtype, keys, strategy):
    """A running sum would not move from 1."""
    eps = np.finfo(dtype).eps
    values, index = among_ones([[1] + [eps / 64] * 32_000], dtype, keys)
    result = scatter(backend, values, index, keys, strategy)
    np.testing.assert_allclose(result[0], 1 + 500 * eps, rtol=eps)


@each_table
@each_real
def test_infinities_and_nan_give_what_a_float_sum_gives(backend, dtype, keys, strategy):
    largest = np.finfo(dtype).max
    cells = {
        (INF, 1, -largest): INF,
        (-INF, -INF, 3): -INF,
        (INF, -INF): NAN,
        (NAN, 1): NAN,
        (-NAN, INF): NAN,
        (largest, largest): INF,
        (-largest,): -largest,
        (0.1, -0.1): 0,
        (-0.0,): 0,
        (): 0,
    }
    values, index = among_ones(cells, dtype, keys)
    result = scatter(backend, values, index, keys, strategy)
    np.testing.assert_array_equal(result[: len(cells)], list(cells.values()))
    assert not np.signbit(result[result == 0]).any()
    np.testing.assert_array_equal(
        result[len(cells) :], np.bincount(index, None, keys)[len(cells) :]
    )


@each_real
def test_a_bucket_keeps_denormal_terms_and_what_cancellation_leaves(backend, dtype):
    info = np.finfo(dtype)
    cells = [[info.smallest_normal / 4] * 12, [2**20, 1 + 2**-16, -(2**20)]]
    result = scatter(backend, *among_ones(cells, dtype, 9000), 9000, "dealt")
    assert result[:2].tolist() == [3 * info.smallest_normal, 1 + 2**-16]


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [3, 16_000, 3_000_000])
def test_a_hundred_million_terms_in_one_cell(gpu, keys):
    """It takes a whole GPU for a bucket's runs to fill several windows, or its parts to be many."""
    count, cupy = 100_000_000, gpu.cupy
    index = cupy.arange(count, dtype=np.int32)
    index = cupy.where(index % 50, keys - 1, index // 50 % keys)
    result = cl.getitem_backward(cupy.asarray(0.1, F32), (keys,), index)
    expected = np.bincount(index.get()) * float(F32.type(0.1))
    np.testing.assert_allclose(result.get()[: len(expected)], expected, rtol=3e-7)
    assert_same_bits(
        cl.getitem_backward(cupy.asarray(0.1, F32), (keys,), index).get(), result.get()
    )


@pytest.mark.parametrize(("keys", "entries"), [(300_000, 20_000), (9000, 40_000), (700, 40_000)])
def test_accumulate_rounds_each_cell_once(backend, keys, entries):
    """Added one by one, no term would move its cell."""
    index = np.repeat(indices(keys // 2, entries // 4) * 2, 4)
    index = np.random.default_rng(0).permutation(index)
    before = np.resize(np.array([2**24, -0.0], F32), keys)
    with backend.shrunk(SMALL) as device:
        out, values = device.asarray(before), device.asarray(np.full(entries, 0.5, F32))
        cl.getitem_backward(values, keys, device.asarray(index), out=out, accumulate=True)
        result = device.asnumpy(out)
    assert_same_bits(result[::2], (2**24 + np.bincount(index, None, keys)[::2] / 2).astype(F32))
    assert_same_bits(result[1::2], before[1::2])


@only(NUMPY)
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": True, "out": Random()}], ids=["new", "added"]
)
@pytest.mark.parametrize("row", [(), (3,)], ids=str)
@pytest.mark.parametrize("order", [np.asarray, np.sort], ids=["shuffled", "sorted"])
def test_ranges_with_many_entries_few_and_none(backend, monkeypatch, order, row, options):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 200)
    parts = indices(150, 3000) * 1024, indices(61_000, 2000, low=60_000), indices(200, 900) ** 2
    index = order(np.random.default_rng(0).permutation(np.concatenate(parts)))
    verify(draw_getitem((200_000, *row), index, **options), backend)
