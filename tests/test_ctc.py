"""CTC has kernels of its own, so its layouts are tested here beside its maths."""

from itertools import groupby, product

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from tests import oracles
from tests.arrays import BF16, F32, F64, arrange
from tests.backends import GPU, NUMPY, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import functional, torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem


def draw(frames, batch, classes, longest, dtype=F32, layout="", **options):
    """The first sample is as long as can be, and the last has no labels."""
    rng, blank = np.random.default_rng(0), options.get("blank", 0)
    lengths = rng.integers(0, longest + 1, batch)
    lengths[-1:], lengths[:1] = 0, longest
    inputs = {
        "logits": arrange(
            (2 * rng.standard_normal((frames, batch, classes))).astype(dtype), layout
        ),
        "labels": rng.choice(np.delete(np.arange(classes), blank), (batch, longest)),
        "input_lengths": rng.integers(np.minimum(2 * lengths, frames), frames + 1).astype(np.int32),
        "label_lengths": lengths,
    }
    return Problem("ctc_loss", inputs, options)


def verify(problem, backend):
    x = torch().tensor(problem.first.astype(F64), requires_grad=True)
    others = [torch().tensor(array) for array in list(problem.inputs.values())[1:]]
    options = {k: v for k, v in problem.options.items() if k != "grad_output"}
    value = functional().ctc_loss(x.log_softmax(2), *others, **options)
    (value * torch().tensor(problem.options.get("grad_output", 1.0))).sum().backward()
    results = problem.results(backend, FUSED)
    for result, expected in zip(results, (value.detach(), x.grad), strict=True):
        assert_close(result, expected.numpy(), F64 if problem.first.dtype == F64 else F32)
    return results


CASES = {
    "mean": draw(20, 5, 7, 6),
    "many repeats": draw(24, 3, 2, 9, F64, blank=1, reduction="sum"),
    "batch first": draw(
        12, 4, 300, 5, BF16, "fortran", reduction="none", grad_output=np.arange(4.0)
    ),
    "impossible": draw(6, 4, 3, 6, zero_infinity=True),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_pytorchs(backend, case):
    verify(CASES[case], backend)


def test_more_states_than_threads(backend):
    with backend.shrunk({"max_threads": 64, "shared_per_block": 1024}) as small:
        verify(draw(90, 2, 5, 40), small)


@only(NUMPY, GPU)
@pytest.mark.parametrize("shape", [(500, 32, 1024, 100), (3000, 2, 30, 1100), (9, 5000, 4, 3)])
def test_large_batches_have_the_same_bits_on_every_run(backend, shape):
    problem = draw(*shape)
    results = verify(problem, backend)
    assert_same_bits(problem.results(backend, FUSED), results)
    assert_same_bits(problem.results(backend, BACKWARD), results[1:])


def test_it_is_the_sum_over_all_paths(backend):
    logits, labels = np.array([[0, 1, -np.inf], [80, 0, 0], [0, 2, -300], [1, 0, 0]], F32), [1, 2]
    rows = [[mpmath.exp(float(x)) for x in row] for row in logits]
    total = mpmath.fsum(
        mpmath.fprod(row[c] / mpmath.fsum(row) for row, c in zip(rows, path, strict=True))
        for path in product(range(3), repeat=len(rows))
        if [c for c, _ in groupby(path) if c] == labels
    )
    arrays = map(np.asarray, (logits[:, None], [labels], [4], [2]))
    value, gradient = Problem("ctc_loss", dict(enumerate(arrays)), {"reduction": "sum"}).results(
        backend, FUSED
    )
    assert_allclose(value, float(-mpmath.log(total)), rtol=1e-6)
    assert np.isfinite(gradient).all() and gradient[0, 0, 2] == 0


def test_the_gradient_is_that_of_the_value():
    problem = draw(9, 3, 4, 3, F64, sample_weight=[1, 2, 3])
    direction = np.random.default_rng(1).standard_normal(problem.first.shape)
    slope = oracles.directional_derivative(
        lambda x: problem.but(logits=x).call(), problem.first, direction
    )
    assert np.vdot(problem.call(BACKWARD), direction) == pytest.approx(slope, rel=1e-6)


def test_too_few_frames(backend):
    logits = np.array([[0, 1, 0], [1, 0, 0], [0, 2, 0]], F32)[:, None].repeat(4, 1)
    arrays = map(np.asarray, (logits, [[1, 1]] * 4, [3, 2, 0, 0], [2, 2, 1, 0]))
    problem = Problem("ctc_loss", dict(enumerate(arrays)), {"reduction": "none"})
    value, gradient = problem.results(backend, FUSED)
    assert_allclose(value, [1.34243419, np.inf, np.inf, 0], rtol=1e-6)
    assert np.isnan(gradient[:2, 1]).all() and not gradient[2:, 1:].any()
    value, gradient = problem.but(zero_infinity=True).results(backend, FUSED)
    assert_allclose(value, [1.34243419, 0, 0, 0], rtol=1e-6)
    assert not gradient[:, 1:].any()


def test_padding_and_masked_samples_may_hold_anything(backend):
    clean = CASES["mean"].but(sample_weight=np.array([1, 0, 1, 1, 1], F32))
    logits, labels, frames, lengths = (x.copy() for x in clean.inputs.values())
    logits[np.arange(20)[:, None] >= frames], labels[np.arange(6) >= lengths[:, None]] = (
        np.nan,
        -100,
    )
    logits[:, 1], labels[1], frames[1] = np.inf, 99, 1000
    spoiled = clean.but(logits=logits, labels=labels, input_lengths=frames, check=True)
    for result, expected in zip(
        *(x.results(backend, FUSED) for x in (spoiled, clean)), strict=True
    ):
        assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", 7),
        ("labels", 0),
        ("input_lengths", 21),
        ("label_lengths", 7),
        ("label_lengths", -1),
    ],
)
def test_a_bad_label_or_length_spoils_its_own_sample_or_is_refused(backend, name, value):
    problem = draw(20, 5, 7, 6, reduction="none")
    problem.inputs[name][0] = value
    with pytest.raises(IndexError, match=rf"{name}\[0.* is {value}"):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        value, gradient = problem.results(backend, FUSED)
        assert np.isnan(value[0]) and np.isnan(gradient[0, 0]).all()
        assert np.isfinite(value[1:]).all() and np.isfinite(gradient[:, 1:]).all()


