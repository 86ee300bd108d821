"""`out` and `workspace`: guard cells, garbage, writing in place and overlaps."""

import numpy as np
import pytest

from tests.arrays import F32, FLOATS, arrange, extent
from tests.backends import EMULATOR, GPU, only
from tests.cases import CASES, SMALL, UNBUCKETED, indices
from tests.checks import assert_close, assert_same_bits, download, verify
from tests.operators import FOCAL, REPRESENTATIVES, TRIPLET, Random, draw_getitem
from tests.oracles import getitem_reference, loss_reference
from tests.problems import BACKWARD, FUSED, GETITEM, VALUE, leaves

GUARD = 256
every_loss = pytest.mark.parametrize("loss", REPRESENTATIVES.values(), ids=str)


class Guarded:
    """An array in the middle of a buffer of random bytes."""

    def __init__(self, backend, shape, dtype, strides, offset=GUARD):
        low, high = extent(shape, strides, dtype.itemsize)
        self._backend, self._layout = backend, (shape, dtype, offset - low, strides)
        self._before = np.random.default_rng(0).integers(0, 256, offset + high - low + GUARD, "u1")
        self._memory = backend.asarray(self._before)
        self.array = backend.view(self._memory, *self._layout)

    def assert_nothing_else_changed(self):
        after = self._backend.asnumpy(self._memory)
        shape, dtype, offset, strides = self._layout
        for memory in (self._before, after):
            np.ndarray(shape, dtype, memory, offset, strides)[...] = 0
        assert_same_bits(after, self._before)


def map_results(function, results):
    if isinstance(results, tuple):
        return tuple(map_results(function, part) for part in results)
    return function(results)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_results_fill_out_and_touch_nothing_around_it(backend, case):
    """The workspace is as small as allowed, full of garbage, and one byte past alignment."""
    problem = case.problem()
    with backend.shrunk(case.device, case.wave) as device:
        for method in case.methods:
            placed = problem.on(device)
            plain = placed.call(method)
            guards = []

            def guard(like, guards=guards):
                phase = like.data.ptr % 16 if backend.has_kernels else 0
                guards.append(Guarded(device, like.shape, like.dtype, like.strides, GUARD + phase))
                return guards[-1].array

            # What `accumulate` adds to is an input, and cannot be garbage.
            is_added = problem.options.get("accumulate")
            out = problem.on(device).options["out"] if is_added else map_results(guard, plain)
            nbytes = placed.call("workspace_size")
            guards.append(Guarded(device, (nbytes,), np.dtype("u1"), (1,), GUARD + 1))
            returned = placed.but(out=out, workspace=guards[-1].array).call(method)

            assert list(map(id, leaves(returned))) == list(map(id, leaves(out)))
            if problem.options.get("deterministic", True):
                assert_same_bits(download(device, out), download(device, plain))
            else:
                assert_close(device.asnumpy(out), getitem_reference(problem)["value"])
            for guarded in guards:
                guarded.assert_nothing_else_changed()


@every_loss
@pytest.mark.parametrize("layout", ["fortran", "stepped reversed"])
def test_out_in_another_layout_than_the_input(backend, loss, layout):
    problem = loss.draw((37, 24), wrt=loss.inputs[0])
    strides = arrange(problem.first, layout).strides
    guarded = Guarded(backend, (37, 24), F32, strides)
    _, gradient = problem.on(backend).but(out=(None, guarded.array)).call(FUSED)
    assert_close(backend.asnumpy(gradient), loss_reference(problem)[loss.inputs[0]])
    guarded.assert_nothing_else_changed()


def test_accumulate_touches_only_the_cells_addressed(backend):
    """Adding zero to the others would turn -0.0 into 0.0."""
    for count in (90, 7000):
        problem = draw_getitem((3000, 8), 2 * indices(1500, count), accumulate=True)
        with backend.shrunk(SMALL) as device:
            (result,) = verify(problem.but(out=np.full((3000, 8), -0.0, F32)), device)
        assert np.signbit(result[1::2]).all()


