"""The table of cases against the oracles, on every backend."""

import pytest

from cupyloss._core import blocks
from cupyloss._plan import builder
from cupyloss._plan.scatter import mask
from cupyloss._plan.scatter.builder import ScatterBuilder
from tests.backends import EMULATOR, GPU, NUMPY, EmulatorBackend, forget_plans, only
from tests.cases import CASES
from tests.checks import assert_same_bits, verify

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
        looping = ("assign", "atomics", "pad", "sorted_sums", "carries", "across", "transpose")
        if skeleton.file.removeprefix("scatter/") in looping:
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
