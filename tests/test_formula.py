"""A loss that is made of a formula, as an object: options, mistakes, copies and adapters."""

import copy
import inspect
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import cupyloss as cl
from tests.backends import EMULATOR, GPU, only
from tests.optional import library
from tests.toolchain import CHECKOUT

RNG = np.random.default_rng(0)
X, T, LABELS = RNG.standard_normal((6, 5)), RNG.random((6, 5)), np.array([0, 4, -1, 2, 2, 1])


@cl.elementwise_loss
def charbonnier(predictions, targets, *, eps=1e-3):
    """A smooth absolute error."""
    return np.sqrt((predictions - targets) ** 2 + eps**2)


@cl.row_loss
def poly(logits, labels, *, epsilon=2.0):
    log_p = logits[labels] - cl.logsumexp(logits)
    return epsilon * (1 - np.exp(log_p)) - log_p


@cl.elementwise_loss(link="log")
def poisson(log_means, counts):
    return np.exp(log_means) - counts * log_means


def scaled(factor):
    """Each of these has the same name, and the same code."""

    @cl.elementwise_loss
    def squares(x, t, *, weight=1.0):
        return factor * weight * (x - t) ** 2

    return squares


def test_it_looks_like_a_built_in_loss():
    shared = ["reduction", "sample_weight", "divisor", "out", "workspace", "check", "dtype"]
    own = ["logits", "labels", "epsilon", "axis", "ignore_index"]
    assert list(inspect.signature(poly).parameters) == own + shared
    assert charbonnier.__doc__.startswith("A smooth absolute error.\n\nParameters\n")
    assert (poly.__name__, poly.__module__) == ("poly", __name__)
    assert [isinstance(x, cl.Loss) for x in (poly, cl.ctc_loss, np.exp)] == [True, True, False]
    assert [bool(x.hvp) for x in (charbonnier, poly)] == [True, False]
    assert charbonnier(targets=T, predictions=X) == charbonnier(X, T)
    with pytest.raises(TypeError, match=r"charbonnier.*'targets'"):
        charbonnier(X)
    with pytest.raises(TypeError, match=r"charbonnier.*'epsilon'"):
        charbonnier(X, T, epsilon=1)
    with pytest.raises(TypeError, match=r"eps must be a number.*positional"):
        charbonnier(X, T, eps=T)


def test_labels_are_checked_and_may_be_ignored():
    right = cl.sparse_softmax_cross_entropy.value_and_grad(
        X, LABELS, ignore_index=-1, reduction="mean"
    )
    ours = poly.value_and_grad(X.T, LABELS, axis=0, ignore_index=-1, epsilon=0)
    assert_allclose(ours[0], right[0])
    assert_allclose(ours[1].T, right[1])
    with pytest.raises(IndexError, match="-1"):
        poly(X, LABELS)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 100_000)])
def test_rows_of_any_size_and_a_broadcast_gradient(shape):
    loss = cl.row_loss(lambda x, scale: ((scale * x - x.mean()) ** 2).sum())
    x, scale = RNG.standard_normal(shape), np.full((shape[0], 1), 2.0)
    value, slope = loss.value_and_grad(x, scale, reduction="none", wrt="scale")
    residuals = 2 * x - x.sum(1, keepdims=True) / max(shape[1], 1)
    assert_allclose(value, (residuals**2).sum(1))
    assert_allclose(slope, (2 * residuals * x).sum(1, keepdims=True))


@cl.elementwise_loss
def with_options(x, *, power, kind="plain", negate=False, cap=None, terms=1):
    if power < 0:
        raise ValueError(f"power must not be negative, got {power:g}")
    loss = sum(x**power / (k + 1) for k in range(terms)) if power else x * 0
    loss = np.log1p(loss) if kind == "log" else loss
    loss = np.minimum(loss, cap) if cap != "none" and isinstance(cap, int | float) else loss
    return -loss if negate else loss


def test_options_steer_python():
    for options, right in [
        ({"power": 2}, 9),
        ({"power": np.float32(3)}, 27),
        ({"power": 0}, 0),
        ({"power": 2, "kind": "log"}, np.log(10)),
        ({"power": 2, "negate": True, "cap": 5}, -5),
        ({"power": 2, "terms": 2}, 13.5),
        ({"power": 2, "terms": 3}, 16.5),
    ]:
        assert with_options(np.array([3.0]), **options) == pytest.approx(right)
    with pytest.raises(ValueError, match="got -1"):
        with_options(np.array([3.0]), power=-1)
    with pytest.raises(TypeError, match="'power'"):
        with_options(np.array([3.0]))


