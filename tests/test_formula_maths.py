"""The values and derivatives of formulas, against PyTorch's autograd and against mpmath.

A kernel takes seconds to build, so one loss holds many formulas, and an input picks one for each
sample. All the others are then branches that are not taken, and many of those are NaN.
"""

import random
from functools import partial
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import cupyloss as cl
from cupyloss._formula.functions import OF_NUMBERS
from tests.arrays import BF16, F16, F32, F64
from tests.backends import EMULATOR, FUSING, GPU, NUMPY, only
from tests.cases import SMALL
from tests.checks import assert_close, assert_same_bits, download
from tests.optional import library

OURS = SimpleNamespace(
    **{name: getattr(np, name, None) or getattr(special, name) for name in OF_NUMBERS},
    **{name: getattr(np, name) for name in ("where", "clip", "sum", "mean", "amax", "amin")},
    logsumexp=cl.logsumexp,
    stop_gradient=cl.stop_gradient,
    at=lambda row, labels: row[labels],
)
THEIRS = SimpleNamespace(
    **{name: getattr(torch.special, name, getattr(torch, name, None)) for name in OF_NUMBERS}
    | {name: partial(getattr(torch, name), dim=-1, keepdim=True) for name in ("sum", "mean")}
    | {name: partial(getattr(torch, name), dim=-1, keepdim=True) for name in ("amax", "amin")}
    | {
        "logsumexp": partial(torch.logsumexp, dim=-1, keepdim=True),
        "at": lambda row, labels: row.gather(-1, labels[..., None]),
        "where": torch.where,
        "clip": torch.clip,
        "stop_gradient": torch.detach,
        "power": torch.pow,
        "equal": torch.eq,
        "fabs": torch.abs,
        "rint": torch.round,
        "radians": torch.deg2rad,
        "degrees": torch.rad2deg,
        "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
        "log_expit": torch.nn.functional.logsigmoid,
        "heaviside": lambda x, at_0: torch.where(x == 0, at_0, x > 0),
        "floor_divide": lambda a, b: (a / b).floor(),
    }
)


def picked(formulas, which, *arguments):
    result = formulas[0](OURS, *arguments)
    for number, formula in enumerate(formulas[1:], 1):
        result = np.where(which == number, formula(OURS, *arguments), result)
    return result


def elementwise(formulas):
    return cl.elementwise_loss(lambda x, t, which: picked(formulas, which, x, t))


def by_rows(formulas):
    return cl.row_loss(lambda x, t, which, labels: picked(formulas, which[labels], x, t, labels))


def autograd(formula, x, t, *labels):
    """The losses and both gradients, and for an elementwise loss the Hessian."""
    x, t = (torch.tensor(a.astype(F64), requires_grad=True) for a in (x, t))
    losses = formula(THEIRS, x, t, *map(torch.tensor, labels))
    results = [losses[..., 0] if labels else losses, *slopes(losses, x, t)]
    results += [] if labels else slopes(results[1], x)
    return [result.double().numpy(force=True) for result in results]


def slopes(values, *inputs):
    if not values.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(values.sum(), inputs, create_graph=True, materialize_grads=True)


def run(loss, backend, *arrays):
    """The same of ours."""
    own = list(map(backend.asarray, arrays))
    results = [loss.value_and_grad(*own, reduction="none", wrt=("x", "t"))]
    results += [loss.grad_and_hessian(*own)[1]] if loss.grad_and_hessian else []
    return download(backend, tuple(results))


def numbers_of(formulas, dtype, *shape):
    return np.arange(len(formulas), dtype=dtype).reshape(-1, *[1] * len(shape)) * np.ones(
        shape, dtype
    )


DOMAINS = {
    **dict.fromkeys(("sqrt", "log", "log2", "log10", "power", "float_power"), (0.1, 9)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "log1p"), (-0.9, 0.9)),
    "logit": (0.01, 0.99),
    "arccosh": (1.1, 9),
    "tan": (-1.4, 1.4),
    "gammaln": (-3, 9),
}


def _function(name, m, x, t):
    arguments = (x, t)[: getattr(OURS, name).nin]
    return getattr(m, name)(*arguments) * 1.0