def test_accumulate_along_the_last_axis_touches_only_the_cells_addressed(backend):
    problem = draw_getitem((8, 3000), np.s_[:, 2 * indices(1500, 7000)], accumulate=True)
    with backend.shrunk(SMALL) as device:
        (result,) = verify(problem.but(out=np.full((8, 3000), -0.0, F32)), device)
    assert np.signbit(result[:, 1::2]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("held", [["anchor"], ["anchor", "positive"]], ids="-".join)
def test_few_long_groups_stay_within_the_workspace(gpu, held):
    """It takes a whole GPU for their partial sums to reach into the place of the rows' states."""
    problem = TRIPLET.draw((6, 2000, 1024), **{name: Random((6, 1, 1024)) for name in held})
    nbytes = problem.on(gpu).call("workspace_size")
    workspace = Guarded(gpu, (nbytes,), np.dtype("u1"), (1,), GUARD + 1)
    verify(problem.but(workspace=workspace.array), gpu, FUSED)
    workspace.assert_nothing_else_changed()


def check_in_workspace(problem, device, nbytes, strategy):
    workspace = Guarded(device, (nbytes,), np.dtype("u1"), (1,), GUARD + 1)
    placed = problem.on(device).but(workspace=workspace.array)
    assert f"scatter, {strategy}" in repr(placed.call("explain"))
    assert_close(device.asnumpy(placed.call()), getitem_reference(problem)["value"])
    workspace.assert_nothing_else_changed()


@only(EMULATOR, GPU)
def test_a_workspace_for_a_whole_sort_serves_in_place_of_buckets(backend):
    problem = draw_getitem((6000, 32), indices(6000, 7000))
    with backend.shrunk(UNBUCKETED) as device:
        least = problem.on(device).call("workspace_size")
    with backend.shrunk(SMALL) as device:
        ample = problem.on(device).call("workspace_size")
        for nbytes, strategy in ((least, "sorted"), (ample, "buckets")):
            check_in_workspace(problem, device, nbytes, strategy)


@only(EMULATOR, GPU)
def test_a_workspace_for_a_whole_sort_serves_many_indices_on_the_last_axis(backend):
    problem = draw_getitem((5, 2001), np.s_[:, indices(2001, 9001)])
    with backend.shrunk(SMALL) as device:
        ample = problem.on(device).call("workspace_size")
        for nbytes, strategy in ((ample - 1, "sorted"), (ample, "across")):
            check_in_workspace(problem, device, nbytes, strategy)


@only(EMULATOR, GPU)
def test_a_workspace_for_one_layout_of_getitem_serves_another(backend):
    plain, crosswise = (
        draw_getitem((7000, 9), indices(7000, 7000), F32, x) for x in ("", "fortran")
    )
    with backend.shrunk(UNBUCKETED) as device:
        least, ample = (x.on(device).call("workspace_size") for x in (plain, crosswise))
        assert ample >= least + crosswise.first.nbytes
        for nbytes, strategy in ((least, "sorted"), (ample, "sorted")):
            check_in_workspace(crosswise, device, nbytes, strategy)
        with pytest.raises(ValueError, match=f"workspace.*{ample}.*{least - 1}"):
            crosswise.on(device).but(workspace=device.asarray(np.zeros(least - 1, "u1"))).call()


def can_be_overwritten(case):
    problem = case.problem()
    loss = REPRESENTATIVES.get(problem.operator)
    return (
        loss
        and {FUSED, BACKWARD} & set(case.methods)
        and all(problem.inputs[name].dtype in FLOATS for name in loss.wrt(problem))
    )


@pytest.mark.parametrize("case", list(filter(can_be_overwritten, CASES)), ids=lambda case: case.id)
def test_gradients_can_overwrite_their_inputs(backend, case):
    problem, method = case.problem(), FUSED if FUSED in case.methods else BACKWARD
    names = REPRESENTATIVES[problem.operator].wrt(problem)
    expected = loss_reference(problem)
    with backend.shrunk(case.device, case.wave) as device:
        placed = problem.but(wrt=names).on(device)
        out = tuple(placed.inputs[name] for name in names)
        results = download(
            device, placed.but(out=(None, out) if method == FUSED else out).call(method)
        )
    for name, result in zip(("value", *names)[method != FUSED :], results, strict=True):
        assert_close(result, expected[name], what=name)


def test_the_loss_can_overwrite_its_logits(backend):
    problem = FOCAL.draw((37, 24))
    placed = problem.on(backend)
    assert_same_bits(
        download(backend, placed.but(out=placed.first).call()), problem.results(backend)
    )


def assert_refused(backend, placed, method):
    inputs = tuple(x for x in leaves(placed.inputs) if isinstance(x, backend.array_type))
    before = download(backend, inputs)
    with pytest.raises(ValueError, match="overlaps"):
        placed.call(method)
    assert_same_bits(download(backend, inputs), before)


OVERLAPS = {
    "next-element": (4, (96, 4)),
    "next-row": (96, (96, 4)),
    "last-element": (37 * 96 - 4, (96, 4)),
    "transposed": (0, (4, 37 * 4)),
    "reversed": (36 * 96, (-96, 4)),
    "itself": (37 * 96, (48, 4)),
}


@pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])
@pytest.mark.parametrize(("offset", "strides"), OVERLAPS.values(), ids=OVERLAPS)
def test_an_overlapping_out_is_refused(backend, operator, offset, strides):
    if operator == GETITEM:
        problem, method = draw_getitem((37, 24), indices(37, 37)), VALUE
    else:
        problem, method = (
            REPRESENTATIVES[operator].draw((37, 24), wrt=REPRESENTATIVES[operator].inputs[0]),
            BACKWARD,
        )
    memory = backend.asarray(np.tile(problem.first.ravel(), 2).view("u1"))
    first = {next(iter(problem.inputs)): backend.view(memory, (37, 24), F32)}
    placed = problem.on(backend).but(**first)
    placed = placed.but(out=backend.view(memory, (37, 24), F32, offset, strides))
    assert_refused(backend, placed, method)


