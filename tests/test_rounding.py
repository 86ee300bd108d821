"""Results that are right only if two roundings of one number agree, or if large logits cancel.

A GPU's compiler fuses a product into the sum after it, so that ``x * scale - top`` is not 0 where
``top`` is the rounded ``x * scale``. These tests run on the emulator that does the same.
"""

from functools import partial

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from tests.arrays import F32, F64
from tests.backends import FUSING, GPU, NUMPY, only
from tests.losses import BOXES, COSINE, LOSSES, SOFTMAX_KL
from tests.operators import TRIPLET
from tests.problems import FUSED
from tests.test_extremes import run

pytestmark = only(NUMPY, FUSING, GPU)
BOTH = {"wrt": ("logits", "teacher_logits")}
RESIDUALS = [LOSSES[name] for name in ("mse_loss", "huber_loss", "log_cosh_loss")]
DIVERGENCES = {
    "forward": ("softmax_kl_div", {}),
    "reverse": ("softmax_kl_div", {"reverse": True}),
    "jensen-shannon": ("softmax_js_div", {}),
}


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_row_that_is_masked_throughout_is_uniform(backend, softcap):
    logits = np.array([[-1e9], [np.finfo(F32).min], [-1234.5], [3e37]]).repeat(4, 1)
    arguments, options = (logits, [0, 1, 2, 3]), {"temperature": 0.07, "softcap": softcap}
    errors = (0.25 - np.eye(4)) / 0.07 * (softcap is None)
    value, gradient = run(backend, "sparse_softmax_cross_entropy", *arguments, **options)
    assert_allclose(value, np.log(4), rtol=2e-6)
    assert_allclose(gradient, errors, rtol=2e-6, atol=1e-30)
    log_prob, entropy, gradient = run(backend, "log_prob_and_entropy", *arguments, **options)
    assert_allclose([-log_prob, entropy], np.log(4), rtol=2e-6)
    assert_allclose(gradient, -errors, rtol=2e-6, atol=1e-30)


def test_a_confident_row_under_a_temperature(backend):
    arguments, miss = ([[30.1, 0, 0, 0]] * 4, [0] * 4), 3 * np.exp(-float(np.float32(30.1)) / 0.7)
    value, gradient = run(backend, "sparse_softmax_cross_entropy", *arguments, temperature=0.7)
    assert_allclose(value, miss, rtol=1e-5)
    assert_allclose(gradient[0], np.array([-3, 1, 1, 1]) * miss / 3 / 0.7, rtol=1e-5)
    log_prob, _, _ = run(backend, "log_prob_and_entropy", *arguments, temperature=0.7)
    assert_allclose(log_prob, -miss, rtol=1e-5)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_equal_logits_are_exactly_0_apart(backend, divergence):
    name, options = DIVERGENCES[divergence]
    logits = SOFTMAX_KL.draw((8, 300)).first * np.geomspace(0.1, 1e4, 8)[:, None]
    for result in run(backend, name, logits, logits, temperature=0.7, **options, **BOTH):
        assert_array_equal(result, 0)


@pytest.mark.parametrize("p", [2.0, 3.0, 1.5, 7.0])
def test_a_negative_that_equals_the_positive_does_not_move_the_anchor(backend, p):
    problem = TRIPLET.draw((16, 24), p=p, margin=0.0, reduction="none")
    tied = problem.but(negative=problem.inputs["positive"])
    value, by_anchor, by_positive, by_negative = tied.results(backend, FUSED)
    assert not value.any() and not by_anchor.any()
    assert by_positive.any(1).all()
    assert_array_equal(by_positive, -by_negative)


@pytest.mark.parametrize("loss", [*RESIDUALS, *BOXES[:3], COSINE], ids=str)
def test_a_perfect_prediction_costs_exactly_0(backend, loss):
    problem = loss.draw((16, 24), reduction="none", **({"eps": 0} if loss in BOXES else {}))
    perfect = {loss.inputs[1]: problem.first} | ({"signs": np.ones(16)} if loss is COSINE else {})
    assert not problem.but(**perfect).results(backend, FUSED)[0].any()


def _log_softmax(row, temperature):
    total = mpmath.log(mpmath.fsum(mpmath.exp(x / temperature) for x in row))
    return [x / temperature - total for x in row]


def _kl(student, teacher):
    return mpmath.fsum(mpmath.exp(t) * (t - s) for s, t in zip(student, teacher, strict=True))


def _jensen_shannon(student, teacher, beta=0.5):
    pairs = zip(student, teacher, strict=True)
    rest = 1 - mpmath.mpf(beta)
    mixture = [mpmath.log(rest * mpmath.exp(s) + beta * mpmath.exp(t)) for s, t in pairs]
    return rest * _kl(mixture, student) + beta * _kl(mixture, teacher)


def _exactly(formula, temperature, *rows):
    """Return a function of the rows' log-softmaxes, and its gradient by each row."""
    length, logits = len(rows[0]), [mpmath.mpf(float(x)) for x in np.concatenate(rows)]

    def of_logits(*flat):
        own = (flat[start : start + length] for start in range(0, len(flat), length))
        return formula(*(_log_softmax(row, temperature) for row in own))

    with mpmath.workprec(200):
        orders = np.eye(len(logits), dtype=int).tolist()
        slopes = np.array([mpmath.diff(of_logits, logits, order) for order in orders], float)
        return float(of_logits(*logits)), *slopes.reshape(-1, length)


