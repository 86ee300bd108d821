"""The product of a loss's Hessian and a vector."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from torch.nn import functional

import cupyloss as cl
from tests.arrays import BF16, F32, F64
from tests.backends import FUSING, GPU, NUMPY, only
from tests.checks import assert_close
from tests.losses import LOSSES
from tests.optional import library

SPARSE, SOFT = cl.sparse_softmax_cross_entropy, cl.softmax_cross_entropy
ELEMENTWISE = [name for name in LOSSES if getattr(cl, name)._spec.functor.is_elementwise]
RNG = np.random.default_rng(0)
X, VECTOR, TARGETS = RNG.standard_normal((6, 21)), RNG.standard_normal((6, 21)), RNG.random((6, 21))
LABELS, WEIGHT = np.array([0, 3, 20, 7, 3, 1]), RNG.random(21) + 0.5


def test_which_losses_have_it():
    having = {name for name in cl.__all__ if getattr(getattr(cl, name), "hvp", None)} - {"Loss"}
    assert having == {*ELEMENTWISE, SPARSE.__name__, SOFT.__name__}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_it_is_the_change_of_the_gradient(name):
    loss, (x, *others) = getattr(cl, name), LOSSES[name].draw((6, 21), F64).inputs.values()
    options = {"reduction": "mean", "sample_weight": TARGETS}
    leader = loss._spec.leader
    ahead, behind = (
        loss.backward(1.0, x + step * VECTOR, *others, wrt=leader, **options)
        for step in (1e-7, -1e-7)
    )
    assert_allclose(loss.hvp(VECTOR, x, *others, **options), (ahead - behind) / 2e-7, 1e-5, 1e-9)


def test_elements_on_every_backend(backend):
    x, vector = X.astype(BF16), VECTOR.astype(F32).T.copy().T
    options = {"ignore_index": 3, "gamma": 1.5}
    diagonal = cl.sparse_sigmoid_focal_loss.grad_and_hessian(x.astype(F64), LABELS, **options)[1]
    arrays = map(backend.asarray, (vector, x, LABELS))
    product = cl.sparse_sigmoid_focal_loss.hvp(*arrays, reduction="mean", **options)
    assert product.dtype == BF16
    assert_close(backend.asnumpy(product), diagonal * vector / (4 * 21))


def by_autograd(loss):
    return torch.autograd.functional.hvp(loss, torch.tensor(X), torch.tensor(VECTOR))[1].numpy()


@pytest.mark.parametrize("is_plain", [True, False])
def test_class_labels(backend, is_plain):
    own = {"ignore_index": 3, "label_smoothing": 0.0 if is_plain else 0.2, "reduction": "mean"}
    more = {} if is_plain else {"temperature": 0.7, "softcap": 2.0, "z_loss": 0.1}

    def loss(x):
        z = x if is_plain else 2 * torch.tanh(x / 2) / 0.7
        entropy = functional.cross_entropy(z, torch.tensor(LABELS), torch.tensor(WEIGHT), **own)
        penalty = z.logsumexp(1)[LABELS != 3].square().sum() / WEIGHT[LABELS[LABELS != 3]].sum()
        return entropy + more.get("z_loss", 0) * penalty

    *arrays, weight = map(backend.asarray, (VECTOR, X, LABELS, WEIGHT))
    product = SPARSE.hvp(*arrays, weight=weight, **own, **more)
    assert_close(backend.asnumpy(product), by_autograd(loss))


def test_soft_labels(backend):
    def loss(x):
        tensors = map(torch.tensor, (TARGETS, WEIGHT))
        return functional.cross_entropy(x, *tensors, label_smoothing=0.2, reduction="sum")

    *arrays, weight = map(backend.asarray, (VECTOR.T, X.T, TARGETS.T, WEIGHT))
    product = SOFT.hvp(*arrays, axis=0, weight=weight, label_smoothing=0.2)
    assert_close(backend.asnumpy(product).T, by_autograd(loss))


def test_the_workspace_of_the_loss_serves_long_rows(backend):
    x, vector = np.random.default_rng(1).standard_normal((2, 2, 40_000))
    arrays = list(map(backend.asarray, (vector, x, LABELS[:2])))
    workspace = backend.asarray(np.zeros(SPARSE.workspace_size(*arrays[1:]), np.uint8))
    p = special.softmax(x, 1)
    right = p * (vector - (p * vector).sum(1, keepdims=True))
    assert_close(backend.asnumpy(SPARSE.hvp(*arrays, workspace=workspace)), right)


@only(NUMPY, FUSING, GPU)
def test_a_confident_row_keeps_its_digits(backend):
    x, vector = np.array([[30, 0, -np.inf]], F32), np.array([[0.3, 1.3, 5]], F32)
    product = SPARSE.hvp(*map(backend.asarray, (vector, x, np.array([0]))))
    assert_allclose(backend.asnumpy(product), np.exp(-30) * np.array([[-1, 1, 0]]), 1e-5)


@pytest.mark.parametrize(("loss", "targets"), [(cl.huber_loss, TARGETS), (SPARSE, LABELS)])
def test_dask_out_and_mistakes(loss, targets):
    da, right = library("dask.array"), loss.hvp(VECTOR, X, targets, reduction="mean")
    lazy = loss.hvp(da.from_array(VECTOR, 4), da.from_array(X, 2), targets, reduction="mean")
    assert_allclose(lazy.compute(), right)
    out = np.empty_like(X)
    assert loss.hvp(VECTOR, X, targets, reduction="mean", out=out) is out
    assert_array_equal(out, right)
    assert "hvp" in repr(loss.explain(X, targets, method="hvp"))
    with pytest.raises(ValueError, match=r"vector must broadcast to the shape of \w+, \(6, 21\)"):
        loss.hvp(VECTOR.ravel(), X, targets)


def test_newtons_method_fits_a_multinomial_regression_in_a_few_steps():
    digits = library("sklearn.datasets").load_digits()
    features, labels, penalty = digits.data[:500] / 16, digits.target[:500], 1e-3

    def objective(w):
        logits = features @ w.reshape(64, 10)
        value, gradient = SPARSE.value_and_grad(logits, labels, reduction="mean")
        return value + penalty * w @ w / 2, (features.T @ gradient).ravel() + penalty * w

    def product(w, v):
        vector, logits = features @ v.reshape(64, 10), features @ w.reshape(64, 10)
        own = SPARSE.hvp(vector, logits, labels, reduction="mean")
        return (features.T @ own).ravel() + penalty * v

    fit = optimize.minimize(objective, np.zeros(640), jac=True, hessp=product, method="Newton-CG")
    assert fit.success
    assert fit.nit <= 12
    assert abs(objective(fit.x)[1]).max() < 1e-6