def test_labels_may_follow_each_other_in_one_run(backend):
    problem = CASES["mean"]
    labels, lengths = problem.inputs["labels"], problem.inputs["label_lengths"]
    run = labels[np.arange(6) < lengths[:, None]]
    assert_same_bits(
        problem.but(labels=run).results(backend, FUSED), problem.results(backend, FUSED)
    )
    with pytest.raises(IndexError, match="must add up"):
        problem.but(labels=run[1:]).results(backend)


def test_the_gradient_may_overwrite_the_logits(backend):
    placed = CASES["mean"].on(backend)
    placed.but(out=placed.first).call(BACKWARD)
    assert_same_bits([backend.asnumpy(placed.first)], CASES["mean"].results(backend, BACKWARD))


def test_no_samples(backend):
    value, gradient = draw(5, 0, 3, 2).results(backend, FUSED)
    assert np.isnan(value) and gradient.shape == (5, 0, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": np.zeros((20, 7))}, "time, batch, classes"),
        ({"labels": np.ones((4, 6), int)}, "batch, longest"),
        ({"input_lengths": np.ones(5)}, "integer dtype"),
        ({"label_lengths": [1, 2]}, "label_lengths must broadcast"),
        ({"blank": 7}, "blank must be"),
    ],
)
def test_mistakes(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        CASES["mean"].but(**change).call()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_dask_chunks_along_the_batch(reduction):
    array, (logits, labels, *lengths) = (
        library("dask.array"),
        draw(20, 5, 7, 6, F64).inputs.values(),
    )
    chunked = array.from_array(logits, (8, 2, 4)), array.from_array(labels, (3, 2)), *lengths
    expected = cl.ctc_loss.value_and_grad(logits, labels, *lengths, reduction=reduction)
    lazy = (
        *cl.ctc_loss.value_and_grad(*chunked, reduction=reduction),
        cl.ctc_loss(*chunked, reduction=reduction),
    )
    for result, wanted in zip(lazy, (*expected, expected[0]), strict=True):
        assert_close(result.compute()[...], wanted)
