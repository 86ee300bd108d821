"""`linear_rnnt_loss` is `rnnt_loss` of the logits that it never holds."""

import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cupyloss as cl
from cupyloss._losses.rnnt.pairs import _blank_and_label
from tests import test_rnnt
from tests.arrays import BF16, F16, F32, F64
from tests.backends import GPU, NUMPY, only
from tests.checks import assert_close, assert_same_bits
from tests.formulas import torch
from tests.optional import library
from tests.problems import BACKWARD, FUSED, Problem

on_arrays = only(NUMPY, GPU)


def draw(batch=5, frames=9, longest=6, classes=7, width=4, dtype=F64, **options):
    _, *texts = test_rnnt.draw(batch, frames, longest, classes, **options).inputs.items()
    shapes = (batch, frames, longest + 1, width), (classes, width), (classes,)
    hidden, weight, bias = (
        np.random.default_rng(1).standard_normal(shape).astype(dtype) for shape in shapes
    )
    inputs = {"hidden": hidden, "linear_weight": weight, **dict(texts)}
    return Problem("linear_rnnt_loss", inputs, {"linear_bias": bias, **options})


def reference(problem):
    hidden, weight, *texts = problem.inputs.values()
    hidden, weight, options = hidden.astype(F64), weight.astype(F64), dict(problem.options)
    logits = hidden @ weight.T + options.pop("linear_bias").astype(F64)
    inputs = dict(enumerate([logits, *texts]))
    value, slopes = test_rnnt.reference(Problem("rnnt_loss", inputs, options))
    return value, slopes @ weight, np.einsum("btuv,btuw->vw", slopes, hidden), slopes.sum((0, 1, 2))


def verify(problem, results):
    for result, expected in zip(results, reference(problem), strict=True):
        assert_close(result, expected)


def least_memory(problem, backend):
    with pytest.raises(ValueError, match="max_memory of 1 bytes is too small") as refusal:
        problem.but(max_memory=1).results(backend, FUSED)
    return int(re.findall(r"\d+", str(refusal.value))[-1])


CASES = {
    "mean": draw(),
    "weighted": draw(blank=-1, reduction="sum", sample_weight=np.arange(5.0)),
    "unreduced": draw(3, 2, 9, 300, blank=2, reduction="none", grad_output=np.arange(3.0)),
    "no labels": draw(longest=0),
}


@on_arrays
@pytest.mark.parametrize("case", CASES)
def test_it_is_the_loss_of_the_logits_in_any_memory(backend, case):
    problem = CASES[case]
    verify(problem, results := problem.results(backend, FUSED))
    assert_same_bits(problem.results(backend) + problem.results(backend, BACKWARD), results)
    verify(problem, problem.but(max_memory=least_memory(problem, backend)).results(backend, FUSED))


@on_arrays
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_narrow_factors(backend, dtype):
    """The upstream gradient is so small that an unscaled float16 gradient of logits would be 0."""
    problem = draw(dtype=dtype, classes=40, grad_output=2.0**-10)
    results = problem.results(backend, FUSED)
    assert [x.dtype for x in results] == [F32, dtype, dtype, dtype]
    tolerance = {F16: 5e-3, BF16: 4e-2, F32: 1e-5}[dtype]
    for result, expected in zip(results, reference(problem), strict=True):
        assert_allclose(result.astype(F64), expected, atol=tolerance * np.abs(expected).max())
    assert_allclose(problem.but(dtype=F64).results(backend)[0], reference(problem)[0], rtol=1e-12)


@on_arrays
def test_padding_and_masked_samples_may_hold_anything(backend):
    clean = draw(reduction="none", sample_weight=np.arange(5.0), grad_output=np.arange(5.0) - 1)
    hidden, _, labels, frames, lengths = (x.copy() for x in clean.inputs.values())
    t, u = np.ogrid[:9, :7]
    hidden[(t >= frames[:, None, None]) | (u > lengths[:, None, None])] = np.nan
    labels[np.arange(6) >= lengths[:, None]] = -100
    hidden[:2], labels[0], frames[0] = np.nan, 99, 1000
    spoiled = clean.but(hidden=hidden, labels=labels, input_lengths=frames, check=True)
    (value, *gradients), (wanted, *expected) = spoiled.results(backend, FUSED), reference(clean)
    assert np.isnan(value[1])
    for result, right in zip((value[2:], *gradients), (wanted[2:], *expected), strict=True):
        assert_close(result, right)


@on_arrays
@pytest.mark.parametrize(("name", "value"), test_rnnt.BAD_VALUES)
def test_a_bad_label_or_length_spoils_its_own_sample_or_is_refused(backend, name, value):
    problem = draw(reduction="none")
    problem.inputs[name][0] = value
    with pytest.raises(IndexError, match=rf"{name}\[0.* is {value}"):
        problem.but(check=True).results(backend, FUSED)
    if backend.has_kernels:
        value, gradient, *_ = problem.results(backend, FUSED)
        assert np.isnan(value[0]) and np.isnan(gradient[0, 0, 0]).all()
        assert np.isfinite(value[1:]).all() and np.isfinite(gradient[1:]).all()


