"""A backward pass that takes up the workspace of its forward pass, as under autograd."""

from dataclasses import replace

import numpy as np
import pytest

from cupyloss._call.library import describe, library_of
from cupyloss._call.losses import collect
from cupyloss._call.numbers import numbers_of
from cupyloss._call.prepared import calls_of
from cupyloss._core.problem import Stage
from cupyloss._core.request import request_for
from cupyloss._plan.tuning import CDNA
from tests import test_ctc, test_dice, test_rnnt
from tests.arrays import BF16
from tests.backends import EmulatorBackend
from tests.checks import assert_close
from tests.losses import JENSEN_SHANNON
from tests.operators import CROSS_ENTROPY, MULTI_MARGIN, Random
from tests.problems import FUSED

pytestmark = pytest.mark.emulator
PROBLEMS = {
    "a mean by weight": CROSS_ENTROPY.draw(
        (40, 301), BF16, weight=Random(), ignore_index=0, reduction="mean"
    ),
    "split rows": MULTI_MARGIN.draw((2, 70_000), reduction="none"),
    "a first sweep": JENSEN_SHANNON.draw((40, 300), reduction="none"),
    "dice": test_dice.CASES["labels"],
    "ctc": test_ctc.CASES["mean"],
    "rnnt": test_rnnt.CASES["mean"],
}


def run(backend, problem, method, stage, workspace=None):
    spec = problem.function._spec
    request, call = (
        request_for(spec, method),
        spec.bind(tuple(problem.inputs.values()), problem.options),
    )
    form, given = collect(request, call, None)
    kinds, sizes = describe(given, backend.runtime)
    calls = calls_of(form._replace(stage=stage), kinds, library_of(backend.runtime))
    loaded, ((allocate, arguments),), per_count = calls.prepared[sizes]
    assert loaded.shares_workspace
    result = allocate(*arguments)
    workspace = workspace or backend.runtime.scratch(loaded.workspace_nbytes)
    addresses = [x.data.ptr for x in (*given.values(), result)]
    loaded.launch([*addresses, workspace.ptr], numbers_of(call, None).for_kernel(per_count), 0)
    return backend.asnumpy(result), workspace


@pytest.mark.parametrize("case", PROBLEMS)
def test_two_stages_give_what_one_call_does(case):
    tuning = replace(CDNA, kept_row_columns=256, one_block_elements=1)
    backend = EmulatorBackend(64, multiprocessors=2, max_threads=256, tuning=tuning)
    expected, placed = PROBLEMS[case].results(backend, FUSED), PROBLEMS[case].on(backend)
    value, workspace = run(backend, placed, "value", Stage.FORWARD)
    assert_close(value, expected[0])
    for _ in range(2):
        gradient, _ = run(backend, placed, "backward", Stage.BACKWARD, workspace)
        tolerance = 1e-2 if gradient.dtype == BF16 else 1e-5
        actual, wanted = (x.astype(float) for x in (gradient, expected[1]))
        # The stages sum in another order, which shows where an element is a small difference.
        floor = 2 * np.finfo(np.float32).eps * np.abs(wanted).max()
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=floor)