FUNCTIONS = [partial(_function, name) for name in OF_NUMBERS]
EVERY_FUNCTION = elementwise(FUNCTIONS)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_every_function_and_its_derivatives(backend, dtype):
    rng = np.random.default_rng(0)
    x = np.array([rng.uniform(*DOMAINS.get(name, (-4, 4)), 40) for name in OF_NUMBERS], dtype)
    t = rng.uniform(0.3, 3, x.shape).astype(dtype)
    results = run(EVERY_FUNCTION, backend, x, t, numbers_of(FUNCTIONS, dtype, 40))
    for i, name in enumerate(OF_NUMBERS):
        # PyTorch's trigamma has eight digits.
        error = 2e-5 if dtype == F32 else 1e-7 if name == "gammaln" else 1e-12
        for actual, expected in zip(results, autograd(FUNCTIONS[i], x[i], t[i]), strict=True):
            assert_allclose(actual[i], expected, error, error / 10, err_msg=name)


def _softplus(x):
    return mpmath.log1p(mpmath.exp(x))


def _log_ndtr(x):
    return mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x))


WIDE = [-80, -30, -12, -4.5, -3.9, -0.01, 0, 1e-6, 2, 12, 30, 80]
POSITIVE = [1e-9, 0.5, 1, 1.02, 1.98, 2, 2.9, 3, 4, 9, 1e4, 1e20]
TAILS = [
    (lambda m, x, t: m.logaddexp(0, x), _softplus, WIDE),
    (lambda m, x, t: m.logaddexp(x, t) - x, lambda x: _softplus(1 - x), WIDE),
    (lambda m, x, t: m.logaddexp(0, x) - t * x, lambda x: _softplus(-x), WIDE),
    (lambda m, x, t: m.log_expit(x), lambda x: -_softplus(-x), WIDE),
    (lambda m, x, t: t - m.expit(x), lambda x: 1 / (1 + mpmath.exp(x)), WIDE),
    (lambda m, x, t: m.log_ndtr(x), _log_ndtr, [-1e15, -1e4, *WIDE[:-2]]),
    (lambda m, x, t: m.tanh(x), mpmath.tanh, [x / 2 for x in WIDE]),
    (lambda m, x, t: m.gammaln(x), mpmath.loggamma, POSITIVE),
]
IN_THE_TAILS = elementwise([formula for formula, _, _ in TAILS])


@only(NUMPY, FUSING, GPU)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_tails_keep_their_digits(backend, dtype):
    x = np.array([points for _, _, points in TAILS], dtype)
    value, gradient, _, hessian = run(
        IN_THE_TAILS, backend, x, np.ones_like(x), numbers_of(TAILS, dtype, x.shape[1])
    )
    with mpmath.workdps(120):
        for i, (_, exact, _) in enumerate(TAILS):
            expected = np.array([list(mpmath.diffs(exact, float(at), 2)) for at in x[i]], F64)
            # An exponential of 80 magnifies the rounding of its argument as many times.
            error = 160 * np.finfo(dtype).eps
            assert_allclose(np.array([value[i], gradient[i], hessian[i]]).T, expected, error, 1e-60)


