"""Generated problems against the oracles. Set CUPYLOSS_TEST_ROUNDS for a longer search."""

import os

import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from tests import strategies
from tests.backends import EMULATOR, GPU, NUMPY
from tests.checks import verify
from tests.losses import KNOWN, LABELLED_PROBE, SPARSE_FOCAL
from tests.operators import REPRESENTATIVES, TRIPLET
from tests.problems import GETITEM, HESSIAN, VALUE

# Nearly every example needs kernels of its own, so compile time sets these numbers. A round is one
# test with one seed, short enough for parallel workers to share the rounds evenly.
EXAMPLES = {"numpy": 100, "emulator": 7, "gpu": 12}
ROUNDS = {"numpy": 1, "emulator": 1, "gpu": 3}


def rounds(*backends):
    repeats = int(os.getenv("CUPYLOSS_TEST_ROUNDS", "1"))
    turns = [
        pytest.param(*backend.values, turn, marks=backend.marks)
        for backend in backends
        for turn in range(ROUNDS[backend.values[0]] * repeats)
    ]
    return pytest.mark.parametrize(("backend", "turn"), turns, indirect=["backend"])


def floors(problem):
    """The size of the terms in a value and in a gradient, which few samples can cancel by luck."""
    if problem.operator == GETITEM:
        return 1.0, 0.0
    first, options = problem.first, problem.options
    length = first.shape[options["axis"]] if "axis" in options else 1
    is_own_mean = options.get("reduction") == "mean" and "divisor" not in options
    samples = max(first.size // length, 1) if is_own_mean else 1
    distance = 4 * length ** (1 / options["p"]) if problem.operator == TRIPLET.name else 1.0
    return distance, 1 / (samples * length)


def search(backend, turn, problems, methods):
    @seed(turn)
    @settings(
        max_examples=EXAMPLES[backend.name],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # Shrinking would compile hundreds of kernels.
        phases=[Phase.generate] if backend.has_kernels else [Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(st.data())
    def run(data):
        problem, method = data.draw(problems), data.draw(st.sampled_from(methods))
        figures, wave = data.draw(strategies.devices), data.draw(st.sampled_from([32, 64]))
        if method == HESSIAN:
            # The oracle takes one backward pass for each class.
            assume(
                "axis" not in problem.options or problem.first.shape[problem.options["axis"]] < 300
            )
            problem = problem.but(reduction="none")
        with backend.shrunk(figures, wave) as device:
            verify(problem, device, method, floors=floors(problem))

    run()


@rounds(NUMPY)
@pytest.mark.parametrize("loss", KNOWN.values(), ids=str)
def test_every_loss(backend, turn, loss):
    search(backend, turn, strategies.loss_problems(loss), loss.methods[::-1])


@rounds(EMULATOR, GPU)
@pytest.mark.parametrize("loss", [*REPRESENTATIVES.values(), SPARSE_FOCAL, LABELLED_PROBE], ids=str)
def test_the_skeletons(backend, turn, loss):
    search(backend, turn, strategies.loss_problems(loss), loss.methods[::-1])


@rounds(NUMPY, EMULATOR, GPU)
def test_getitem(backend, turn):
    search(backend, turn, strategies.getitem_problems(), [VALUE])
