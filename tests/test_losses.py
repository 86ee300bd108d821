"""The maths of every loss. The skeletons have their own tests, so each loss needs few kernels."""

import numpy as np
import pytest

import cupyloss
from cupyloss._core.spec import Spec
from tests import oracles
from tests.arrays import BF16, F16, F32, F64
from tests.backends import GPU, NUMPY, NumpyBackend, only
from tests.checks import assert_close, assert_same_bits, verify
from tests.losses import ELEMENTWISE, LOSSES
from tests.operators import Random
from tests.problems import FUSED, HESSIAN
from tests.spoiling import every_third

every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=str)
SHAPE = (37, 24)


def options_in_turn(loss):
    """Each value of each option, in as few calls as the longest list needs."""
    turns = max(map(len, loss.options.values()), default=1)
    return [{k: v[turn % len(v)] for k, v in loss.options.items()} for turn in range(turns)]


def draw(loss, shape, *array, **options):
    if loss.results > 1:
        options["grad_output"] = (Random(),) * loss.results
    return loss.draw(shape, *array, **{"wrt": loss.gradients} | options)


@every_loss
def test_values_and_gradients_with_each_option(backend, loss):
    for options in options_in_turn(loss):
        verify(draw(loss, SHAPE, **options), backend, FUSED)


@every_loss
@only(NUMPY)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_small_value_has_the_same_bits_with_and_without_gradients(backend, loss, reduction):
    for options in ({}, *options_in_turn(loss)):
        options |= {"reduction": reduction} if loss.results == 1 else {}
        problem = draw(loss, SHAPE, **options)
        assert_same_bits(verify(problem, backend), problem.results(backend, FUSED)[: loss.results])


@every_loss
def test_float64_with_masked_samples_that_hold_anything(backend, loss):
    clean = draw(loss, SHAPE, F64)
    is_masked = every_third(loss.samples(clean.first.shape))
    clean = clean.but(sample_weight=np.where(is_masked, 0, 1.5))
    poisoned = {name: clean.inputs[name].copy() for name in loss.gradients}
    for array in poisoned.values():
        array[is_masked] = np.resize([np.nan, -np.inf, np.inf, 255], array[is_masked].shape)
    for result in verify(clean.but(**poisoned), backend, FUSED, answer_of=clean):
        assert not result.ndim or not result[is_masked].any()


@pytest.mark.parametrize("loss", [x for x in LOSSES.values() if x.has_hessian], ids=str)
def test_hessians(backend, loss):
    for options in options_in_turn(loss)[-1 if backend.name == "emulator" else 0 :]:
        problem = loss.draw(SHAPE, reduction="none", **options)
        _, exact = verify(problem, backend, HESSIAN)
        if backend.name == "emulator" and exact.min() >= 0:
            continue
        problem = problem.but(positive=True)
        if "sigmoid_focal" in loss.name:
            verify(problem, backend, HESSIAN)
        raised = problem.results(backend, HESSIAN)[1]
        assert (raised >= np.maximum(exact, 0) - 1e-6 * np.abs(exact)).all()
        assert_close(raised, problem.results(NumpyBackend(), HESSIAN)[1], floor=1e-3)


@pytest.mark.parametrize("loss", ELEMENTWISE, ids=str)
@only(NUMPY, GPU)
def test_a_nan_in_any_input_reaches_the_value_and_the_first_gradient(backend, loss):
    for options in options_in_turn(loss):
        for name in loss.inputs:
            problem = loss.draw(SHAPE, reduction="none", wrt=loss.inputs[0], **options)
            problem.inputs[name][3] = np.nan
            for result in problem.results(backend, FUSED):
                assert np.isnan(result[3]).all() and np.isfinite(np.delete(result, 3, 0)).all()


def test_every_loss_is_in_the_table():
    specs = {name: getattr(getattr(cupyloss, name), "_spec", None) for name in cupyloss.__all__}
    public = {name for name, spec in specs.items() if type(spec) is Spec}
    assert public == {*LOSSES, "dice_loss", "ctc_loss", "rnnt_loss", "ssim_loss"}


@every_loss
@only(NUMPY, GPU)
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((70_001, 5), BF16, ""),
        ((1500, 1001), F32, ""),
        ((300, 4099), F16, ""),
        ((3001, 200), F32, "fortran"),
    ],
    ids=["short", "medium", "long", "transposed"],
)
def test_large_arrays(backend, loss, shape, dtype, layout):
    problem = draw(loss, shape, dtype, layout)
    assert_same_bits(verify(problem, backend, FUSED), problem.results(backend, FUSED))


@every_loss
@only(NUMPY)
def test_gradients_are_those_of_the_value(backend, loss):
    """Finite differences need no second implementation, so they check the oracle too."""
    if loss.name == "complete_box_iou_loss":
        pytest.skip("its definition holds one factor constant in the gradient")
    for turn, options in enumerate(options_in_turn(loss)):
        problem = loss.draw((7, 6), F64, sample_weight=Random(), wrt=loss.gradients, **options)
        gradients = problem.results(backend, FUSED)[loss.results :]
        for name, gradient in zip(loss.gradients, gradients, strict=True):
            x = problem.inputs[name]
            # At an end of its domain, an input has no neighbours on one side.
            direction = np.random.default_rng(turn).standard_normal(x.shape) * (x != x.round())

            def value(moved, problem=problem, name=name):
                return np.sum(problem.but(**{name: moved}).results(backend))

            slope = oracles.directional_derivative(value, x, direction)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)