@on_arrays
def test_out_wrt_and_workspace(backend):
    problem = draw(wrt="linear_weight")
    placed, out = problem.on(backend), (np.zeros(()), np.zeros((7, 4)))
    nbytes = cl.linear_rnnt_loss.workspace_size(*placed.inputs.values(), **placed.options)
    placed = problem.but(out=out, workspace=np.zeros(nbytes, np.uint8)).on(backend)
    for wrong in ((placed.options["out"][1],) * 2, (placed.options["out"][0],) * 2):
        with pytest.raises(ValueError, match="out"):
            placed.but(out=wrong).call(FUSED)
    assert not any(backend.asnumpy(x).any() for x in placed.options["out"])
    results = placed.call(FUSED)
    assert all(x is y for x, y in zip(results, placed.options["out"], strict=True))
    for result, expected in zip(results, reference(problem)[::2], strict=True):
        assert_close(backend.asnumpy(result), expected)


@on_arrays
def test_a_frozen_layer(backend):
    (gradient,) = CASES["mean"].but(wrt="hidden").results(backend, BACKWARD)
    assert_close(gradient, reference(CASES["mean"])[1])


@pytest.mark.parametrize("classes", [5, 1025])
def test_the_row_loss_gives_two_log_probabilities(backend, classes):
    """The first label is the blank, the second row is confident, and the last has no gradient."""
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((4, classes), F32), np.array([3, 1, 4, 0])
    logits[1, 1], logits[2, 0], upstreams = 25, -np.inf, np.float32([[1, 2, 3, 0], [4, 5, 6, 0]])
    x = torch().tensor(logits.astype(F64), requires_grad=True)
    logs = torch().stack([x.log_softmax(1)[:, 3], x.log_softmax(1)[range(4), labels]])
    logs.backward(torch().tensor(upstreams))
    *arrays, by_blank, by_label = map(backend.asarray, (logits, labels, *upstreams))
    values, gradient = _blank_and_label.value_and_grad(
        *arrays, blank=3, grad_output=(by_blank, by_label)
    )
    for result, expected in zip((*values, gradient), (*logs.detach(), x.grad), strict=True):
        assert_allclose(backend.asnumpy(result), expected, rtol=2e-5)


