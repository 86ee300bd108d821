"""The table of cases against the oracles, on every backend."""

import numpy as np
import pytest

from cupyloss._cpu import blocks
from cupyloss._planners import builder, mask
from cupyloss._planners.scatter_builder import ScatterBuilder
from tests import oracles
from tests.arrays import F64
from tests.backends import EMULATOR, GPU, NUMPY, EmulatorBackend, forget_plans, only
from tests.cases import CASES
from tests.checks import assert_same_bits, verify
from tests.operators import LOSSES, Random
from tests.problems import FUSED

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def check_twice(case, backend, second_backend):
    problem = case.problem()
    for method in case.methods:
        results = verify(problem, backend, method)
        if problem.options.get("deterministic", True):
            assert_same_bits(problem.results(second_backend, method), results)
        else:
            verify(problem, second_backend, method)


@every_case
@only(NUMPY, GPU)
def test_case(case, backend):
    """The first call makes the plan, and the second reuses it."""
    with backend.shrunk(case.device):
        check_twice(case, backend, backend)


@every_case
@only(NUMPY)
def test_case_in_many_blocks(case, backend, monkeypatch):
    """Most cases would fit in one of the CPU's blocks. Here long rows take several."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 200)
    forget_plans()
    try:
        verify(case.problem(), backend, case.methods[-1])
    finally:
        forget_plans()


@every_case
@pytest.mark.emulator
def test_case_in_both_thread_orders(case):
    forwards, backwards = (EmulatorBackend(case.wave, r, **case.device) for r in (False, True))
    check_twice(case, forwards, backwards)


@every_case
@only(EMULATOR, GPU)
def test_case_on_a_grid_too_small_for_its_tasks(case, backend, monkeypatch):
    """Kernels loop over what the largest grid leaves, which otherwise takes gigabytes to see."""
    launch = ScatterBuilder.launch

    def launch_few(self, purpose, skeleton, geometry, blocks, *more, **config):
        # The other kernels of getitem take one task a block, and never have that many.
        if skeleton[0].removeprefix("scatter_") in ("simple", "pad", "sorted", "carries", "across"):
            blocks = min(blocks, 3)
        launch(self, purpose, skeleton, geometry, blocks, *more, **config)

    monkeypatch.setattr(ScatterBuilder, "launch", launch_few)
    for planner in (builder, mask):
        monkeypatch.setattr(planner, "MAX_BLOCKS", 3)
    forget_plans()
    try:
        with backend.shrunk(case.device, case.wave) as device:
            verify(case.problem(), device, case.methods[-1])
    finally:
        forget_plans()


@pytest.mark.parametrize("loss", LOSSES.values(), ids=str)
@only(NUMPY, GPU)
def test_gradients_are_those_of_the_value(loss, backend):
    """Finite differences need no second implementation, so they check the oracle too."""
    for turn in range(3):
        options = {name: values[turn % len(values)] for name, values in loss.options.items()}
        problem = loss.draw(
            (7, 6), F64, reduction="mean", sample_weight=Random(), wrt=loss.gradients, **options
        )
        _, *gradients = problem.results(backend, FUSED)
        for name, gradient in zip(loss.gradients, gradients, strict=True):
            x = problem.inputs[name]
            direction = np.random.default_rng(turn).standard_normal(x.shape)
            if name == "targets":
                # Targets of exactly 0 or 1 have no neighbours on one side.
                direction *= (x > 0) & (x < 1)

            def value(moved, problem=problem, name=name):
                return problem.but(**{name: moved}).results(backend)[0]

            slope = oracles.directional_derivative(value, x, direction)
            assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-8)