@every_loss
def test_overlap_is_checked_on_a_warm_call(backend, loss):
    problem = loss.draw((37, 24), wrt=loss.inputs[0])
    expected = problem.results(backend, BACKWARD)
    memory = backend.asarray(np.tile(problem.first.ravel(), 2).view("u1"))
    placed = problem.on(backend).but(**{loss.inputs[0]: backend.view(memory, (37, 24), F32)})
    adjacent, shifted = (backend.view(memory, (37, 24), F32, rows * 96) for rows in (37, 1))
    assert_same_bits(download(backend, placed.but(out=adjacent).call(BACKWARD)), expected)
    assert_refused(backend, placed.but(out=shifted), BACKWARD)


def test_columns_of_one_array_do_not_count_as_overlapping(backend):
    problem = FOCAL.draw((37, 24))
    memory = backend.asarray(np.hstack([problem.first, problem.first]).ravel().view("u1"))
    left, right = (backend.view(memory, (37, 24), F32, at, (192, 4)) for at in (0, 96))
    result = problem.on(backend).but(logits=left, out=right).call()
    assert_close(backend.asnumpy(result), loss_reference(problem)["value"])


def test_a_gradient_can_overwrite_another_input(backend):
    problem = TRIPLET.draw((37, 24))
    placed = problem.on(backend)
    anchor, positive, negative = placed.inputs.values()
    rotated = placed.but(out=(positive, negative, anchor))
    assert_same_bits(download(backend, rotated.call(BACKWARD)), problem.results(backend, BACKWARD))


def test_one_array_for_two_results_is_refused(backend):
    placed = FOCAL.draw((37, 24)).on(backend)
    out = backend.asarray(np.zeros((37, 24), F32))
    with pytest.raises(ValueError, match="overlaps"):
        placed.but(out=(out, out)).call(FUSED)


def test_getitem_into_its_own_gradient_is_refused(backend):
    problem = draw_getitem((37, 24), indices(37, 37))
    placed = problem.on(backend)
    assert_refused(backend, placed.but(out=placed.first), VALUE)


def needing_a_workspace(operator):
    if operator == GETITEM:
        return draw_getitem((3000, 24), indices(3000, 7000))
    return REPRESENTATIVES[operator].draw((3000, 24), reduction="sum")


@only(EMULATOR, GPU)
@pytest.mark.parametrize("operator", [*REPRESENTATIVES, GETITEM])
def test_a_workspace_that_is_short_or_overlaps_is_refused(backend, operator):
    problem = needing_a_workspace(operator)
    with backend.shrunk(UNBUCKETED) as device:
        placed = problem.on(device)
        nbytes = placed.call("workspace_size")
        padded = np.concatenate([problem.first.ravel().view("u1"), np.zeros(nbytes, "u1")])
        memory = device.asarray(padded)
        first = device.view(memory, problem.first.shape, F32)
        placed = placed.but(**{next(iter(problem.inputs)): first})

        def call(length, offset):
            return placed.but(workspace=device.view(memory, (length,), "u1", offset)).call()

        assert_same_bits(download(device, call(nbytes, first.nbytes)), problem.results(device))
        with pytest.raises(ValueError, match=f"workspace.*{nbytes}.*{nbytes - 1}"):
            call(nbytes - 1, first.nbytes)
        with pytest.raises(ValueError, match=r"workspace.*overlaps|overlaps workspace"):
            call(nbytes, 0)
