"""Inputs on which the same losses have gone wrong elsewhere. The answers are from mpmath.

They test the maths of each loss, so the emulator runs them with a GPU's roundings.
"""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import oracles
from tests.arrays import F16, F32, F64
from tests.backends import BACKENDS, FUSING, GPU, NUMPY, only
from tests.losses import ELEMENTWISE, LOSSES
from tests.problems import FUSED, Problem

INF = np.inf


@pytest.fixture(params=[NUMPY, FUSING, GPU])
def backend(request):
    return BACKENDS[request.param]()


def run(backend, name, *inputs, dtype=F32, **options):
    """Return the unreduced loss and its gradients. Lists of floats become arrays of `dtype`."""
    arrays = [np.asarray(x) for x in inputs]
    arrays = [x.astype(dtype) if x.dtype == F64 else x for x in arrays]
    options = options if name == "log_prob_and_entropy" else {"reduction": "none"} | options
    problem = Problem(name, dict(enumerate(arrays)), options)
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


@only(FUSING)
def test_probabilities_that_do_not_quite_sum_to_1_add_no_gradient(backend):
    """It is exact here, where the logarithm of 1/2 is. A GPU does not promise that."""
    logits = np.random.default_rng(0).standard_normal((64, 24))
    logits[:, ::2] -= 1000
    assert not run(backend, "softmax_js_div", logits, logits[:, ::-1].copy())[1].any()


