"""Inputs on which the same losses have gone wrong elsewhere. The answers are from mpmath."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.arrays import F16, F32, F64
from tests.problems import FUSED, Problem

INF = np.inf


def run(backend, name, *inputs, dtype=F32, **options):
    """Return the unreduced loss and its gradients. Lists of floats become arrays of `dtype`."""
    arrays = [np.asarray(x) for x in inputs]
    arrays = [x.astype(dtype) if x.dtype == F64 else x for x in arrays]
    problem = Problem(name, dict(enumerate(arrays)), {"reduction": "none"} | options)
    return [x.astype(F64) for x in problem.results(backend, FUSED)]


def exactly(formula, *rows):
    with mpmath.workprec(200):
        return float(formula(*([mpmath.mpf(float(x)) for x in row] for row in rows)))


def softmax(row):
    return [mpmath.exp(x) / mpmath.fsum(map(mpmath.exp, row)) for x in row]


def test_a_mixture_that_underflows(backend):
    for last in ((-130.0, -150.0), (-INF, -INF), (-INF, -200.0)):
        value, gradient = run(backend, "softmax_js_div", [[1, 0, last[0]]], [[0, 1, last[1]]])
        assert_allclose(value, [0.110944072], rtol=2e-6)
        assert_allclose(gradient, [[0.0983059666, -0.0983059666, 0]], rtol=2e-6, atol=1e-30)


def test_distributions_with_no_class_in_common_are_log_2_apart(backend):
    value, gradient = run(backend, "softmax_js_div", [[0, -INF]], [[-INF, 0]])
    assert_allclose(value, [np.log(2)], rtol=2e-6)
    assert_allclose(gradient, [[0, 0]], atol=1e-7)


@pytest.mark.parametrize(
    ("student", "teacher"),
    [([0.5, 0.25, -1], [0.5, 0.25 + 2**-10, -1]), ([30.0, 0, 1], [30.0, 2, -1])],
    ids=["close", "confident"],
)
def test_a_small_divergence_keeps_its_digits(backend, student, teacher):
    def divergence(x, y):
        pairs = zip(softmax(x), softmax(y), strict=True)
        return sum(r * mpmath.log(2 * r / (p + q)) for p, q in pairs for r in (p, q)) / 2

    value, _ = run(backend, "softmax_js_div", [student], [teacher])
    assert_allclose(value, [exactly(divergence, student, teacher)], rtol=1e-3)


def test_embeddings_whose_squares_underflow_in_16_bits(backend):
    first, second = np.array([[3, 4]]) / 2**14, np.array([[4, 3]]) / 2**14
    value, gradient, _ = run(backend, "cosine_embedding_loss", first, second, [1], dtype=F16)
    assert_allclose(value, [0.04], rtol=2**-10)
    assert_allclose(gradient, [[-734.0032, 550.5024]], rtol=2**-10)


@pytest.mark.parametrize("scales", [(1e-30, 1e-30), (1e30, 1e30), (1e-30, 1e30)])
def test_the_cosine_does_not_depend_on_the_lengths(backend, scales):
    first, second = np.array([[3, 4]]) * scales[0], np.array([[4, 3]]) * scales[1]
    value, gradient, _ = run(backend, "cosine_embedding_loss", first, second, [1])
    assert_allclose(value, [0.04], rtol=1e-5)
    assert_allclose(gradient * scales[0], [[-0.0448, 0.0336]], rtol=1e-5)


def test_nearly_equal_embeddings_and_one_of_zeros(backend):
    first, second = [[3.0, 4.0], [0.0, 0.0]], [[3.0, 4 + 2**-10], [1.0, 2.0]]
    value, *gradients = run(backend, "cosine_embedding_loss", first, second, [1, 1])
    angle = exactly(lambda a, b: mpmath.atan2(*a) - mpmath.atan2(*b), first[0], second[0])
    assert_allclose(value, [angle**2 / 2, 1], rtol=2e-3)
    assert not np.array(gradients)[:, 1].any()


def test_a_box_with_no_area(backend):
    point, target = [[1, 0.5, 1, 0.5]], [[0.0, 0, 4, 2]]
    value, gradient = run(backend, "distance_box_iou_loss", point, target)
    assert_allclose(value, [1.0625], rtol=2e-6)
    assert_allclose(gradient, [[-0.05, -0.025, -0.05, -0.025]], rtol=2e-6)
    for kind in ("", "generalized_", "distance_", "complete_"):
        for other, eps in ((target, 1e-7), (point, 1e-7), (point, 0)):
            results = run(backend, f"{kind}box_iou_loss", point, other, eps=eps)
            assert all(np.isfinite(x).all() for x in results)


def test_nearly_equal_boxes_keep_their_digits(backend):
    box, target = [[0, 0, 100, 50 + 2**-16]], [[0.0, 0, 100, 50]]
    value, _ = run(backend, "generalized_box_iou_loss", box, target, eps=0)
    assert_allclose(value, [2**-16 / (50 + 2**-16)], rtol=2e-6)


def test_background_and_ignored_labels(backend):
    logits, labels = np.array([[0, 0], [-INF, 200], [np.nan, INF]]), [2, 1, -1]
    options = {"ignore_index": -1, "reduction": "mean"}
    value, gradient = run(backend, "sparse_sigmoid_focal_loss", logits, labels, **options)
    assert_allclose(value, 2 * 0.75 * 0.25 * np.log(2) / 4, rtol=2e-6)
    assert_array_equal(gradient[1:], 0)
