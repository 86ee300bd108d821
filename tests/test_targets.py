"""What the losses on arrays take as targets: box formats, counts, and distributions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from tests import oracles
from tests.arrays import F32, F64
from tests.backends import GPU, NUMPY, only
from tests.checks import assert_close
from tests.losses import BOXES
from tests.problems import BACKWARD, FUSED, VALUE, Problem

TO_CORNERS = {
    "xywh": np.kron([[1, 1], [0, 1]], np.eye(2)),
    "cxcywh": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}
"""A box times this is its corners."""


def arrays(dtype=F32, **lists):
    return {name: np.array(values, dtype) for name, values in lists.items()}


@pytest.mark.parametrize(
    ("loss", "box_format"), list(zip(BOXES, [*TO_CORNERS] * 2, strict=True)), ids=str
)
def test_a_format_gives_the_loss_of_its_corners(backend, loss, box_format):
    matrix, corners = TO_CORNERS[box_format], loss.draw((61, 4), F64, wrt=loss.gradients)
    # In 64ths, so that both forms are exact and some edges coincide.
    sized = {k: (x @ np.linalg.inv(matrix) * 64).round() / 64 for k, x in corners.inputs.items()}
    sized["targets"][0] = sized["boxes"][0] + [0, 1, 0, 0]
    expected = oracles.loss_reference(corners.but(**{k: x @ matrix for k, x in sized.items()}))
    problem = corners.but(**arrays(**sized), box_format=box_format)
    value, *gradients = problem.results(backend, FUSED)
    assert_close(value, expected["value"])
    for name, gradient in zip(loss.gradients, gradients, strict=True):
        assert_close(gradient, expected[name] @ matrix.T)


@only(NUMPY, GPU)
@pytest.mark.parametrize("box_format", TO_CORNERS)
def test_a_small_box_far_from_the_origin_keeps_its_digits(backend, box_format):
    inputs = arrays(boxes=[[4096, 4096, 1e-3, 1e-3]], targets=[[4096, 4096, 1e-3, 4e-3]])
    problem = Problem("box_iou_loss", inputs, {"box_format": box_format, "eps": 0})
    assert_allclose(problem.results(backend), [[0.75]], rtol=1e-6)


@pytest.mark.parametrize(
    ("box_format", "bad"), [("xyxy", [0.9, 0.9, 0.1, 0.1]), ("xywh", [0, 0, 1, -1])]
)
def test_an_inverted_target_is_a_bad_target(backend, box_format, bad):
    inputs = arrays(boxes=[[0.5, 0.5, 0.2, 0.2]] * 61, targets=[[0, 0, 1, 0]] * 61)
    inputs["targets"][7] = bad
    options = {"box_format": box_format, "wrt": ("boxes", "targets")}
    problem = Problem("generalized_box_iou_loss", inputs, options)
    with pytest.raises(ValueError, match=rf'targets\[7\] is \[.*box_format is "{box_format}"'):
        problem.but(check=True).results(backend)
    for result in problem.results(backend, FUSED) if backend.has_kernels else ():
        assert np.isnan(result[7]).all() and np.isfinite(np.delete(result, 7, 0)).all()
    if backend.name != "emulator":
        for result in problem.but(sample_weight=np.arange(61) != 7, check=True).results(
            backend, FUSED
        ):
            assert np.isfinite(result).all() and not result[7].any()


def test_the_format_is_checked():
    with pytest.raises(ValueError, match=r"box_format must be .* got 'yxyx'"):
        cl.box_iou_loss([0.0, 0, 1, 1], [0.0, 0, 1, 1], box_format="yxyx")


def test_soft_labels_may_be_counts_or_just_below_zero(backend):
    inputs = arrays(logits=[[1, 0, 0]], targets=[[2, -1e-7, 1]])
    value, gradient = Problem("softmax_cross_entropy", inputs, {"check": True}).results(
        backend, FUSED
    )
    assert_allclose(value, [2.65433414], rtol=1e-6)
    assert_allclose(gradient, [[-0.27164935, 0.63582467, -0.36417533]], rtol=2e-6)


def test_a_divergence_takes_counts():
    assert_allclose(cl.kl_div([[-1.0, -2.0]], [[2, 0]]), 2 * np.log(2) + 2)


@pytest.mark.parametrize("loss", [cl.softmax_cross_entropy, cl.kl_div])
@pytest.mark.parametrize("targets", [[[0], [1], [0]], [1.0], 1.0])
def test_a_distribution_never_broadcasts_along_its_classes(loss, targets):
    with pytest.raises(ValueError, match="targets"):
        loss([[5.0, 0], [0, 5], [5, 0]], targets)


@only(NUMPY, GPU)
def test_a_weight_does_not_make_the_steepest_slope_overflow(backend):
    inputs = arrays(probabilities=[np.exp(-87), 1e-30], targets=[1, 1])
    options = {"sample_weight": 10 * np.ones(2, F32), "reduction": "sum"}
    _, gradient = Problem("binary_cross_entropy", inputs, options).results(backend, FUSED)
    assert_allclose(gradient, [-10 * 2.0**109, -1e31], rtol=1e-6)


@only(NUMPY, GPU)
@pytest.mark.parametrize(
    ("name", "targets", "error"),
    [
        ("binary_cross_entropy_with_logits", [[-1.0, -1], [1, 1]], ValueError),
        ("softmax_cross_entropy", [[-1.0, 0], [0, 1]], ValueError),
        ("sparse_softmax_cross_entropy", [-1, 1], IndexError),
    ],
)
def test_an_upstream_of_0_excuses_a_bad_target_only_from_the_gradient(
    backend, name, targets, error
):
    upstream = np.array([[0.0], [2]] if "binary" in name else [0.0, 2])
    inputs = {"logits": np.zeros((2, 2)), "targets": np.array(targets)}
    problem = Problem(name, inputs, {"reduction": "none", "check": True, "grad_output": upstream})
    (gradient,) = problem.results(backend, BACKWARD)
    assert_array_equal(gradient[0], 0)
    assert_allclose(gradient[1, 1], -1)
    for other, method in (
        (problem, VALUE),
        (problem, FUSED),
        (problem.but(grad_output=upstream + 1), BACKWARD),
    ):
        with pytest.raises(error, match=r"\[0"):
            other.results(backend, method)
