"""CTC has kernels of its own, so its layouts are tested here beside its maths."""

import tracemalloc
from itertools import groupby, product
from unittest.mock import patch

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from cupyloss._losses.ctc import _ctc_as_given
from cupyloss._losses.ctc import lengths as reading
from cupyloss._plan import losses as planner
from tests import oracles
from tests.arrays import BF16, F32, F64, arrange
from tests.backends import EMULATOR, FUSING, GPU, NUMPY, NumpyBackend, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import functional, torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, OnHost, Problem


def draw(frames, batch, classes, longest, dtype=F32, layout="", **options):
    """The first sample is as long as can be, and the last has no labels."""
    rng, blank = np.random.default_rng(0), options.get("blank", 0)
    lengths = rng.integers(0, longest + 1, batch)
    lengths[-1:], lengths[:1] = 0, longest
    inputs = {
        "logits": arrange(
            (2 * rng.standard_normal((frames, batch, classes))).astype(dtype), layout
        ),
        "labels": rng.choice(np.delete(np.arange(classes), blank), (batch, longest)),
        "input_lengths": rng.integers(np.minimum(2 * lengths, frames), frames + 1).astype(np.int32),
        "label_lengths": lengths,
    }
    return Problem("ctc_loss", inputs, options)


def verify(problem, backend):
    x = torch().tensor(problem.first.astype(F64), requires_grad=True)
    others = [torch().tensor(array) for array in list(problem.inputs.values())[1:]]
    options = {k: v for k, v in problem.options.items() if k != "grad_output"}
    value = functional().ctc_loss(x.log_softmax(2), *others, **options)
    (value * torch().tensor(problem.options.get("grad_output", 1.0))).sum().backward()
    results = problem.results(backend, FUSED)
    for result, expected in zip(results, (value.detach(), x.grad), strict=True):
        assert_close(result, expected.numpy(), F64 if problem.first.dtype == F64 else F32)
    return results