@only(EMULATOR, GPU)
def test_a_number_compiles_nothing_and_a_new_definition_does(backend):
    x, t, counts = backend.asarray(X), backend.asarray(T), []
    for factor in (1, 2):
        loss = scaled(factor)
        for weight in (0.5, 3, 0.25):
            value = backend.asnumpy(loss(x, t, weight=weight))
            assert_allclose(value, factor * weight * np.mean((X - T) ** 2))
            counts.append(len(backend.runtime._functions))
    assert len(set(counts[:3])) == len(set(counts[3:])) == 1
    assert "struct Formula" in repr(loss.explain(x, t))
    assert "<pre>template &lt;class P&gt;" in loss.explain(x, t)._repr_html_()


def test_a_variable_from_outside_is_read_at_the_definition():
    factor = 2

    @cl.elementwise_loss
    def loss(x, *, negate=False):
        return factor * (-x if negate else x)

    factor = 3
    assert (loss(1.0), loss(1.0, negate=True)) == (2, -2)


def test_an_array_that_is_changed_in_place_changes_under_all_its_names():
    def formula(x):
        same = doubled = x + 0
        doubled += x
        return same * (x > 0).astype(float) + ((x > 0) + (x > 1))

    assert_array_equal(cl.elementwise_loss(formula)(X, reduction="none"), formula(X))


def test_a_long_series_is_not_too_deep():
    loss = cl.elementwise_loss(lambda x: sum(np.sin(k * x) for k in range(1100)))
    assert loss.backward(1.0, 0.0) == 1099 * 1100 / 2


ELEMENTS, ROWS = cl.elementwise_loss, cl.row_loss
MISTAKES = [
    (ELEMENTS, lambda x, t: x if x > t else t, "np.where"),
    (ELEMENTS, lambda x, t: max(x, t), "np.maximum"),
    (ELEMENTS, lambda x, t: special.j0(x), "j0 is unknown.*log_ndtr"),
    (ELEMENTS, lambda x, t: np.cumsum(x), "cumsum is unknown"),
    (ELEMENTS, lambda x, t: special.softmax(x), "needs real arrays"),
    (ELEMENTS, lambda x, t: cl.mse_loss(x, t), "needs real arrays"),
    (ELEMENTS, lambda x, t: torch.exp(x), "written in NumPy"),
    (ELEMENTS, lambda x, t: x.exp(), "attribute exp is unknown"),
    (ELEMENTS, lambda x, t: round(x), "operators"),
    (ELEMENTS, lambda x, *, sigma=1.0: x + math.log(sigma), "np.log for math.log"),
    (ELEMENTS, lambda x: np.log(x + np.finfo(x.dtype).tiny), "every precision.*option"),
    (ELEMENTS, lambda x: x + (1e-7 if x.dtype == np.float32 else 1e-15), "every precision"),
    (ELEMENTS, lambda x, t: T * x, "ndarray comes from outside.*positional"),
    (ELEMENTS, lambda x, t: np.where(x > 0, x, [1, 2]), "list comes from outside"),
    (ELEMENTS, lambda x, t: (x - t).mean(), "reduction.*row_loss"),
    (ELEMENTS, lambda x, t: x[t > 0], "np.where"),
    (ELEMENTS, lambda x, t: (x, t), "one loss"),
    (ELEMENTS, lambda x, t, eps=1: x, r"put \* before"),
    (ELEMENTS, lambda *arrays: arrays[0], "Name each"),
    (ELEMENTS, lambda x, *, reduction="mean": x, "Rename"),
    (ELEMENTS(link="log"), lambda x, t, exposure: x, "scores and the targets alone"),
    (ROWS, lambda x: x, r"\.sum\(\)"),
    (ROWS, lambda x: sum(x), "looped over"),
    (ROWS, lambda x: x.sum() / len(x), r"\.size"),
    (ROWS, lambda x: (x - (x - x.mean()).max()).sum(), "third round.*logsumexp"),
    (ROWS, lambda x, labels: x[labels] * T[labels], "sample_weight"),
    (ROWS, lambda x, labels: x.sum() - labels, "another name"),
    (ROWS, lambda labels, x: x[labels], "first parameter"),
]


@pytest.mark.parametrize(("decorate", "formula", "way_out"), MISTAKES)
def test_a_mistake_names_its_line_and_the_way_out(decorate, formula, way_out):
    with pytest.raises(TypeError, match=way_out) as error:
        decorate(formula)
    line = inspect.getsource(formula).strip()
    assert str(error.value).endswith(f"line {formula.__code__.co_firstlineno}\n    {line}")


