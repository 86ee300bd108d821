"""The documented accuracy, over the whole range of logits."""

import numpy as np
import pytest

from cupyloss._cpu import maths
from tests import accuracy, oracles
from tests.arrays import F32, F64, FLOATS
from tests.backends import FUSING, GPU, NUMPY, only
from tests.checks import TOLERANCE, assert_close, half_ulp, verify
from tests.operators import CROSS_ENTROPY, FOCAL
from tests.problems import FUSED, HESSIAN, Problem

every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@only(NUMPY, FUSING, GPU)
@every_dtype
@pytest.mark.parametrize("gamma", accuracy.GAMMAS)
def test_elementwise_losses(backend, dtype, gamma):
    for error in accuracy.elementwise_errors(backend, dtype, gamma):
        assert error.normwise <= TOLERANCE[F64 if dtype == F64 else F32]
        assert error.worst <= (1e-11 if dtype == F64 else 1e-4)


@only(NUMPY, FUSING, GPU)
@pytest.mark.parametrize("gamma", [0.5, 2.0])
def test_focal_loss_with_bool_targets(backend, gamma):
    for error in accuracy.elementwise_errors(backend, F32, gamma, bool):
        assert error.normwise <= TOLERANCE[F32]
        assert error.worst <= 1e-4


@only(NUMPY, GPU)
@every_dtype
@pytest.mark.parametrize("loss", accuracy.ROW_LOSSES, ids=str)
def test_row_losses(backend, dtype, loss):
    for error in accuracy.row_errors(backend, dtype, loss):
        assert error <= TOLERANCE[F64 if dtype == F64 else F32]


@pytest.mark.parametrize("gamma", [2.0, 0.5])
@pytest.mark.parametrize("middle", [0, 2, 8, 20])
def test_focal_loss_when_every_prediction_is_confident(backend, gamma, middle):
    """Late in training no large term is left to hide the error of the small ones."""
    logits = np.linspace(middle - 1, middle + 1, 888, dtype=F32)
    problem = Problem(FOCAL.name, {"logits": logits, "targets": np.ones_like(logits)})
    verify(problem.but(gamma=gamma), backend, FUSED)


@only(NUMPY)
@pytest.mark.parametrize("has_fast_log1p", [False, True])
@pytest.mark.parametrize("alpha", [1e-5, 0.25, 0.9])
def test_focal_loss_on_every_kind_of_processor(backend, monkeypatch, has_fast_log1p, alpha):
    """A small alpha must keep its digits too, where all targets are positive."""
    monkeypatch.setattr(maths, "_has_fast_log1p", lambda dtype: has_fast_log1p)
    logits = np.linspace(7, 30, 888, dtype=F32)
    problem = Problem(FOCAL.name, {"logits": logits, "targets": np.ones_like(logits)})
    verify(problem.but(alpha=alpha), backend, FUSED)


@pytest.mark.parametrize("lead", [8, 16, 40])
def test_cross_entropy_when_every_prediction_is_confident(backend, lead):
    problem = CROSS_ENTROPY.draw((37, 24))
    problem.first[np.arange(37), problem.inputs["labels"]] += lead
    verify(problem, backend, FUSED)


def test_the_positive_hessian_is_positive_where_the_exact_one_is_not(backend):
    problem = FOCAL.draw((37, 24))
    assert (verify(problem, backend, HESSIAN)[1] < 0).any()
    assert (verify(problem.but(positive=True), backend, HESSIAN)[1] > 0).all()


def test_the_two_oracles_agree():
    logits = accuracy._logits(F64)
    near = np.abs(logits) < 100
    inputs = {"logits": logits[near], "targets": np.ones(near.sum())}
    autograd = oracles.loss_reference(Problem(FOCAL.name, inputs, {"alpha": None, "gamma": 0.5}))
    exact = [values[near] for values in accuracy._truth(F64, 0.5)]
    np.testing.assert_allclose(list(autograd.values()), exact, rtol=1e-12)


@every_dtype
def test_the_comparison_itself_can_fail(dtype):
    """It passes one rounding to nearest, and nothing coarser."""
    truth = np.random.default_rng(0).uniform(1, 100, 1000)
    assert_close(truth.astype(dtype), truth)
    excess = half_ulp(truth, dtype) if dtype.itemsize == 2 else 2 * TOLERANCE[dtype] * truth
    with pytest.raises(AssertionError):
        assert_close((truth + excess).astype(dtype), truth)
    with pytest.raises(AssertionError):
        assert_close(np.where(truth == truth[0], np.nan, truth).astype(dtype), truth)
