"""Losses against the libraries that they follow. Those of PyTorch are the oracles of all tests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.arrays import F64
from tests.formulas import torch
from tests.losses import BOXES, LOSSES
from tests.optional import library, torchvision_ops
from tests.problems import FUSED


@pytest.mark.parametrize("name", ["sigmoid_focal_loss", *(loss.name for loss in BOXES[1:])])
def test_torchvision(name):
    problem = LOSSES[name].draw((50, 4), F64, reduction="sum")
    x, targets = (torch().tensor(x, requires_grad=True) for x in problem.inputs.values())
    expected = getattr(torchvision_ops(), name)(x, targets, reduction="sum")
    expected.backward()
    for result, wanted in zip(problem.call(FUSED), (expected.detach(), x.grad), strict=True):
        assert_allclose(result, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "theirs"), [("log_cosh_loss", "log_cosh"), ("hinge_loss", "hinge_loss")]
)
def test_optax(name, theirs):
    jax, problem = library("jax"), LOSSES[name].draw((50,), F64)
    function = getattr(library("optax.losses"), theirs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.value_and_grad(lambda *x: function(*x).mean())(*problem.inputs.values())
    for result, wanted in zip(problem.call(FUSED), expected, strict=True):
        assert_allclose(result, wanted, rtol=1e-12)


@pytest.mark.parametrize("power", [1, 1.3, 2])
def test_scikit_learns_deviance(power):
    problem = LOSSES["tweedie_loss"].draw((50,), F64, power=power)
    x, targets = problem.inputs.values()
    expected = library("sklearn.metrics").mean_tweedie_deviance(targets, np.exp(x), power=power)
    assert_allclose(problem.call(), expected, rtol=1e-12)


def test_scikit_learns_weighted_mean_divides_by_the_weights():
    weights = np.arange(50.0)
    problem = LOSSES["quantile_loss"].draw((50,), F64, quantile=0.8, sample_weight=weights)
    x, targets = problem.inputs.values()
    expected = library("sklearn.metrics").mean_pinball_loss(
        targets, x, alpha=0.8, sample_weight=weights
    )
    assert_allclose(problem.but(divisor=weights.sum()).call(), expected, rtol=1e-12)