CASES = {
    "mean": draw(20, 5, 7, 6),
    "many repeats": draw(24, 3, 2, 9, F64, blank=1, reduction="sum"),
    "batch first": draw(
        12, 4, 300, 5, BF16, "fortran", reduction="none", grad_output=np.arange(4.0)
    ),
    "impossible": draw(6, 4, 3, 6, zero_infinity=True),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_pytorchs(backend, case):
    verify(CASES[case], backend)


def test_more_states_than_threads(backend):
    with backend.shrunk({"max_threads": 64, "shared_per_block": 1024}) as small:
        verify(draw(90, 2, 5, 40), small)


@only(NUMPY, GPU)
@pytest.mark.parametrize("shape", [(500, 32, 1024, 100), (3000, 2, 30, 1100), (9, 5000, 4, 3)])
def test_large_batches_have_the_same_bits_on_every_run(backend, shape):
    problem = draw(*shape)
    results = verify(problem, backend)
    assert_same_bits(problem.results(backend, FUSED), results)
    assert_same_bits(problem.results(backend, BACKWARD), results[1:])


def test_it_is_the_sum_over_all_paths(backend):
    logits, labels = np.array([[0, 1, -np.inf], [80, 0, 0], [0, 2, -300], [1, 0, 0]], F32), [1, 2]
    rows = [[mpmath.exp(float(x)) for x in row] for row in logits]
    total = mpmath.fsum(
        mpmath.fprod(row[c] / mpmath.fsum(row) for row, c in zip(rows, path, strict=True))
        for path in product(range(3), repeat=len(rows))
        if [c for c, _ in groupby(path) if c] == labels
    )
    arrays = map(np.asarray, (logits[:, None], [labels], [4], [2]))
    value, gradient = Problem("ctc_loss", dict(enumerate(arrays)), {"reduction": "sum"}).results(
        backend, FUSED
    )
    assert_allclose(value, float(-mpmath.log(total)), rtol=1e-6)
    assert np.isfinite(gradient).all() and gradient[0, 0, 2] == 0


@only(NUMPY, FUSING, GPU)
def test_huge_equal_logits_are_a_uniform_guess(backend):
    arrays = map(np.asarray, (np.full((2, 1, 2), -1e9, F32), [[1]], [2], [1]))
    value, gradient = Problem("ctc_loss", dict(enumerate(arrays))).results(backend, FUSED)
    assert_allclose(value, np.log(4 / 3), rtol=1e-6)
    assert_allclose(gradient, np.full((2, 1, 2), [1 / 6, -1 / 6]), rtol=1e-5)


def test_the_gradient_is_that_of_the_value():
    problem = draw(9, 3, 4, 3, F64, sample_weight=[1, 2, 3])
    direction = np.random.default_rng(1).standard_normal(problem.first.shape)
    slope = oracles.directional_derivative(
        lambda x: problem.but(logits=x).call(), problem.first, direction
    )
    assert np.vdot(problem.call(BACKWARD), direction) == pytest.approx(slope, rel=1e-6)


def test_too_few_frames(backend):
    logits = np.array([[0, 1, 0], [1, 0, 0], [0, 2, 0]], F32)[:, None].repeat(4, 1)
    arrays = map(np.asarray, (logits, [[1, 1]] * 4, [3, 2, 0, 0], [2, 2, 1, 0]))
    problem = Problem("ctc_loss", dict(enumerate(arrays)), {"reduction": "none"})
    value, gradient = problem.results(backend, FUSED)
    assert_allclose(value, [1.34243419, np.inf, np.inf, 0], rtol=1e-6)
    assert np.isnan(gradient[:2, 1]).all() and not gradient[2:, 1:].any()
    value, gradient = problem.but(zero_infinity=True).results(backend, FUSED)
    assert_allclose(value, [1.34243419, 0, 0, 0], rtol=1e-6)
    assert not gradient[:, 1:].any()


def test_padding_and_masked_samples_may_hold_anything(backend):
    clean = CASES["mean"].but(sample_weight=np.array([1, 0, 1, 1, 1], F32))
    logits, labels, frames, lengths = (x.copy() for x in clean.inputs.values())
    logits[np.arange(20)[:, None] >= frames], labels[np.arange(6) >= lengths[:, None]] = (
        np.nan,
        -100,
    )
    logits[:, 1], labels[1], frames[1] = np.inf, 99, 1000
    spoiled = clean.but(logits=logits, labels=labels, input_lengths=frames, check=True)
    for result, expected in zip(
        *(x.results(backend, FUSED) for x in (spoiled, clean)), strict=True
    ):
        assert_array_equal(result, expected)


def test_an_upstream_of_0_masks_whatever_the_sample_holds(backend):
    clean = draw(20, 5, 7, 6, reduction="none", grad_output=np.array([0, 0, 1, 0, 2], F32))
    logits, labels, frames, lengths = (x.copy() for x in clean.inputs.values())
    # The first sample cannot be aligned, and the NaN of the second must stay within it.
    frames[0], logits[:, 1] = 2, np.nan
    spoiled = clean.but(logits=logits, input_lengths=frames)
    value, gradient = spoiled.results(backend, FUSED)
    assert value[0] == np.inf and np.isnan(value[1]) and np.isfinite(value[2:]).all()
    assert_array_equal(gradient, clean.results(backend, FUSED)[1])
    assert not spoiled.but(grad_output=0.0).results(backend, FUSED)[1].any()
    labels[0], lengths[3] = 99, -1
    spoiled = spoiled.but(labels=labels, label_lengths=lengths, check=True)
    assert_array_equal(spoiled.results(backend, BACKWARD)[0], gradient)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("labels", 7),
        ("labels", 0),
        ("input_lengths", 21),
        ("label_lengths", 7),
        ("label_lengths", -1),
    ],
)
def test_a_bad_label_or_length_spoils_its_own_sample_or_is_refused(backend, name, value):
    problem = draw(20, 5, 7, 6, reduction="none")
    problem.inputs[name][0] = value
    with pytest.raises(IndexError, match=rf"{name}\[0.* is {value}"):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        value, gradient = problem.results(backend, FUSED)
        assert np.isnan(value[0]) and np.isnan(gradient[0, 0]).all()
        assert np.isfinite(value[1:]).all() and np.isfinite(gradient[:, 1:]).all()


def test_labels_may_follow_each_other_in_one_run(backend):
    problem = CASES["mean"]
    labels, lengths = problem.inputs["labels"], problem.inputs["label_lengths"]
    run = labels[np.arange(6) < lengths[:, None]]
    assert_same_bits(
        problem.but(labels=run).results(backend, FUSED), problem.results(backend, FUSED)
    )
    with pytest.raises(IndexError, match="must add up"):
        problem.but(labels=run[1:]).results(backend)