NAN, INF = np.nan, np.inf
# A formula, x and t, and then the value, both gradients and the Hessian.
EXACT = {
    "untaken logarithm": (lambda m, x, t: m.where(x > 0, m.log(x), t), 0, 2, [2, 0, 1, 0]),
    "untaken root": (lambda m, x, t: m.where(x > 0, m.sqrt(x) * t, -x), -4, 2, [4, -1, 0, 0]),
    "root of a choice": (lambda m, x, t: m.sqrt(m.where(x > 0, x, 0)), -1, 0, [0, 0, 0, 0]),
    "root of a ramp": (lambda m, x, t: m.maximum(x, 0) ** t, -1, 0.5, [0, 0, 0, 0]),
    "missing target": (lambda m, x, t: m.where(m.isnan(t), 0, (x - t) ** 2), 1, NAN, [0, 0, 0, 0]),
    "clipped overflow": (
        lambda m, x, t: -m.minimum(m.exp(x) * t, m.clip(m.exp(x), 0.5, 1.5) * t),
        1000, 2, [-3, 0, -1.5, 0],
    ),
    "abs at 0": (lambda m, x, t: abs(x - t), 1, 1, [0, 0, 0, 0]),
    "tie": (lambda m, x, t: m.maximum(x, t) + 4 * m.minimum(x, 1), 1, 1, [5, 2.5, 0.5, 0]),
    "at a bound": (lambda m, x, t: m.clip(x, t, 5), 1, 1, [1, 1, 0, 0]),
    "beyond a bound": (lambda m, x, t: m.clip(x, t, 5), 0, 1, [1, 0, 1, 0]),
    "no weight": (lambda m, x, t: m.xlogy(0 * t, x), 0, 1, [0, 0, 0, 0]),
    "negative base": (lambda m, x, t: x ** m.stop_gradient(t), -2, 3, [-8, 12, 0, -12]),
    "power of 0": (lambda m, x, t: x**t, 0, 2, [0, 0, 0, 2]),
    "masked term": (lambda m, x, t: m.logaddexp(x, t), 3, -INF, [3, 1, 0, 0]),
    "whole bins": (lambda m, x, t: m.floor(x / t) + x // t, 21, 7, [6, 0, 0, 0]),
    "huge divisor": (lambda m, x, t: m.stop_gradient(x / t), 3e38, 3e38, [1, 0, 0, 0]),
    "unfused": (lambda m, x, t: m.stop_gradient(x * t - x * abs(t)), 1e9 + 64, 0.07, [0, 0, 0, 0]),
    "NaN at a ramp": (lambda m, x, t: m.maximum(0, 1 - x * t), NAN, 1, [NAN] * 4),
    "NaN in a line": (lambda m, x, t: x * t, NAN, 1, [NAN] * 4),
}  # fmt: skip


@only(NUMPY, FUSING, GPU)
def test_branches_kinks_and_limits(backend):
    formulas, x, t, expected = zip(*EXACT.values(), strict=True)
    arrays = (np.array(x, F32), np.array(t, F32), numbers_of(formulas, F32))
    results = np.transpose(run(elementwise(formulas), backend, *arrays))
    for name, actual, right in zip(EXACT, results, expected, strict=True):
        assert_allclose(actual, right, 1e-6, err_msg=name)


@pytest.mark.parametrize("name", EXACT)
def test_branches_kinks_and_limits_on_their_own(name):
    """No choice of a formula stands around them here, to hide a NaN or to bring one."""
    formula, x, t, expected = EXACT[name]
    loss = cl.elementwise_loss(lambda x, t: formula(OURS, x, t))
    value, gradients = loss.value_and_grad(float(x), float(t), wrt=("x", "t"))
    assert_allclose([value, *gradients, loss.grad_and_hessian(float(x), float(t))[1]], expected)


@only(NUMPY, FUSING, GPU)
def test_floor_division_at_zeros_and_infinities(backend):
    x, t = np.meshgrid(*[np.array([-INF, -7, -0.1, 0, 1, 0.1, 7.5, INF, NAN], F32)] * 2)
    with np.errstate(all="ignore"):
        expected = x // t
    loss = partial(cl.elementwise_loss(lambda x, t: x // t), reduction="none")
    assert_allclose(backend.asnumpy(loss(backend.asarray(x), backend.asarray(t))), expected)


@only(NUMPY, FUSING, GPU)
def test_nan_outweighs_infinity_anywhere_in_a_long_row(backend):
    x = np.zeros((5, 3000), F32)
    x[np.arange(5), [0, 2999, 1500, 7, 9]] = INF
    x[np.arange(4), [2999, 0, 1501, 1031]] = NAN
    loss = partial(cl.row_loss(lambda x: cl.logsumexp(x)), reduction="none")
    assert_allclose(backend.asnumpy(loss(backend.asarray(x))), [NAN] * 4 + [INF])


# Each keeps its result moderate, whatever it is given, so that errors can be bounded.
UNARY = [
    lambda m, a: m.tanh(a),
    lambda m, a: m.expit(-a),
    lambda m, a: m.log_expit(a),
    lambda m, a: m.sqrt(a * a + 0.5),
    lambda m, a: m.log1p(a**2),
    lambda m, a: m.exp(-abs(a)),
    lambda m, a: m.clip(a, -0.7, 0.9),
    lambda m, a: m.log_ndtr(m.sin(a)),
    lambda m, a: 1 - a,
    lambda m, a: a * m.stop_gradient(m.cos(a)),
]
BINARY = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - 0.5 * b,
    lambda m, a, b: a * m.erf(b),
    lambda m, a, b: a / (2 + b**2),
    lambda m, a, b: m.maximum(a, b + 0.125),
    lambda m, a, b: m.logaddexp(a, b),
    lambda m, a, b: m.where((a > 0.1) & ~(b > 0.6), a, -b),
    lambda m, a, b: (1.5 + m.cos(a)) ** m.tanh(b),
]
FOLDS = ["sum", "mean", "amax", "amin", "logsumexp"]


def expression(rng, atoms, depth):
    """Return a random function of the module, x, t and any labels."""
    if depth == 0:
        return rng.choice(atoms)
    op, count = rng.choice([(rng.choice(UNARY), 1), *[(rng.choice(BINARY), 2)] * 2])
    parts = [expression(rng, atoms, rng.choice([depth - 1, depth // 2])) for _ in range(count)]
    return lambda m, *given: op(m, *(part(m, *given) for part in parts))


COLUMNS = [lambda m, x, t, *labels: x, lambda m, x, t, *labels: t]


def row_expression(rng):
    def fold(shared):
        name, terms = rng.choice(FOLDS), expression(rng, [*COLUMNS, *shared, *shared], 2)
        # The last term makes it a row, and keeps the columns from tying.
        return lambda m, x, *more: getattr(m, name)(terms(m, x, *more) + 0.3 * x)

    column = expression(rng, COLUMNS, 1)
    shared = [lambda m, x, t, labels: m.at(column(m, x, t), labels)]
    shared += [fold(shared[:1]), fold([])]
    return expression(rng, [*shared, fold(shared), fold(shared)], 3)


def check_generated(formulas, backend, dtype, shape, *, has_rows=False):
    rng = np.random.default_rng(len(formulas))
    x, t = rng.standard_normal((2, len(formulas), *shape)).astype(dtype)
    labels = [rng.integers(shape[-1], size=x.shape[:-1])] * has_rows
    loss = (by_rows if has_rows else elementwise)(formulas)
    results = run(loss, backend, x, t, numbers_of(formulas, dtype, *shape), *labels)
    error = 3e-5 if dtype == F32 else 1e-12
    for i, formula in enumerate(formulas):
        right = autograd(formula, x[i], t[i], *(own[i] for own in labels))
        for actual, expected in zip(results, right, strict=True):
            assert_allclose(actual[i], expected, 0, error * max(abs(expected).max(), 1))


@only(NUMPY)
@pytest.mark.parametrize("seed", range(2))
def test_generated_formulas(backend, seed):
    rng = random.Random(seed)
    for _ in range(25):
        check_generated([expression(rng, COLUMNS, 4)], backend, F64, (30,))
        check_generated([row_expression(rng)], backend, F64, (4, 7), has_rows=True)


@only(EMULATOR, GPU)
def test_generated_kernels_of_elements(backend):
    rng = random.Random(5)
    check_generated([expression(rng, COLUMNS, 4) for _ in range(12)], backend, F32, (33,))


@pytest.mark.parametrize("shape", [(5, 37), (1, 70_001)], ids=["held", "split"])
def test_generated_kernels_of_rows(backend, shape):
    rng = random.Random(6)
    formulas = [row_expression(rng) for _ in range(1 if shape[0] == 1 else 4)]
    with backend.shrunk(SMALL) as device:
        check_generated(formulas, device, F64, shape, has_rows=True)


CONFIDENT = 3 * np.exp(-30)
ROWS = {
    "confident": (
        lambda m, x, t, y: m.logsumexp(x) - x[y],
        [30, 0, 0, 0], CONFIDENT, CONFIDENT * np.array([-1, 1 / 3, 1 / 3, 1 / 3]),
    ),
    "confident, by soft labels": (
        lambda m, x, t, y: -m.sum(t * (x - m.logsumexp(x))),
        [30, 0, 0, 0], CONFIDENT, CONFIDENT * np.array([-1, 1 / 3, 1 / 3, 1 / 3]),
    ),
    "huge and scaled": (
        lambda m, x, t, y: m.logsumexp(x * 14.3) - (x * 14.3)[y],
        [-1e9] * 4, np.log(4), 14.3 * np.array([-0.75, 0.25, 0.25, 0.25]),
    ),
    "masked": (
        lambda m, x, t, y: m.logsumexp(x), [0, -INF, 0, -INF], np.log(2), [0.5, 0, 0.5, 0]
    ),
    "all masked": (lambda m, x, t, y: m.logsumexp(x), [-INF] * 4, -INF, [0] * 4),
    "unbounded": (lambda m, x, t, y: m.logsumexp(x), [0, INF, -INF, INF], INF, [NAN] * 4),
    "NaN before +inf": (lambda m, x, t, y: m.logsumexp(x), [NAN, 0, 0, INF], NAN, [NAN] * 4),
    "NaN after +inf": (lambda m, x, t, y: m.logsumexp(x), [INF, 0, 0, NAN], NAN, [NAN] * 4),
    "masked by a choice": (
        lambda m, x, t, y: m.logsumexp(m.where(x > 0, m.log(x), -INF)),
        [1, 0, -1, 3], np.log(4), [0.25, 0, 0, 0.25],
    ),
    "ties": (lambda m, x, t, y: x.max() - 3 * x.min(), [2, 2, -1, 0], 5, [0.5, 0.5, -3, 0]),
    "a norm at 0": (lambda m, x, t, y: m.sqrt(x @ x), [0, 0, 0, 0], 0, [0, 0, 0, 0]),
    "no spread": (
        lambda m, x, t, y: m.sqrt(m.mean((x - x.mean()) ** 2)), [3, 3, 3, 3], 0, [0, 0, 0, 0]
    ),
    "an untaken sum": (
        lambda m, x, t, y: m.where(x.min() > 0, m.sum(m.log(x)), x.size), [0, -1, 2, 3], 4, [0] * 4
    ),
    "a sum that no column takes": (
        lambda m, x, t, y: m.where(x > 9, m.sqrt(x).sum(), x).sum(), [0, -1, 2, 3], 4, [1] * 4
    ),
    "NaN": (lambda m, x, t, y: x.sum(), [0, NAN, 0, 0], NAN, [NAN] * 4),
    "NaN at a ramp": (lambda m, x, t, y: m.maximum(x, 0).max(), [1, NAN, 0, 0], NAN, [NAN] * 4),
}  # fmt: skip


@only(NUMPY, FUSING, GPU)
def test_hard_rows(backend):
    formulas, x, values, gradients = zip(*ROWS.values(), strict=True)
    x = np.array(x, F32)
    t, labels = np.eye(4, dtype=F32)[0] + 0 * x[0], np.zeros(len(x), int)
    results = run(by_rows(formulas), backend, x, t, numbers_of(formulas, F32, 4), labels)
    for i, name in enumerate(ROWS):
        assert_allclose(results[0][i], values[i], 1e-5, err_msg=name)
        assert_allclose(results[1][i], gradients[i], 1e-5, err_msg=name)


@pytest.mark.parametrize("name", ROWS)
def test_hard_rows_on_their_own(name):
    formula, x, value, gradient = ROWS[name]
    loss = cl.row_loss(lambda x, t, labels: formula(OURS, x, t, labels))
    results = loss.value_and_grad(np.array(x, F32), np.eye(4)[0], 0)
    assert_allclose(np.hstack(results), [value, *gradient], 1e-5)


@cl.row_loss
def soft_labels(logits, targets):
    return (targets * (cl.logsumexp(logits) - logits)).sum()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((700, 3), -1, BF16), ((2, 50, 70), 1, F16)], ids=str
)
def test_a_formula_has_the_shared_keywords(backend, shape, axis, dtype):
    rng = np.random.default_rng(0)
    x, t = rng.standard_normal(shape).astype(dtype), rng.random(shape).astype(dtype)
    weight = rng.integers(3, size=np.delete(shape, axis)).astype(F32)
    np.moveaxis(x, axis, -1)[weight == 0] = NAN
    options = {"axis": axis, "divisor": 7, "grad_output": 0.5, "reduction": "sum"}
    right = cl.softmax_cross_entropy.value_and_grad(
        x.astype(F64), t, sample_weight=weight, **options
    )
    with backend.shrunk(SMALL) as device:
        x, t, options["sample_weight"] = map(device.asarray, (x, t, weight))
        first = download(device, soft_labels.value_and_grad(x, t, **options))
        in_place = download(device, soft_labels.value_and_grad(x, t, out=(None, x), **options))
    assert_same_bits(in_place, first)
    for actual, expected in zip(first, right, strict=True):
        assert_close(actual, expected)


def test_gradients_may_overwrite_the_inputs_that_they_are():
    x, t = np.array([1.0, 2.0]), np.array([3.0, 4.0])
    cl.elementwise_loss(lambda x, t: x * t).backward(
        1.0, x, t, reduction="sum", wrt=("x", "t"), out=(x, t)
    )
    assert_array_equal([x, t], [[3, 4], [1, 2]])


@pytest.mark.gpu
def test_cupys_functions_serve_as_numpys_do(gpu):
    from cupyx.scipy import special as own

    xp = gpu.cupy

    @cl.elementwise_loss
    def loss(x):
        return xp.where(x > 0, xp.sqrt(x), xp.clip(x, -1, 0)) + own.expit(0 * x) + own.gammaln(x**0)

    value, gradient = loss.value_and_grad(xp.asarray([4.0, -0.5]), reduction="sum")
    assert_allclose([float(value), *gradient.get()], [2.5, 0.25, 1])


def test_the_benchmarks_peers_compute_its_formulas():
    bench = library("asv_bench.formulas")
    for job in bench.JOBS:
        name, tensors = job.loss.__name__, job.inputs(4096, torch.float64, "cpu")
        arrays = [x.numpy() for x in tensors]
        ours = job.loss.value_and_grad(*arrays)
        by_hand = bench.ByHand(np, special).mean(name, *arrays)
        for peer in (by_hand, bench.in_torch(name)(*tensors)[::-1]):
            for actual, expected in zip(peer, ours, strict=True):
                assert_allclose(actual, expected, 1e-5, 1e-10, err_msg=name)
