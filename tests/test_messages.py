"""A refusal says what to mend, writes nothing, and does not depend on what ran before."""

import numpy as np
import pytest

from tests.backends import EMULATOR, GPU, NUMPY, forget_plans, only
from tests.checks import assert_same_bits
from tests.mistakes import MISTAKES, valid
from tests.operators import REPRESENTATIVES, Random
from tests.problems import GETITEM, OnHost, leaves, map_arrays

every_operator = pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])


@pytest.mark.parametrize("mistake", MISTAKES, ids=str)
def test_mistake(backend, mistake):
    problem, method = valid(mistake.operator)
    good = problem.on(backend)
    out = good.call(method)
    expected = [backend.asnumpy(array) for array in leaves(out)]
    changes = map_arrays(backend.asarray, mistake.changes)
    # An `out` cannot be shared with a call that has another structure or runs elsewhere.
    has_own_out = {"out", "wrt", "reduction"} & changes.keys() or "-input" in mistake.id
    bad = good.but(**changes) if has_own_out else good.but(out=out, **changes)

    forget_plans()
    with pytest.raises(mistake.error) as cold:
        bad.call(method)
    assert [word for word in mistake.words if word not in str(cold.value)] == []
    assert_same_bits([backend.asnumpy(array) for array in leaves(out)], expected)

    for working in (good, good.but(out=out)):
        assert_same_bits([backend.asnumpy(x) for x in leaves(working.call(method))], expected)
    with pytest.raises(cold.type) as warm:
        bad.call(method)
    assert str(warm.value) == str(cold.value)


@only(EMULATOR, GPU)
@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (loss, name)
        for loss in REPRESENTATIVES.values()
        for name in (*loss.inputs, "sample_weight", "grad_output")
        if name != "labels"
    ],
    ids=str,
)
def test_a_numpy_array_among_device_ones(backend, loss, name):
    problem = loss.draw((37, 24), **{name: Random(on_host=True)}, reduction="none")
    with pytest.raises(TypeError, match=rf"{name} is on the host.*cupy\.asarray\({name}\)"):
        problem.results(backend, "value_and_grad")


@only(EMULATOR, GPU)
@every_operator
def test_out_and_workspace_are_never_uploaded(backend, operator):
    problem, _ = valid(operator)
    out = problem.on(backend).call()
    for name, array in {"out": backend.asnumpy(out), "workspace": np.zeros(2**16, "u1")}.items():
        with pytest.raises(TypeError, match=f"{name}.* is on the host"):
            problem.but(**{name: OnHost(array)}).results(backend)


@only(EMULATOR, GPU)
def test_a_device_index_for_a_host_gradient(backend):
    problem, _ = valid(GETITEM)
    with pytest.raises(TypeError, match=r"index.* is on the GPU"):
        problem.but(grad_output=OnHost(problem.first)).results(backend)


@only(NUMPY)
@every_operator
def test_a_read_only_out(backend, operator):
    problem, _ = valid(operator)
    out = problem.call()
    assert problem.but(out=out).call() is out
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"out.* is read-only"):
        problem.but(out=out).call()