@pytest.mark.parametrize(
    ("student", "teacher"),
    # The second is 4e-9. An exp2 that is one ulp off in the top column adds 4e-16 to it.
    [([0.5, 0.25, -1], [0.5, 0.25 + 2**-10, -1]), ([20.0, 0, 1], [20.0, 2, -1])],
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
    assert_allclose(np.array(gradients)[:, 1], [np.array([-1, -2]) / 5**0.5, [0, 0]], rtol=2e-6)


def test_a_box_with_no_area(backend):
    point, target = [[1, 0.5, 1, 0.5]], [[0.0, 0, 4, 2]]
    value, gradient = run(backend, "distance_box_iou_loss", point, target)
    assert_allclose(value, [1.0625], rtol=2e-6)
    assert_allclose(gradient, [[-0.05, -0.025, -0.05, -0.025]], rtol=2e-6)
    for kind in ("", "generalized_", "distance_", "complete_"):
        for other, eps in ((target, 1e-7), (point, 1e-7), (point, 0)):
            results = run(backend, f"{kind}box_iou_loss", point, other, eps=eps)
            assert all(np.isfinite(x).all() for x in results)


@pytest.mark.parametrize("side", [1e-20, 1e-30])
def test_the_aspect_of_a_tiny_box_has_a_finite_gradient(backend, side):
    boxes = [[0, 0, side, 2 * side]], [[-1.0, -1, 2, 1]]
    _, expected = run(BACKENDS["numpy"](), "complete_box_iou_loss", *boxes, dtype=F64)
    assert np.abs(expected).min() > 1e-3 / side
    assert_allclose(run(backend, "complete_box_iou_loss", *boxes)[1], expected, rtol=2e-6)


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


E = np.e
REPORTED = {
    "0/0 at the kink": (
        "smooth_l1_loss",
        ([0, 0.25, -3], [0.0] * 3),
        {"beta": 0},
        [0, 0.25, 3],
        [0, 1, -1],
    ),
    "cosh overflows": (
        "log_cosh_loss",
        ([250.0, -1000], [0.0, 0]),
        {},
        [249.306853, 999.306853],
        [1, -1],
    ),
    "Poisson's end": ("tweedie_loss", ([0.5], [3.0]), {"power": 1}, [0.889116273], [-2.70255746]),
    "next to it": (
        "tweedie_loss",
        ([0.5], [3.0]),
        {"power": 1.000001},
        [0.889115643],
        [-2.70255611],
    ),
    "Gamma's end": ("tweedie_loss", ([0.5], [3.0]), {"power": 2}, [0.441959381], [-1.63918396]),
    "no claims": ("tweedie_loss", ([0, -INF], [0.0, 0]), {}, [4, 0], [2, 0]),
    "no events": (
        "poisson_nll_loss",
        ([-INF, 100, INF], [0, 3, 1]),
        {"full": True},
        [0, INF, INF],
        [0, INF, INF],
    ),
    "a rate of 0": ("poisson_nll_loss", ([0.0], [0]), {"log_input": False, "eps": 0}, [0], [1]),
    "a steep slope": ("binary_cross_entropy", ([1e-20], [1]), {}, [46.0517019], [-1e20]),
    "the ends": (
        "binary_cross_entropy",
        ([0.0, 1, 0, 1], [0, 1, 1, 0]),
        {},
        [0, 0, 100, 100],
        [1, -1, -1e12, 1e12],
    ),
    "0 times inf": (
        "kl_div",
        ([[-INF, np.log(0.5), np.log(0.5)]], [[0, 0.25, 0.75]]),
        {},
        [0.130812036],
        [[0, -0.25, -0.75]],
    ),
    "the same by element": (
        "kl_div",
        ([-INF, -1], [-INF, 0]),
        {"axis": None, "log_target": True},
        [0, 1],
        [0, -1],
    ),
    "a weight outside the focus": (
        "softmax_focal_loss",
        ([[2.0, 0, 0]], [0]),
        {"weight": np.array([5, 1, 1], F32)},
        [0.0543466544],
        [[-0.133867601, 0.0669338007, 0.0669338007]],
    ),
    "a sure hit and miss": (
        "softmax_focal_loss",
        ([[0, -INF], [0, -200]], [0, 1]),
        {"gamma": 0.5},
        [0, 200],
        [[0, 0], [1, -1]],
    ),
    "a masked soft label": (
        "softmax_cross_entropy",
        ([[0, 0, -INF]], [[0.25, 0.75, 0]]),
        {},
        [np.log(2)],
        [[0.25, -0.25, 0]],
    ),
    "a class masked in both": (
        "softmax_kl_div",
        ([[1, 0, -INF]], [[0, 1, -INF]]),
        {},
        [(E - 1) / (E + 1)],
        [[(E - 1) / (E + 1), (1 - E) / (E + 1), 0]],
    ),
    "in the teacher alone": (
        "softmax_kl_div",
        ([[0.0, 0]], [[0, -INF]]),
        {},
        [np.log(2)],
        [[-0.5, 0.5]],
    ),
    "in the student alone": ("softmax_kl_div", ([[0, -INF]], [[0.0, 0]]), {}, [INF], [[0.5, -0.5]]),
    "beside the label": ("nll_loss", ([[-INF, -1, np.nan]], [1]), {}, [1], [[0, -1, 0]]),
    "a huge residual": ("huber_loss", ([1e30, -INF], [0.0, 0]), {}, [1e30, INF], [1, -1]),
    "a huge square": ("gaussian_nll_loss", ([1e25], [0.0], [1e20]), {}, [5e29], [1e5]),
    "a free side": ("quantile_loss", ([-INF, INF], [0.0, 0]), {"quantile": 0}, [0, INF], [0, 1]),
    "sure scores": (
        "soft_margin_loss",
        ([INF, 200, -INF], [1, -1, 1]),
        {},
        [0, 200, INF],
        [0, 1, -1],
    ),
}


@pytest.mark.parametrize("case", REPORTED)
def test_the_formula_or_its_limit(backend, case):
    name, inputs, options, *expected = REPORTED[case]
    for result, wanted in zip(run(backend, name, *inputs, **options), expected, strict=True):
        assert_allclose(result, wanted, rtol=2e-6, atol=1e-30)


def test_the_slope_at_a_probability_of_0_is_finite_in_float16(backend):
    _, gradient = run(backend, "binary_cross_entropy", [0.0, 1], [1, 0], dtype=F16)
    assert_array_equal(gradient, [-65504, 65504])


def test_a_soft_cap_leaves_a_masked_class_masked(backend):
    for z_loss, expected in ((0, 1.00222509), (0.1, 1.06752303)):
        value, gradient = run(
            backend,
            "sparse_softmax_cross_entropy",
            [[-3, -4, -6, -INF]],
            [0],
            softcap=2,
            z_loss=z_loss,
        )
        assert_allclose(value, [expected], rtol=2e-6)
        assert gradient[0, 3] == 0 and np.isfinite(gradient).all()


def _tweedie(x, y, power=1.25):
    a, b = 2 - power, 1 - power
    return 2 * (y**a / (a * b) - y * mpmath.exp(b * x) / b + mpmath.exp(a * x) / a)


SMALL = [3e-15, -1e-9, 2e-5, -1e-3, 0.05, -0.45, 0.55, 0.79, -0.81, 3, -25]
POINTWISE = {
    "log_cosh_loss": (lambda x, t: mpmath.log(mpmath.cosh(x - t)), SMALL, 0, {}),
    "tweedie_loss": (_tweedie, SMALL, 1, {"power": 1.25}),
    "soft_margin_loss": (
        lambda x, t: mpmath.log1p(mpmath.exp(-x * t)),
        [-30, -1e-6, 0.5, 12, 30],
        1,
        {},
    ),
    "binary_cross_entropy": (
        lambda p, t: -mpmath.log(1 - p),
        [1e-30, 1e-8, 1e-3, 0.49, 0.51, 1 - 2**-20],
        0,
        {},
    ),
}


@pytest.mark.parametrize("name", POINTWISE)
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 5e-6), (F64, 2e-14)], ids=["f32", "f64"])
def test_small_values_keep_their_relative_accuracy(backend, name, dtype, tolerance):
    formula, points, target, options = POINTWISE[name]
    points = np.array(points, dtype)
    expected, slopes = oracles.exact(lambda x: formula(x, mpmath.mpf(target)), points)
    value, gradient = run(
        backend, name, points, np.full_like(points, target), dtype=dtype, **options
    )
    assert_allclose(value, expected, rtol=tolerance)
    # Tweedie's is a difference of two terms near 1.
    assert_allclose(gradient, slopes, rtol=tolerance, atol=tolerance * (name == "tweedie_loss"))