def _assert_rows_close(results, expected, floors=(0, 0, 0)):
    """Each row has its own norm, so that a small gradient cannot hide behind a large one."""
    for result, wanted, floor in zip(results, zip(*expected, strict=True), floors, strict=False):
        errors, wanted = (np.reshape(x, (len(result), -1)) for x in (result - wanted, wanted))
        allowed = 4e-6 * (np.linalg.norm(wanted, axis=1) + floor)
        assert (np.linalg.norm(errors, axis=1) <= allowed).all(), (result, wanted)


# All rows but the last teacher are confident. Only the first pair agree on the top class.
STUDENTS = np.array(
    [[1000.3, 985.8, -700.1, 20], [1000.3, 985.8, -700.1, 20], [-300.7, 1200.9, 40, 1188.2]], F32
)
TEACHERS = np.array(
    [[-87.6, -100.1, -900, -400], [-650.2, 810.4, 797.3, -1000], [900.1, -1100, 886.6, 899.5]], F32
)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_divergences_of_logits_of_size_1000(backend, divergence, temperature):
    name, options = DIVERGENCES[divergence]
    formulas = {
        "forward": _kl,
        "reverse": lambda s, t: _kl(t, s),
        "jensen-shannon": _jensen_shannon,
    }
    pairs = zip(STUDENTS, TEACHERS, strict=True)
    expected = [_exactly(formulas[divergence], temperature, *pair) for pair in pairs]
    results = run(backend, name, STUDENTS, TEACHERS, temperature=temperature, **options, **BOTH)
    floors = [0, 0, 0]
    if divergence == "jensen-shannon":
        # With no class in common, every ratio to the mixture is 2. The gradient is then what
        # rounding leaves of terms as large as the probabilities beside the top one.
        floors[1:] = (
            1 - softmax(x.astype(float) / temperature, 1).max(1) for x in (STUDENTS, TEACHERS)
        )
    _assert_rows_close(results, expected, floors)


@pytest.mark.parametrize("beta", [0.5, 0.1, 0.8])
def test_jensen_shannon_keeps_its_digits_as_the_distributions_close(backend, beta):
    """The top logits are equal, so that the leads of the other classes are exact."""
    students = np.array([[0, -0.25, -1, -0.5]] * 5, F32)
    teachers = students + np.array([0, -1, 1, -0.5], F32) / np.float32(
        [[2], [8], [16], [64], [256]]
    )
    formula = partial(_jensen_shannon, beta=beta)
    expected = [_exactly(formula, 1, *pair) for pair in zip(students, teachers, strict=True)]
    results = run(backend, "softmax_js_div", students, teachers, beta=beta, **BOTH)
    _assert_rows_close(results, expected)


def test_a_capped_logit_does_not_depend_on_its_neighbours(backend):
    """Logits far beyond the cap make their whole pack take another formula."""
    logits = np.tile(np.linspace(-2.9, 2.9, 24, dtype=F32), (3, 1))
    logits[1, ::8], logits[2, ::5] = -np.inf, [-9, 3.1, 5, -3.01, 30]
    capped = np.where(np.isinf(logits), logits, 2 * np.tanh(logits.astype(float) / 2))
    errors = softmax(capped, 1) - np.eye(24)[[23, 23, 23]]
    gradients = errors / np.cosh(logits.astype(float) / 2) ** 2
    value, gradient = run(backend, "sparse_softmax_cross_entropy", logits, [23] * 3, softcap=2.0)
    assert_allclose(value, -np.log1p(errors[:, 23]), rtol=2e-6)
    assert_allclose(gradient, gradients, rtol=4e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (F64, 1e-12)], ids=str)
@pytest.mark.parametrize("power", [1.0, 1.001, 1.5, 2.0])
def test_tweedie_from_a_perfect_fit_to_far_off(backend, power, dtype, tolerance):
    def deviance(x, y):
        a, b = (k - mpmath.mpf(power) + mpmath.mpf("1e-25") for k in (2, 1))
        return 2 * (y**a / (a * b) - y * mpmath.exp(b * x) / b + mpmath.exp(a * x) / a)

    sizes = np.geomspace(1e-9, 40, 25)
    targets = np.array([1.0, 0.0 if power < 2 else 1.0], dtype)
    for x in (np.r_[sizes, -sizes], sizes[:-1], *[np.array([-400.0, 400])] * (dtype == F64)):
        x = np.repeat(x.astype(dtype)[:, None], 2, 1)
        with mpmath.workprec(400):
            wanted = np.frompyfunc(lambda *z: deviance(*map(mpmath.mpf, z)), 2, 1)(x, targets)
        value, _ = run(backend, "tweedie_loss", x, targets, power=power, dtype=dtype)
        assert_allclose(value, wanted.astype(float), rtol=tolerance)


def test_cross_entropy_and_entropy_of_logits_of_size_1000(backend):
    labels, options = np.array([0, 1, 1]), {"temperature": 0.7}
    pairs = list(zip(STUDENTS, labels, strict=True))
    expected = [_exactly(lambda x, y=label: -x[y], 0.7, row) for row, label in pairs]
    results = run(backend, "sparse_softmax_cross_entropy", STUDENTS, labels, **options)
    _assert_rows_close(results, expected)

    expected = [_exactly(lambda x: -_kl([0] * 4, x), 0.7, row) for row in STUDENTS]
    _, *results = run(
        backend, "log_prob_and_entropy", STUDENTS, labels, grad_output=(0.0, 1.0), **options
    )
    _assert_rows_close(results, expected)
