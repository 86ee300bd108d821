"""RNN-T has kernels of its own, so its layouts are tested here beside its maths."""

import importlib.util
import inspect
import pickle
from itertools import combinations

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from cupyloss._losses.rnnt import _rnnt_as_given, _rnnt_of_pairs
from tests import oracles
from tests.arrays import BF16, F16, F32, F64, arrange
from tests.backends import FUSING, GPU, NUMPY, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem


def draw(batch, frames, longest, classes, dtype=F32, layout="", **options):
    """The first sample is as long as can be, and the last has no labels."""
    rng, blank = np.random.default_rng(0), options.get("blank", 0)
    lengths, own_frames = rng.integers(0, longest + 1, batch), rng.integers(1, frames + 1, batch)
    lengths[-1:], lengths[:1], own_frames[:1] = 0, longest, frames
    logits = 2 * rng.standard_normal((batch, frames, longest + 1, classes), F32)
    inputs = {
        "logits": arrange(logits.astype(dtype), layout),
        "labels": rng.choice(np.delete(np.arange(classes), blank), (batch, longest)),
        "input_lengths": own_frames.astype(np.int32),
        "label_lengths": lengths,
    }
    return Problem("rnnt_loss", inputs, options)


def formula(logs, labels, frames, lengths, blank=0):
    """The losses of log-probabilities, for autograd. It goes by frames, and not by diagonals.

    Within a frame, a path that enters at column k and leaves at u has emitted the labels between.
    """
    losses = []
    for own, text, count, length in zip(logs, labels, frames, lengths, strict=True):
        own, start = own[:count, : length + 1], logs.new_zeros(count, 1)
        emitted = torch().cat([start, own[:, range(length), text[:length]].cumsum(1)], 1)
        sums = emitted[0] + own[0, :, blank]
        for labelled, blanks in zip(emitted[1:], own[1:, :, blank], strict=True):
            sums = (sums - labelled).logcumsumexp(0) + labelled + blanks
        losses.append(-sums[-1])
    return torch().stack(losses)


def reference(problem):
    x, *others = problem.inputs.values()
    x, options = torch().tensor(x.astype(F64), requires_grad=True), problem.options
    value = formula(x.log_softmax(3), *(y.tolist() for y in others), options.get("blank", 0))
    value = value * torch().tensor(options.get("sample_weight", 1.0))
    if (reduction := options.get("reduction", "mean")) != "none":
        value = getattr(value, reduction)()
    (value * torch().tensor(options.get("grad_output", 1.0))).sum().backward()
    return value.detach().numpy(), x.grad.numpy()


def verify(problem, backend):
    results = problem.results(backend, FUSED)
    for result, expected in zip(results, reference(problem), strict=True):
        assert_close(result, expected, F64 if problem.first.dtype == F64 else F32)
    return results


def of_one_sample(logits, labels, **options):
    arrays = logits[None], np.array([labels], int), np.int32([len(logits)]), np.array([len(labels)])
    return Problem("rnnt_loss", dict(zip(CASES["mean"].inputs, arrays, strict=True)), options)


