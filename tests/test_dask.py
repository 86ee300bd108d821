"""Calls on Dask arrays, against the same calls on whole arrays."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import cupyloss as cl
from tests.losses import LOSSES
from tests.operators import Random
from tests.optional import library
from tests.problems import FUSED, Problem, map_arrays

dask = library("dask")
da = library("dask.array")

FOCAL, SOFTMAX = cl.sigmoid_focal_loss, cl.sparse_softmax_cross_entropy
LABELS = np.array([2, 0, 3, 1, 2, 4, 1])


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def normal(*shape, dtype=float):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def chunked(array, chunks=2):
    return da.from_array(np.asarray(array), chunks)


def uneven(array):
    """Cut every axis into a chunk of one, an empty one, and the rest."""
    return chunked(array, tuple((1, 0, n - 1) if n > 1 else (n,) for n in array.shape))


def leaves(tree):
    return [x for part in tree for x in leaves(part)] if isinstance(tree, tuple) else [tree]


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("the call was not lazy")


def assert_as_whole(function, *args, **kwargs):
    """Compare the results, and check what the lazy ones say of their shapes, dtypes and chunks."""
    with dask.config.set(scheduler=refuse_to_compute):
        results = leaves(function(*args, **kwargs))
    args, kwargs = dask.compute(args, kwargs)
    for lazy, expected in zip(results, leaves(function(*args, **kwargs)), strict=True):
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        blocks = dask.get(dict(lazy.dask), list(dask.core.flatten(lazy.__dask_keys__())))
        for place, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
            assert block.shape == tuple(c[i] for c, i in zip(lazy.chunks, place, strict=True))
            assert block.dtype == expected.dtype
        tolerance = {8: 1e-12, 4: 1e-5, 2: 0}[expected.itemsize]
        actual = np.asarray(lazy.compute(), float)
        np.testing.assert_allclose(actual, expected.astype(float), tolerance, tolerance)


CALLS = {
    "focal": lambda: (
        FOCAL,
        (uneven(normal(7, 5)), chunked(normal(5) ** 2 % 1, 3)),
        {"gamma": 1.5, "wrt": ("targets", "logits"), "sample_weight": normal(7, 1)},
    ),
    "binary": lambda: (
        cl.binary_cross_entropy_with_logits,
        (chunked(normal(7, 5), 4), normal(7, 5) > 0),
        {"pos_weight": 2.0, "divisor": chunked(LABELS).sum()},
    ),
    "softmax": lambda: (
        SOFTMAX,
        (uneven(normal(5, 7)), chunked(LABELS, 3)),
        {"axis": 0, "weight": chunked(normal(5) ** 2), "ignore_index": 1, "label_smoothing": 0.1},
    ),
    "margin": lambda: (
        cl.multi_margin_loss,
        (chunked(normal(7, 5, dtype="f4"), (3, 5)), LABELS.tolist()),
        {"weight": [1, 2, 3, 4, 5], "sample_weight": uneven(normal(7))},
    ),
    "triplet": lambda: (
        cl.triplet_margin_loss,
        (chunked(normal(3, 1, 4)), normal(3, 5, 4), uneven(normal(1, 5, 4))),
        {"swap": True, "sample_weight": 0.5},
    ),
}


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", CALLS)
def test_every_method(name, reduction):
    loss, inputs, options = CALLS[name]()
    wrt = options.pop("wrt", None)
    options["reduction"] = reduction
    assert_as_whole(loss, *inputs, **options)
    upstream = chunked(normal(*loss(*inputs, **options).shape), 3)
    assert_as_whole(loss.backward, upstream, *inputs, **options, wrt=wrt)
    assert_as_whole(loss.value_and_grad, *inputs, **options, wrt=wrt, grad_output=3.0)


def ragged(array, rng):
    """Cut every axis at random, even one of length 1, with at least one empty chunk."""
    cuts = [np.sort([0, n, cut, cut]) for n in array.shape for cut in [rng.integers(n + 1)]]
    return chunked(array, tuple(tuple(np.diff(c).tolist()) for c in cuts))


def drawn(name):
    """Return a problem in which one axis has length 1, and whose weights broadcast."""
    if name == "dice_loss":
        inputs = {"logits": normal(1, 3, 4), "targets": LABELS[None, :4] % 3}
        options = {"sample_weight": np.array([[0.0, 2]]), "include_background": False}
        return Problem(name, inputs, options)
    if name == "ctc_loss":
        lengths = {"input_lengths": np.array([6, 4]), "label_lengths": np.array([1, 1])}
        inputs = {"logits": normal(6, 2, 4), "labels": np.array([[1], [3]]), **lengths}
        return Problem(name, inputs, {"sample_weight": np.array([2.0])})
    loss = LOSSES[name]
    arrays = {k: Random() for k, values in loss.options.items() if Random() in values}
    return loss.draw((1, 3, 4), np.dtype(float), sample_weight=Random((1, 1)), **arrays)


@pytest.mark.parametrize("name", [*LOSSES, "dice_loss", "ctc_loss"])
def test_every_operand_may_have_empty_and_unequal_chunks(name):
    rng, problem = np.random.default_rng(len(name)), drawn(name)
    inputs, options = map_arrays(lambda x: ragged(x, rng), (problem.inputs, problem.options))
    results = dask.compute(*leaves(Problem(name, inputs, options).call(FUSED)))
    for result, expected in zip(results, leaves(problem.call(FUSED)), strict=True):
        np.testing.assert_allclose(result, expected, 1e-10, 1e-12, strict=True)


def test_all_this_holds_with_query_planning():
    """Dask reads the setting once, when `dask.array` is imported, and then has other arrays."""
    if dask.config.get("array.query-planning", None):
        assert "expr" in da.Array.__module__
        return
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__]
    chosen = ["-m", "not gpu", "-k", "not (-sum or -none or 1MB or refused_by_the_call)"]
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    run = subprocess.run([*command, *chosen], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_grad_and_hessian():
    assert_as_whole(FOCAL.grad_and_hessian, uneven(9 * normal(7)), LABELS > 1, positive=True)
    assert_as_whole(SOFTMAX.grad_and_hessian, chunked(normal(7, 5)), LABELS)


def test_no_axes_besides_the_classes():
    assert_as_whole(FOCAL.value_and_grad, chunked(1.5), 1, reduction="mean")
    assert_as_whole(SOFTMAX.value_and_grad, chunked(normal(5)), 2, ignore_index=0, reduction="mean")


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("function", [SOFTMAX, SOFTMAX.value_and_grad])
def test_a_mean_over_nothing(function, rows):
    logits, labels = chunked(normal(rows, 3)), chunked(np.full(rows, -1))
    assert_as_whole(function, logits, labels, ignore_index=-1, reduction="mean")
    assert_as_whole(function, logits[:0], labels[:0], reduction="mean")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_partial_sums_stay_in_float32(dtype):
    logits, targets = chunked(normal(60, 8, dtype=dtype), (3, 8)), np.full(8, 0.25, dtype)
    wrt = ("logits", "targets")
    assert_as_whole(FOCAL.value_and_grad, logits, targets, reduction="sum", wrt=wrt)
    assert_as_whole(cl.getitem_backward, logits, (2, 8), np.arange(60) % 2)


def largest_task(array):
    """Return the most inputs that a task has, and the most bytes that one returns."""
    sizes = []

    def note(key, result, *_):
        sizes.append(sum(getattr(leaf, "nbytes", 0) for leaf in leaves(result)))

    graph = dict(array.dask)
    with library("dask.callbacks").Callback(posttask=note):
        dask.get(graph, array.__dask_keys__())
    return max(len(dask.core.get_dependencies(graph, key)) for key in graph), max(sizes)


def test_no_task_grows_with_the_data():
    logits, labels = da.ones((256, 32), chunks=8), da.arange(256, chunks=8) % 32
    with dask.config.set({"array.chunk-size": "512B"}):
        value, gradient = SOFTMAX.value_and_grad(logits, labels, ignore_index=0, reduction="mean")
        table = cl.getitem_backward(logits, (32, 32), labels)
    assert gradient.chunks == logits.chunks
    for result in (value, gradient, table):
        inputs, nbytes = largest_task(result)
        assert inputs <= 16
        assert nbytes <= 512 + 8


ROWS, MASK = np.array([[1, -1, 1], [0, 3, 1]]), np.array([True, False, True, True, False])
INDICES = [
    np.s_[...],
    np.s_[1, 2, 3],
    np.s_[::-2, None, 1, 1:],
    np.s_[2:2],
    np.s_[[]],
    np.s_[ROWS],
    np.s_[chunked(ROWS), ::-1],
    np.s_[1:, uneven(ROWS), [0, 0, 5]],
    np.s_[ROWS[:, :1], None, 3:0:-2, chunked(ROWS[0].astype(np.int8))],
    np.s_[0, :, ROWS],
    np.s_[:, MASK],
    np.s_[normal(4, 5) > 0, ::4],
    np.s_[:, True, 1],
    np.s_[:, np.array(2)],
]


@pytest.mark.parametrize("limit", ["200B", "1MB"])
@pytest.mark.parametrize("index", INDICES, ids=map(str, range(len(INDICES))))
def test_getitem_backward(index, limit):
    shape = (4, 5, 6)
    upstream = normal(*np.empty(shape)[dask.compute(index)[0]].shape)
    with dask.config.set({"array.chunk-size": limit}):
        assert_as_whole(cl.getitem_backward, uneven(np.asarray(upstream)), shape, index)
        assert_as_whole(cl.getitem_backward, chunked(np.float32(2)), shape, index)


def test_a_lazy_mask_is_counted_at_once():
    mask = normal(4, 5) > 0
    upstream = normal(int(mask.sum()), 3)
    result = cl.getitem_backward(chunked(upstream), (4, 5, 3), chunked(mask))
    np.testing.assert_array_equal(result.compute(), cl.getitem_backward(upstream, (4, 5, 3), mask))


@pytest.mark.parametrize("shape", [(1,), (7,), (4, 5)])
def test_a_lazy_mask_with_empty_chunks(shape):
    mask = normal(*shape) > -0.5 if shape != (1,) else np.array([True])
    upstream = normal(int(mask.sum()))
    for chunks in ([(n, 0) for n in shape], [(0, 1, 0, n - 1) for n in shape]):
        result = cl.getitem_backward(chunked(upstream), shape, chunked(mask, tuple(chunks)))
        np.testing.assert_array_equal(result.compute(), cl.getitem_backward(upstream, shape, mask))


def test_the_other_byte_order():
    logits, labels = chunked(normal(7, 5, dtype=">f4")), chunked(LABELS.astype(">i4"))
    assert_as_whole(cl.getitem_backward, logits, (5, 5), labels)
    assert_as_whole(SOFTMAX.value_and_grad, logits, labels)


@pytest.mark.parametrize("shape", [(), (7, 5)])
@pytest.mark.parametrize("name", ["sample_weight", "grad_output", "targets", "divisor", "gamma"])
def test_arguments_in_memory_count_as_they_were_at_the_call(name, shape):
    value = np.full(() if name in ("divisor", "gamma") else shape, 0.5)
    arguments = {"targets": 1.0, name: value}
    expected = FOCAL.value_and_grad(normal(7, 5), **arguments)
    lazy = FOCAL.value_and_grad(chunked(normal(7, 5)), **arguments)
    value[...] = 1
    np.testing.assert_allclose(dask.compute(*lazy), expected, 1e-12)


def test_lists_and_indices_count_as_they_were_at_the_call():
    labels, weight, index = LABELS.tolist(), [1.0, 2, 3, 4, 5], LABELS.copy()

    def both(x):
        return SOFTMAX(x, labels, weight=weight), cl.getitem_backward(x, (5, 5), index)

    expected, lazy = both(normal(7, 5)), both(chunked(normal(7, 5)))
    labels[0] = weight[1] = index[0] = 0
    for result, values in zip(lazy, expected, strict=True):
        np.testing.assert_allclose(result.compute(), values, 1e-12)


def test_a_masked_bad_label_in_a_weighted_mean():
    labels, mask = np.where(LABELS == 1, 9, LABELS), LABELS != 1
    options = {"weight": np.arange(1.0, 6), "sample_weight": mask, "reduction": "mean"}
    assert_as_whole(SOFTMAX.value_and_grad, chunked(normal(7, 5)), labels, **options)


X = chunked(normal(7, 5))
UNKNOWN = X.map_blocks(np.copy, chunks=((np.nan,) * 4, X.chunks[1]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: SOFTMAX(X, chunked(LABELS[:3])), ValueError, r"labels must have shape \(7,\)"),
        (lambda: SOFTMAX(X, X[:, 0]), TypeError, "integer dtype"),
        (lambda: SOFTMAX(X, None), TypeError, "labels must be an array"),
        (lambda: SOFTMAX(X, LABELS, reduction="max"), ValueError, "reduction"),
        (lambda: SOFTMAX(X, LABELS, out=np.empty(7)), TypeError, "out must be None"),
        (lambda: SOFTMAX(UNKNOWN, LABELS), ValueError, "compute_chunk_sizes"),
        (lambda: SOFTMAX(normal(7, 5), chunked(LABELS)), TypeError, "labels is a Dask array"),
        (lambda: FOCAL.backward(1, X, X > 0, wrt="targets"), TypeError, "no gradient"),
        (lambda: cl.getitem_backward(X, (3, 5), LABELS), IndexError, "index 3 at position"),
        (lambda: cl.getitem_backward(X, (9, 4), LABELS), ValueError, "must broadcast"),
        (lambda: cl.getitem_backward(X, (9, 5), X[:, 0]), TypeError, "index must hold"),
        (lambda: cl.getitem_backward(X, (7, 5), ..., accumulate=True), TypeError, "accumulate"),
    ],
)
def test_mistakes_are_refused_by_the_call(call, error, words):
    with dask.config.set(scheduler=refuse_to_compute), pytest.raises(error, match=words):
        call()


def test_bad_values_are_refused_when_they_are_computed():
    bad = chunked(LABELS + 1)
    mean = SOFTMAX(X, bad, weight=np.ones(5), reduction="mean")
    for result in (mean, cl.getitem_backward(X, (5, 5), bad)):
        with pytest.raises(IndexError, match="out of range"):
            result.compute()


@pytest.mark.gpu
def test_cupy_chunks(gpu):
    def both(logits, labels):
        options = {"weight": [1.0, 2, 3, 4, 5], "ignore_index": 1, "reduction": "mean"}
        value, gradient = SOFTMAX.value_and_grad(logits, labels, **options)
        with dask.config.set({"array.chunk-size": "60B"}):
            return value, gradient, cl.getitem_backward(gradient, (9, 5), labels)

    def on_gpu(array):
        return da.from_array(gpu.cupy.asarray(array), 4, asarray=False)

    logits = normal(7, 5, dtype="f4")
    results = both(on_gpu(logits), on_gpu(LABELS))
    for lazy, expected in zip(results, both(logits, LABELS), strict=True):
        result = lazy.compute()
        assert type(lazy._meta) is type(result) is gpu.array_type
        np.testing.assert_allclose(result.get(), expected, rtol=1e-5, atol=1e-7)
    with pytest.raises(TypeError, match="targets is on the host"):
        FOCAL(on_gpu(logits), chunked(logits))