def padded(problem, width):
    labels = problem.inputs["labels"]
    return problem.but(labels=np.pad(labels, [(0, 0), (0, width - labels.shape[1])]))


def with_host_lengths(problem):
    return problem.but(**{k: OnHost(x) for k, x in problem.inputs.items() if "lengths" in k})


def one_long_sample(frames, batch, classes, longest):
    problem = draw(frames, batch, classes, longest)
    _, _, own_frames, lengths = problem.inputs.values()
    lengths[:], own_frames[:] = np.arange(batch) % 3, 4 + np.arange(batch) % 2
    lengths[batch // 2], own_frames[batch // 2] = longest, frames
    return problem


def workspace(problem, backend):
    """The bytes that a call would take, as `explain` plans it."""
    with patch.object(planner, "plan", wraps=planner.plan) as plan:
        cl.ctc_loss.explain(*problem.on(backend).inputs.values(), method=FUSED)
    return planner.plan(*plan.call_args.args).workspace.nbytes


@only(EMULATOR, GPU)
def test_the_lattice_follows_the_lengths(backend):
    tight = draw(800, 32, 32, 40)
    for problem in (padded(tight, 2000), with_host_lengths(padded(tight, 80))):
        assert workspace(problem, backend) <= workspace(tight, backend) < 40e6
    # The cells of the long sample alone take 16 MB, and 32 such samples half a gigabyte.
    assert workspace(one_long_sample(1500, 32, 32, 300), backend) < 24e6


@only(EMULATOR, GPU)
def test_a_workspace_has_room_for_any_lengths(backend):
    problem = padded(draw(100, 4, 5, 8), 200)
    full = problem.but(input_lengths=np.full(4, 100), label_lengths=np.full(4, 200))
    short, long = (with_host_lengths(x).on(backend).inputs.values() for x in (problem, full))
    assert cl.ctc_loss.workspace_size(*short) == cl.ctc_loss.workspace_size(*long)


@only(EMULATOR, GPU)
@pytest.mark.parametrize("batch", [5, 300])
def test_a_smaller_lattice_gives_the_same_bits(backend, monkeypatch, batch):
    problems = [padded(x, 30) for x in (draw(12, 5, 7, 6), one_long_sample(12, batch, 7, 6))]
    # With the same layouts and other lengths, nothing of the last call's bounds may be left.
    for frames, labels in ((9, 4), (13, 1)):
        lengths = {"input_lengths": np.full(batch, frames, np.int32)}
        problems.append(problems[1].but(**lengths, label_lengths=np.full(batch, labels)))
    expected = [(workspace(x, backend), x.results(backend, FUSED)) for x in problems]
    monkeypatch.setattr(reading, "_WORTH_A_LOOK", 1)
    monkeypatch.setattr(reading, "_WORTH_A_WAIT", 1)
    for problem, (nbytes, results) in zip(problems, expected, strict=True):
        assert workspace(problem, backend) < nbytes
        for result, wanted in zip(problem.results(backend, FUSED), results, strict=True):
            assert_array_equal(result, wanted)


@only(EMULATOR)
def test_a_small_lattice_is_not_worth_a_wait(backend):
    placed = padded(CASES["mean"], 400).on(backend)
    with patch.object(backend.runtime, "download") as download:
        placed.call(FUSED)
    download.assert_not_called()


def test_the_cpu_works_on_no_padding():
    """Its lattice holds every state that it visits, so its memory shows its work too."""
    problem = padded(one_long_sample(600, 64, 4, 100), 2000)
    verify(problem, NumpyBackend())
    tracemalloc.start()
    problem.call(FUSED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A padded lattice would take 120 MB.
    assert peak < 12e6


@pytest.mark.gpu
def test_a_graph_captures_a_large_lattice_and_replays_on_other_lengths(gpu):
    problem = padded(draw(100, 8, 5, 6), 5000)
    longer = problem.but(
        labels=np.tile([1, 2], (8, 2500)),
        input_lengths=np.full(8, 100, np.int32),
        label_lengths=np.full(8, 20),
    )
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        placed = problem.on(gpu)
        placed.call(FUSED)
        stream.begin_capture()
        try:
            results = placed.call(FUSED)
        finally:
            graph = stream.end_capture()
        for name, array in placed.inputs.items():
            array.set(longer.inputs[name])
        graph.launch(stream)
        for result, expected in zip(results, longer.results(gpu, FUSED), strict=True):
            assert_array_equal(gpu.asnumpy(result), expected)


def tensors_of(problem, device):
    logits, *others = (torch().tensor(x, device=device) for x in problem.inputs.values())
    return logits.requires_grad_(), *others


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["cupyloss.torch", "cupyloss.torch.nn.functional"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_pytorchs_memory_follows_the_lengths(cuda, module, home):
    function, memory = library(module).ctc_loss, torch().cuda
    for problem in (padded(draw(800, 32, 32, 40), 2000), one_long_sample(1500, 32, 32, 300)):
        logits, labels, *lengths = tensors_of(problem, cuda)
        logs = logits.detach().log_softmax(2).requires_grad_()
        before = memory.memory_allocated()
        memory.reset_peak_memory_stats()
        value = function(logs, labels, *(x.to(home) for x in lengths))
        value.backward()
        assert memory.max_memory_allocated() - before < 50e6
        exact = problem.but(logits=problem.first.astype(F64)).call(FUSED)
        for result, expected in zip((value, logs.grad), exact, strict=True):
            error = np.abs(result.detach().cpu().numpy() - expected).max()
            assert error < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("route", ["eager", "compiled", "drop-in"])
def test_tensors_take_labels_in_one_run(device, route):
    problem = draw(20, 5, 7, 6, F64)
    logits, labels, frames, lengths = tensors_of(problem, device)
    function = library("cupyloss.torch" + ".nn.functional" * (route == "drop-in")).ctc_loss
    if route == "compiled":
        function = torch().compile(function, backend="aot_eager", fullgraph=True)
    run = labels[torch().arange(6, device=device) < lengths[:, None]]
    value = function(logits.log_softmax(2), run, frames, lengths.cpu())
    value.backward()
    for result, expected in zip((value, logits.grad), problem.call(FUSED), strict=True):
        assert_close(result.detach().cpu().numpy(), expected)


def test_pytorchs_form_takes_the_blank_as_a_label(backend):
    problem = draw(12, 3, 4, 4, F64, reduction="sum")
    problem.inputs["labels"][:] = [0, 2, 0, 1]
    problem.inputs["label_lengths"][:], problem.inputs["input_lengths"][:] = [4, 2, 4], 12
    logits, *others = tensors_of(problem, "cpu")
    logs = logits.log_softmax(2)
    expected = functional().ctc_loss(logs, *others, reduction="sum")
    expected.backward()
    inputs = problem.but(logits=logs.detach().numpy()).on(backend).inputs.values()
    results = _ctc_as_given.value_and_grad(*inputs, blank=0, zero_infinity=False, reduction="sum")
    for result, wanted in zip(results, (expected.detach(), logits.grad), strict=True):
        assert_close(backend.asnumpy(result), wanted.numpy())


def test_the_gradient_may_overwrite_the_logits(backend):
    placed = CASES["mean"].on(backend)
    placed.but(out=placed.first).call(BACKWARD)
    assert_same_bits([backend.asnumpy(placed.first)], CASES["mean"].results(backend, BACKWARD))


def test_no_samples(backend):
    value, gradient = draw(5, 0, 3, 2).results(backend, FUSED)
    assert np.isnan(value) and gradient.shape == (5, 0, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": np.zeros((20, 7))}, "time, batch, classes"),
        ({"labels": np.ones((4, 6), int)}, "batch, longest"),
        ({"input_lengths": np.ones(5)}, "integer dtype"),
        ({"label_lengths": [1, 2]}, "label_lengths must broadcast"),
        ({"blank": 7}, "blank must be"),
    ],
)
def test_mistakes(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        CASES["mean"].but(**change).call()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_dask_chunks_along_the_batch(reduction):
    array, (logits, labels, *lengths) = (
        library("dask.array"),
        draw(20, 5, 7, 6, F64).inputs.values(),
    )
    chunked = array.from_array(logits, (8, 2, 4)), array.from_array(labels, (3, 2)), *lengths
    expected = cl.ctc_loss.value_and_grad(logits, labels, *lengths, reduction=reduction)
    lazy = (
        *cl.ctc_loss.value_and_grad(*chunked, reduction=reduction),
        cl.ctc_loss(*chunked, reduction=reduction),
    )
    for result, wanted in zip(lazy, (*expected, expected[0]), strict=True):
        assert_close(result.compute()[...], wanted)