def _kl(x, y):
    return sum(q * mpmath.log(q / p) for p, q in zip(softmax(x), softmax(y), strict=True))


@pytest.mark.parametrize(
    ("name", "formula", "inputs"),
    [
        ("softmax_kl_div", _kl, ([0.5, 0.25, -1], [0.5, 0.25 + 2**-10, -1])),
        ("softmax_kl_div", _kl, ([30.0, 0, 1], [30.0, 2, -1])),
        (
            "softmax_cross_entropy",
            lambda x, t: -mpmath.log(softmax(x)[0]),
            ([30.0, 0, 1], [1.0, 0, 0]),
        ),
    ],
)
def test_a_small_loss_of_a_row_keeps_its_digits(backend, name, formula, inputs):
    value, _ = run(backend, name, *([row] for row in inputs))
    assert_allclose(value, [exactly(formula, *inputs)], rtol=1e-3)


def test_a_confident_policy_with_a_masked_action(backend):
    logits = [30.0, 0, 1]
    log_prob, entropy, gradient = run(backend, "log_prob_and_entropy", [[*logits, -INF]], [0])
    assert_allclose(log_prob, [exactly(lambda x: mpmath.log(softmax(x)[0]), logits)], rtol=1e-5)
    assert_allclose(
        entropy, [exactly(lambda x: -sum(p * mpmath.log(p) for p in softmax(x)), logits)], rtol=1e-5
    )
    assert gradient[0, 3] == 0 and np.isfinite(gradient).all()


@pytest.mark.parametrize("shapes", [((3, 1), (3,)), ((3,), (3, 1))])
@pytest.mark.parametrize("loss", ELEMENTWISE, ids=str)
def test_a_column_against_a_row_is_refused(loss, shapes):
    second = loss.inputs[1]
    with pytest.raises(ValueError, match=f"{second} must"):
        loss.draw(shapes[0]).but(**{second: np.ones(shapes[1])}).call()


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("margin_ranking_loss", "signs", 0),
        ("hinge_loss", "signs", 2),
        ("hinge_embedding_loss", "signs", 0),
        ("soft_margin_loss", "signs", 0.5),
        ("poisson_nll_loss", "targets", -1),
        ("tweedie_loss", "targets", -1e-3),
        ("gaussian_nll_loss", "variance", -1),
        ("binary_cross_entropy", "probabilities", 1.5),
        ("kl_div", "targets", -0.5),
        ("softmax_cross_entropy", "targets", -1),
        ("multilabel_margin_loss", "labels", -2),
    ],
)
def test_a_value_outside_its_domain_spoils_its_own_sample_or_is_refused(
    backend, name, argument, value
):
    problem = LOSSES[name].draw((37, 24), reduction="none")
    problem.inputs[argument][2] = value
    with pytest.raises((ValueError, IndexError), match=rf"{argument}\[2, 0\] is"):
        problem.but(check=True).results(backend)
    for result in problem.results(backend, FUSED) if backend.has_kernels else ():
        assert np.isnan(result[2]).all() and np.isfinite(np.delete(result, 2, 0)).all()