UPSTREAM = np.array([0, 0, 1, 0, 2], F32)
CASES = {
    "mean": draw(5, 9, 6, 7),
    "more labels than frames": draw(3, 2, 9, 2, F64, blank=1, reduction="sum"),
    "1024 words and a blank": draw(2, 3, 2, 1025, BF16, blank=-1, sample_weight=np.float32([2, 3])),
    "not aligned": draw(3, 4, 3, 37, F32, "reversed misaligned"),
    "classes first": draw(
        4, 5, 3, 300, F16, "fortran", reduction="none", grad_output=np.arange(4.0)
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_the_formula(backend, case):
    verify(CASES[case], backend)


@pytest.mark.parametrize("classes", [2, 3, 4, 29, 32, 130, 700])
def test_any_vocabulary_in_a_view_of_larger_arrays(backend, classes):
    """Each cell has another alignment, which its gradient does not share."""
    problem = draw(3, 4, 3, classes)
    whole = np.full((3, 6, 7, classes + 3), np.nan, F32)
    whole[:, :4, :4, 1:-2] = problem.first
    longer = problem.but(logits=whole[:, :, :, 1:-2])
    value, gradient = longer.results(backend, FUSED)
    assert not gradient[:, 4:].any() and not gradient[:, :, 4:].any()
    for result, expected in zip(
        (value, gradient[:, :4, :4]), verify(problem, backend), strict=True
    ):
        assert_close(result, expected)


@pytest.mark.parametrize("wave", [32, 64])
def test_more_labels_than_threads(backend, wave):
    with backend.shrunk({"max_threads": 64, "narrow_limit": 2**30 * (wave == 32)}, wave) as small:
        verify(draw(3, 3, 140, 5), small)


@only(NUMPY, GPU)
@pytest.mark.parametrize("shape", [(4, 50, 20, 1025), (2, 5, 1100, 30), (2500, 2, 2, 4)])
def test_large_batches_have_the_same_bits_on_every_run(backend, shape):
    problem = draw(*shape)
    results = problem.results(backend, FUSED)
    exact = problem.but(logits=problem.first.astype(F64)).call(FUSED)
    assert_close(results[0], exact[0])
    assert_allclose(results[1], exact[1], atol=2e-5 * np.abs(exact[1]).max())
    assert_same_bits(problem.results(backend, FUSED), results)
    assert_same_bits(problem.results(backend, BACKWARD), results[1:])


@only(NUMPY, FUSING, GPU)
def test_a_long_utterance_keeps_its_digits(backend):
    """A float32 lattice would be off by a thousandth here, with sums near -5000."""
    problem = draw(1, 2000, 20 if backend.name == "emulator" else 150, 5)
    (value, gradient), exact = problem.results(backend, FUSED), reference(problem)
    assert_allclose(value, exact[0], rtol=2e-7)
    assert_allclose(gradient, exact[1], atol=2e-5)


def test_it_is_the_sum_over_all_paths(backend):
    logits, labels = draw(1, 3, 2, 3).first[0], [2, 1]
    logits[0, 0, 2], logits[1, 1], logits[2, 0, 1] = -np.inf, [80, 0, 0], -300
    total = 0
    for turns in combinations(range(4), 2):
        product = 1
        for step in range(5):
            u = sum(turn < step for turn in turns)
            row = [mpmath.exp(float(x)) for x in logits[step - u, u]]
            product *= row[labels[u] if step in turns else 0] / mpmath.fsum(row)
        total += product
    value, gradient = of_one_sample(logits, labels).results(backend, FUSED)
    assert_allclose(value, float(-mpmath.log(total)), rtol=1e-6)
    assert np.isfinite(gradient).all() and not gradient[0, 0, 1:].any()


def test_one_frame_emits_all_labels(backend):
    logits = np.array([[[0, 1], [0, 2], [1, 0]]], F32)
    assert_allclose(of_one_sample(logits, [1, 1]).results(backend, FUSED)[0], 0.753451386, 1e-6)


@only(NUMPY, FUSING, GPU)
def test_a_confident_sample_and_huge_logits_keep_their_digits(backend):
    logits = np.array([[[0, 30], [30, 0]]], F32)
    value, gradient = of_one_sample(logits, [1]).results(backend, FUSED)
    assert_allclose(value, 2 * np.exp(-30), rtol=1e-5)
    assert_allclose(gradient[0, 0], np.exp(-30) * np.array([[1, -1], [-1, 1]]), rtol=1e-5)
    value, gradient = of_one_sample(np.full((1, 2, 2), -1e9, F32), [1]).results(backend, FUSED)
    assert_allclose(value, np.log(4), rtol=1e-6)
    assert_allclose(gradient[0, 0], [[0.5, -0.5], [-0.5, 0.5]], rtol=1e-6)


def test_the_gradient_is_that_of_the_value():
    problem = draw(3, 5, 3, 4, F64, sample_weight=[1, 2, 3])
    direction = np.random.default_rng(1).standard_normal(problem.first.shape)
    slope = oracles.directional_derivative(
        lambda x: problem.but(logits=x).call(), problem.first, direction
    )
    assert np.vdot(problem.call(BACKWARD), direction) == pytest.approx(slope, rel=1e-6)


def test_samples_that_no_path_explains(backend):
    problem = draw(5, 9, 6, 7, reduction="none", grad_output=np.ones(5, F32))
    logits, _, frames, lengths = problem.inputs.values()
    frames[:], lengths[:], logits[0, 1, :, 0] = [3, 0, 0, 9, 9], [2, 1, 0, 6, 0], -np.inf
    value, gradient = problem.results(backend, FUSED)
    assert_array_equal(value[:3], [np.inf, np.inf, 0])
    assert np.isnan(gradient[0, :3, :3]).all() and np.isnan(gradient).sum() == 3 * 3 * 7
    assert not gradient[1:3].any() and np.isfinite(value[3:]).all()


def is_padding(problem):
    logits, _, frames, lengths = problem.inputs.values()
    t, u = np.ogrid[: logits.shape[1], : logits.shape[2]]
    return (t >= frames[:, None, None]) | (u > lengths[:, None, None])


def test_padding_and_masked_samples_may_hold_anything(backend):
    clean = CASES["mean"].but(sample_weight=np.array([1, 0, 1, 1, 1], F32))
    logits, labels, frames, lengths = (x.copy() for x in clean.inputs.values())
    logits[is_padding(clean)], labels[np.arange(6) >= lengths[:, None]] = np.nan, -100
    logits[1], labels[1], frames[1] = np.inf, 99, 1000
    spoiled = clean.but(logits=logits, labels=labels, input_lengths=frames, check=True)
    results = spoiled.results(backend, FUSED)
    assert_same_bits(results, verify(clean, backend))
    assert not results[1][is_padding(clean)].any()


def test_an_upstream_of_0_masks_whatever_the_sample_holds(backend):
    clean = draw(5, 9, 6, 7, reduction="none", grad_output=UPSTREAM)
    logits, labels, _, lengths = (x.copy() for x in clean.inputs.values())
    # The first sample cannot be aligned, and the NaN of the second must stay within it.
    logits[0, 0, :, 0], logits[1, 0, 0, 3] = -np.inf, np.nan
    spoiled = clean.but(logits=logits)
    value, gradient = spoiled.results(backend, FUSED)
    assert value[0] == np.inf and np.isnan(value[1]) and np.isfinite(value[2:]).all()
    assert_array_equal(gradient, verify(clean, backend)[1])
    labels[0], lengths[3] = 99, -1
    spoiled = spoiled.but(labels=labels, label_lengths=lengths, check=True)
    assert_array_equal(spoiled.results(backend, BACKWARD)[0], gradient)


BAD_VALUES = [
    ("labels", 7),
    ("labels", 0),
    ("input_lengths", 10),
    ("label_lengths", 7),
    ("label_lengths", -1),
]


@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_a_bad_label_or_length_spoils_its_own_sample_or_is_refused(backend, name, value):
    problem = draw(5, 9, 6, 7, reduction="none", grad_output=np.ones(5, F32))
    problem.inputs[name][0] = value
    # The labels have room for one more than the logits have.
    problem = problem.but(labels=np.pad(problem.inputs["labels"], [(0, 0), (0, 1)], "edge"))
    with pytest.raises(IndexError, match=rf"{name}\[0.* is {value}"):
        problem.but(check=True).results(backend, FUSED)
    if backend.has_kernels:
        value, gradient = problem.results(backend, FUSED)
        assert np.isnan(value[0]) and np.isnan(gradient[0]).all()
        assert np.isfinite(value[1:]).all() and np.isfinite(gradient[1:]).all()


def test_the_gradient_may_overwrite_the_logits(backend):
    placed = CASES["mean"].on(backend)
    placed.but(out=(None, placed.first)).call(FUSED)
    assert_same_bits(backend.asnumpy(placed.first), CASES["mean"].results(backend, FUSED)[1])


def test_no_samples_no_frames_and_no_labels(backend):
    value, gradient = draw(0, 5, 2, 3).results(backend, FUSED)
    assert np.isnan(value) and gradient.shape == (0, 5, 3, 3)
    assert of_one_sample(np.zeros((0, 1, 3), F32), []).results(backend, FUSED)[0] == 0
    verify(draw(2, 4, 0, 3), backend)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": np.zeros((5, 9, 7))}, r"batch, time, labels \+ 1, classes"),
        ({"logits": np.zeros((5, 9, 0, 7))}, "one more column"),
        ({"labels": np.ones((4, 6), int)}, "batch, longest"),
        ({"input_lengths": np.ones(5)}, "integer dtype"),
        ({"label_lengths": [1, 2]}, "label_lengths must broadcast"),
        ({"blank": 7}, "blank must be"),
        ({"blank": -8}, "blank must be"),
    ],
)
def test_mistakes(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        CASES["mean"].but(**change).call()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_dask_chunks_along_the_batch(reduction):
    array, (logits, labels, *lengths) = library("dask.array"), draw(5, 9, 6, 7, F64).inputs.values()
    chunked = array.from_array(logits, (2, 4, 4, 4)), array.from_array(labels, (3, 2)), *lengths
    expected = cl.rnnt_loss.value_and_grad(logits, labels, *lengths, reduction=reduction)
    lazy = cl.rnnt_loss.value_and_grad(*chunked, reduction=reduction)
    for result, wanted in zip(lazy, expected, strict=True):
        assert_close(result.compute()[...], wanted)


def tensors_of(problem, device):
    logits, *others = (torch().tensor(x, device=device) for x in problem.inputs.values())
    return logits.requires_grad_(), *(x.int() for x in others)


@pytest.mark.parametrize(("fused", "clamp"), [(True, 0.1), (False, -1), (False, 0.3)])
def test_torchaudios_options_and_the_blank_as_a_label(backend, fused, clamp):
    problem = draw(3, 5, 4, 4, F64)
    problem.inputs["labels"][:, 1] = 3
    logits, *others = tensors_of(problem, "cpu")
    losses = formula(logits.log_softmax(3) if fused else logits, *(x.tolist() for x in others), 3)
    losses.sum().backward()
    results = _rnnt_as_given.value_and_grad(
        *problem.on(backend).inputs.values(),
        blank=-1,
        clamp=clamp,
        fused_log_softmax=fused,
        reduction="mean",
        grad_output=6.0,
    )
    gradient = logits.grad.clamp(-clamp, clamp) if clamp > 0 else logits.grad
    for result, wanted in zip(results, (losses.detach().mean(), 2 * gradient), strict=True):
        assert_close(backend.asnumpy(result), wanted.numpy())


def test_the_lattice_behind_a_head_takes_pairs_and_checks_labels_of_all_classes(backend):
    logits, labels, *lengths = CASES["mean"].inputs.values()
    ids = np.stack([np.zeros((5, 7), int), np.pad(labels, [(0, 0), (0, 1)])], -1)[:, None]
    pairs = np.take_along_axis(torch().tensor(logits).log_softmax(3).numpy(), ids, 3)
    arrays = list(map(backend.asarray, (pairs, labels, *lengths)))
    value, slopes = _rnnt_of_pairs.value_and_grad(*arrays, classes=7, reduction="mean", blank=0)
    assert_close(backend.asnumpy(value), reference(CASES["mean"])[0])
    # Every path has a blank for each frame, and emits each label once.
    assert_allclose(-5 * backend.asnumpy(slopes).sum((1, 2)).T, lengths, rtol=1e-5)
    with pytest.raises(IndexError, match=r"in \[0, 3\)"):
        _rnnt_of_pairs(*arrays, classes=3, reduction="mean", check=True, blank=0)


@pytest.mark.parametrize("route", ["function", "module", "compiled"])
def test_torchaudios_defaults(device, route):
    problem, audio = draw(3, 5, 4, 6, F64, blank=5), library("cupyloss.torch.audio")
    function = (
        audio.rnnt_loss if route == "function" else pickle.loads(pickle.dumps(audio.RNNTLoss()))
    )
    if route == "compiled":
        function = torch().compile(function, backend="aot_eager", fullgraph=True)
    logits, *others = tensors_of(problem, device)
    (value := function(logits, *others)).backward()
    for result, expected in zip((value, logits.grad), reference(problem), strict=True):
        assert_close(result.detach().cpu().numpy(), expected)
    half = logits.detach().bfloat16()
    assert function(half, *others).dtype == torch().bfloat16
    with torch().autocast(torch().device(device).type):
        assert function(half, *others).dtype == torch().float32


@pytest.mark.parametrize(
    "options",
    [{}, {"blank": 0, "clamp": 0.05, "reduction": "none"}, {"fused_log_softmax": False}],
)
def test_it_is_torchaudios(device, options):
    if importlib.util.find_spec("torchaudio") is None:
        # It is in no group of packages: its wheel does not load beside a PyTorch without CUDA.
        pytest.skip("torchaudio is not installed")
    theirs, ours = library("torchaudio"), library("cupyloss.torch.audio")
    for own, other in (
        (ours.rnnt_loss, theirs.functional.rnnt_loss),
        (ours.RNNTLoss, theirs.transforms.RNNTLoss),
    ):
        own, other = (inspect.signature(x).parameters.values() for x in (own, other))
        assert [(p.name, p.default, p.kind) for p in own] == [
            (p.name, p.default, p.kind) for p in other
        ]
    problem, results = draw(4, 30, 12, 41, blank=options.get("blank", -1)), []
    problem.inputs["label_lengths"].clip(1, out=problem.inputs["label_lengths"])
    problem.inputs["input_lengths"].clip(2, out=problem.inputs["input_lengths"])
    # On a GPU, torchaudio clamps only from below.
    homes = device, "cpu" if "clamp" in options else device
    for function, home in zip((ours.rnnt_loss, theirs.functional.rnnt_loss), homes, strict=True):
        logits, *others = tensors_of(problem, home)
        (3 * (value := function(logits, *others, **options))).sum().backward()
        results.append((value, logits.grad))
    torch().testing.assert_close(*results, rtol=3e-4, atol=1e-5, check_device=False)


@pytest.mark.gpu
def test_more_than_two_billion_logits_take_no_second_array(cuda):
    """All samples are alike, so the last must get what the first gets alone."""
    function, memory = library("cupyloss.torch").rnnt_loss, torch().cuda
    one, *others = tensors_of(draw(1, 100, 40, 1025), cuda)
    one, batch = one.detach().bfloat16().requires_grad_(), 520
    (expected := function(one, *others, dtype=torch().float32)).backward()
    logits = one.detach().repeat(batch, 1, 1, 1).requires_grad_()
    assert logits.numel() > 2**31
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    others = [x.expand(batch, *x.shape[1:]) for x in others]
    losses = function(logits, *others, reduction="none", dtype=torch().float32)
    losses.sum().backward()
    assert memory.max_memory_allocated() - before < 1.03 * logits.nbytes
    torch().testing.assert_close(losses, expected.expand(batch))
    torch().testing.assert_close(logits.grad[-1:], one.grad)