def test_padding_costs_no_products_and_the_limit_holds():
    problem = draw(4, 60, 30, 1000, 8, F32, max_memory=12_000_000)
    hidden, _, _, frames, lengths = problem.inputs.values()
    plan = cl.linear_rnnt_loss.explain(*problem.inputs.values(), **problem.options)
    assert f"{frames @ (lengths + 1)} of {hidden[..., 0].size}" in str(plan)
    full = problem.but(input_lengths=np.full(4, 60), label_lengths=np.full(4, 30))
    full.call(FUSED)
    tracemalloc.start()
    full.call(FUSED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The logits would take 30 MB.
    assert peak < 12e6 + hidden.nbytes


def test_no_bias_no_samples_and_no_frames():
    _, gradients = draw().but(linear_bias=None).call(FUSED)
    assert [x.shape for x in gradients] == [(5, 9, 7, 4), (7, 4)]
    value, (_, *gradients) = draw(batch=0).call(FUSED)
    assert np.isnan(value)
    assert_array_equal(gradients[0], np.zeros((7, 4)))
    silent = draw(reduction="none").but(input_lengths=0, label_lengths=np.arange(5) % 2)
    for problem in (silent, silent.but(hidden=silent.first[:, :0])):
        value, gradients = problem.call(FUSED)
        assert_array_equal(value, [0, np.inf, 0, np.inf, 0])
        assert not any(x.any() for x in gradients)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden": np.zeros((5, 9, 4))}, r"batch, time, labels \+ 1, width"),
        ({"linear_weight": np.zeros((7, 3))}, "linear_weight must have shape"),
        ({"labels": np.ones(5, int)}, "batch, longest"),
        ({"labels": np.ones((5, 6))}, "integer dtype"),
        ({"label_lengths": [1, 2]}, "label_lengths must broadcast"),
        ({"blank": 7}, "blank must be"),
        ({"blank": 0.5}, "blank must be"),
        ({"axis": 1}, "unexpected keyword"),
    ],
)
def test_mistakes(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        draw().but(**change).call()


@pytest.mark.parametrize("route", ["eager", "tight", "compiled"])
def test_tensors(device, route):
    function = library("cupyloss.torch").linear_rnnt_loss
    if route == "compiled":
        function = torch().compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for problem in (draw(), draw(4, 12, 3)):
        arrays = *problem.inputs.values(), problem.options["linear_bias"]
        *inputs, bias = (
            torch().tensor(x, device=device, requires_grad=x.dtype == F64) for x in arrays
        )
        limit = None
        if route == "tight":
            with pytest.raises(ValueError, match="too small") as refusal:
                function(*inputs, linear_bias=bias, max_memory=1)
            limit = int(re.findall(r"\d+", str(refusal.value))[-1])
        value = function(*inputs, linear_bias=bias, max_memory=limit)
        results = value, *torch().autograd.grad(value, (*inputs[:2], bias))
        verify(problem, [x.detach().cpu().numpy() for x in results])


def test_a_second_derivative_is_refused_by_the_name_that_was_called():
    hidden, weight, *texts = (torch().tensor(x) for x in CASES["mean"].inputs.values())
    ct, audio = library("cupyloss.torch"), library("cupyloss.torch.audio")
    for name, loss in (
        ("linear_rnnt_loss", lambda x: ct.linear_rnnt_loss(x, weight, *texts)),
        ("audio.rnnt_loss", lambda x: audio.rnnt_loss(x @ weight.T, *texts, blank=0)),
    ):
        with pytest.raises(RuntimeError, match=f"cupyloss.torch.{name} has no second derivative"):
            torch().autograd.functional.hvp(loss, hidden, hidden)


@pytest.mark.parametrize("compiles", [False, True])
def test_tensors_with_a_frozen_layer(device, compiles):
    problem, function = CASES["mean"], library("cupyloss.torch").linear_rnnt_loss
    if compiles:
        function = torch().compile(function, backend="aot_eager", fullgraph=True)
    arrays = *problem.inputs.values(), problem.options["linear_bias"]
    hidden, *others, bias = (torch().tensor(x, device=device) for x in arrays)
    function(hidden.requires_grad_(), *others, linear_bias=bias).backward()
    assert_close(hidden.grad.cpu().numpy(), reference(problem)[1])


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gpu_pads_a_small_layer_to_no_effect(device, has_bias):
    problem, chains = draw(8, 12, 6, 61), library("cupyloss.torch._chains")
    problem.options["linear_bias"] *= has_bias
    arrays = *problem.inputs.values(), problem.options["linear_bias"]
    hidden, weight, *texts, bias = (
        torch().tensor(x, device=device, requires_grad=x.dtype == F64) for x in arrays
    )
    layer = {"linear_weight": weight, "linear_bias": bias if has_bias else None}
    padded = chains.with_whole_tiles(hidden, *layer.values())
    assert padded["linear_weight"].shape == (64, 4)
    weight_given, bias_given = (layer if hidden.is_cuda else padded).values()
    value = library("cupyloss.torch").linear_rnnt_loss(
        hidden, weight_given, *texts, linear_bias=bias_given
    )
    results = value, *torch().autograd.grad(value, (hidden, weight, bias)[: 2 + has_bias])
    for result, expected in zip(results, reference(problem), strict=False):
        assert_close(result.detach().cpu().numpy(), expected)


def test_autocast_with_lengths_on_the_host(device):
    problem = draw(dtype=F32)
    hidden, weight, *texts = problem.inputs.values()
    arrays = hidden, weight, problem.options["linear_bias"]
    layer = [torch().tensor(x, device=device, requires_grad=True) for x in arrays]
    with torch().autocast(torch().device(device).type, torch().bfloat16):
        value = library("cupyloss.torch").linear_rnnt_loss(*layer[:2], *texts, linear_bias=layer[2])
    results = value, *torch().autograd.grad(value, layer)
    for result, expected in zip(results, reference(problem), strict=True):
        assert result.dtype == torch().float32
        assert_allclose(result.detach().cpu(), expected, atol=0.04 * np.abs(expected).max())


@pytest.mark.gpu
@pytest.mark.parametrize("shortest", [1, 0.6])
def test_the_limit_holds_where_the_cells_take_most_of_it(cuda, shortest):
    function, memory, t = library("cupyloss.torch").linear_rnnt_loss, torch().cuda, torch()
    with t.device(cuda):
        layer = t.randn(16, 300, 101, 16).half(), t.randn(125, 16).half()
        shares, labels = t.linspace(1, shortest, 16), t.randint(1, 125, (16, 100))
    layer, texts = (
        [x.requires_grad_() for x in layer],
        (labels, (300 * shares).int(), (100 * shares).int()),
    )
    expected = t.autograd.grad(function(*layer, *texts), layer)
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    results = t.autograd.grad(function(*layer, *texts, max_memory=60_000_000), layer)
    assert memory.max_memory_allocated() - before - sum(x.nbytes for x in results) < 60e6
    t.testing.assert_close(results, expected, rtol=1e-2, atol=2e-3)