def test_a_formula_may_pass_its_dtype_on():
    loss = cl.elementwise_loss(lambda x: (x > 0).astype(x.dtype) * x.dtype.type(0.5) * x)
    assert loss(np.float32([-2, 4])) == 1


def test_a_mistake_in_a_helper_names_the_helpers_line():
    def ramp(x):
        x[x < 0] = 0
        return x

    with pytest.raises(TypeError, match=r"np.where.*\n.*\n    x\[x < 0\] = 0"):
        cl.elementwise_loss(lambda x: ramp(x))


def test_it_pickles_by_name_as_a_function_does():
    for target in (charbonnier, charbonnier.hvp, poly.value_and_grad):
        assert pickle.loads(pickle.dumps(target)) is copy.deepcopy(target) is target
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        pickle.dumps(scaled(2))


def test_cloudpickle_takes_a_notebooks_loss_to_another_process():
    sent = library("cloudpickle").dumps([scaled(2), scaled(3).value_and_grad])
    code = """
import pickle, sys
sent = sys.stdin.buffer.read()
(first, second), (again, _) = pickle.loads(sent), pickle.loads(sent)
print(first(3.0, 1.0), *second(3.0, 1.0, weight=2), first._spec is again._spec)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], input=sent, cwd=CHECKOUT)
    assert printed.split() == [b"8.0", b"24.0", b"24.0", b"True"]


def test_dask_keeps_two_definitions_apart():
    dask, x = library("dask"), library("dask.array").from_array(X, 2)
    options = {"ignore_index": -1, "epsilon": 0.5}
    twice, thrice, rows = dask.compute(
        scaled(2)(x, T), scaled(3)(x, T), poly.value_and_grad(x, LABELS, **options)
    )
    assert_allclose([twice / 2, thrice / 3], np.mean((X - T) ** 2))
    for actual, expected in zip(rows, poly.value_and_grad(X, LABELS, **options), strict=True):
        assert_allclose(actual, expected)


def test_pytorch_differentiates_it(device):
    wrap = library("cupyloss.torch").wrap
    x, t = (torch.tensor(a, device=device, requires_grad=True) for a in (X, T))
    labels = torch.tensor(LABELS, device=device)
    assert torch.autograd.gradcheck(lambda *own: wrap(charbonnier)(*own, eps=0.1), (x, t))
    assert torch.autograd.gradcheck(lambda own: wrap(poly)(own, labels, ignore_index=-1), x)
    assert wrap(cl.mse_loss) is library("cupyloss.torch").mse_loss
    assert pickle.loads(pickle.dumps(wrap(poly))) is wrap(poly)
    with pytest.raises(TypeError, match="elementwise_loss"):
        wrap(np.exp)


def test_a_compiled_graph_follows_a_new_definition(device):
    wrap = library("cupyloss.torch").wrap
    x, t = torch.tensor(X, device=device, requires_grad=True), torch.tensor(T, device=device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x, weight):
        return wrap(loss)(x, t, weight=weight) + wrapped(x, t)

    for factor, weights in ((1, [0.5]), (2, [0.5, 0.25, 0.125])):
        loss, wrapped = scaled(factor), wrap(scaled(10 * factor))
        for weight in weights:
            (gradient,) = torch.autograd.grad(step(x, weight), x)
            assert_allclose(gradient.cpu(), factor * (weight + 10) * 2 * (X - T) / X.size)


def test_trees_fit_a_loss_that_is_not_least_at_its_label():
    @cl.elementwise_loss(link="identity")
    def censored(means, seen):
        return np.where(seen >= 0, -special.log_ndtr(means - seen), (means - seen) ** 2 / 2)

    library("lightgbm")
    model = library("cupyloss.boosting").LGBMRegressor(loss=censored, max_depth=2, n_jobs=1)
    means = RNG.uniform(-2, 1, 2000)
    model.fit(means[:, None], np.minimum(means + RNG.standard_normal(2000), 0))
    assert abs(model.predict(means[:, None]) - means).mean() < 0.15


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_a_link_lets_it_train_trees(name):
    library("lightgbm" if name == "LGBMRegressor" else "xgboost")
    estimator, features = getattr(library("cupyloss.boosting"), name), RNG.random((400, 2))
    counts = RNG.poisson(50 * np.exp(features[:, 0]))
    model = estimator(loss=poisson, n_estimators=40, max_depth=2, n_jobs=1).fit(features, counts)
    predictions = pickle.loads(pickle.dumps(model)).predict(features)
    assert abs(np.log(predictions / 50) - features[:, 0]).mean() < 0.04
    with pytest.raises(TypeError, match="link"):
        estimator(loss=charbonnier).fit(features, counts)
