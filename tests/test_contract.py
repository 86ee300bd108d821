"""What a loss may declare, and what it then gets without asking."""

from __future__ import annotations

import subprocess
import sys

import numpy as np
import pytest

import cupyloss as cl
from cupyloss._api.loss import loss
from cupyloss._core.functor import Functor, Own, Sweep, settings
from cupyloss._core.operands import (
    CLASS_LABELS,
    CLASS_WEIGHTS,
    DISTRIBUTIONS,
    ELEMENT_WEIGHTS,
    PREDICTIONS,
    TARGETS,
    Array,
    Classes,
    Direction,
    Extent,
    Operand,
)
from cupyloss._core.problem import Problem
from cupyloss._core.slots import FIRST_INPUT
from tests import probes
from tests.arrays import BF16, F16, F32, F64
from tests.backends import EMULATOR, GPU, NUMPY, only
from tests.checks import assert_close, verify
from tests.emulator import EmulatorError
from tests.losses import BOXES, LABELLED_PROBE, PAIRED_PROBE
from tests.operators import CROSS_ENTROPY, FOCAL, Random
from tests.optional import library
from tests.problems import BACKWARD, FUSED
from tests.toolchain import CHECKOUT

ELEMENTWISE, ROWS = Functor("", "", object), Functor("", "", object, sums=1, slopes=1)


def declare(x, y, z=None, *, reduction="none", **shared):
    return settings(axis=-1)


@pytest.mark.parametrize(
    ("functor", "inputs", "more", "words"),
    [
        (ROWS, {"x": PREDICTIONS, "w": TARGETS}, {}, "must be a parameter"),
        (ROWS, {"x": TARGETS}, {}, "must be a prediction"),
        (ROWS, {"x": PREDICTIONS, "y": CLASS_LABELS, "z": CLASS_LABELS}, {}, "one array of labels"),
        (ROWS, {"x": PREDICTIONS, "y": Operand(Extent.ROW, Direction.TARGET)}, {}, "a gradient"),
        (ROWS, {"x": PREDICTIONS, "y": Operand(Extent.SCALAR, Direction.CONSTANT)}, {}, "option"),
        (ROWS, {"x": PREDICTIONS, "y": ELEMENT_WEIGHTS}, {}, "cannot be left out"),
        (ROWS, {"x": PREDICTIONS, "y": CLASS_LABELS._replace(domain=Classes(1))}, {}, "classes"),
        (ROWS, {"x": PREDICTIONS}, {"results": 2}, "cannot be reduced"),
        (ROWS, {"x": PREDICTIONS}, {"mean_by_weight": True}, "needs labels"),
        (ROWS._replace(slopes=0), {"x": PREDICTIONS}, {}, "declare its sums and its slopes"),
        (ELEMENTWISE, {"x": PREDICTIONS, "y": CLASS_WEIGHTS}, {}, "only a row functor"),
        (ELEMENTWISE, {"x": PREDICTIONS, "y": probes.SIGNS}, {}, "only a row functor"),
        (ELEMENTWISE._replace(first_sweep=Sweep("", 1, 1)), {"x": PREDICTIONS}, {}, "first sweep"),
        (ELEMENTWISE, {"x": PREDICTIONS, "y": TARGETS, "z": CLASS_LABELS}, {}, "only one input"),
    ],
)
def test_what_no_kernel_could_give_is_an_error_of_the_definition(functor, inputs, more, words):
    with pytest.raises(TypeError, match=f"declare cannot be defined.*{words}"):
        loss(functor, inputs, **more)(declare)


@only(EMULATOR)
def test_the_compiler_checks_the_declared_size_of_a_state(backend):
    functor = Functor(probes.FILE, "Mean", object, sums=2, slopes=1)
    wrong = loss(functor, {"x": PREDICTIONS, "y": TARGETS})(declare)
    with pytest.raises(EmulatorError, match="declares other sums"):
        wrong(*(backend.asarray(np.ones((3, 4), F32)) for _ in range(2)))


@pytest.mark.parametrize(
    ("loss", "given", "dtype", "reduction"),
    [
        (CROSS_ENTROPY, BF16, np.float32, "none"),
        (CROSS_ENTROPY, F32, "float64", "mean"),
        (FOCAL, F16, F32, "none"),
        (FOCAL, F64, BF16, "sum"),
    ],
    ids=str,
)
def test_dtype_is_that_of_the_loss_alone(backend, loss, given, dtype, reduction):
    problem = loss.draw((37, 24), given)
    value, gradient = verify(problem.but(dtype=dtype, reduction=reduction), backend, FUSED)
    assert (value.dtype, gradient.dtype) == (np.dtype(dtype), given)


@pytest.mark.parametrize("dtype", [int, "nonsense", np.complex64, ">f4", 3])
def test_a_dtype_must_be_one_of_the_floats(dtype):
    with pytest.raises(TypeError, match="dtype must be float16"):
        cl.sigmoid_focal_loss([1.0], [1], dtype=dtype)


def test_several_results_take_an_upstream_gradient_each():
    problem = PAIRED_PROBE.draw((5, 4))
    for wrong in (1.0, (1.0,), np.ones((2, 5))):
        with pytest.raises(TypeError, match="tuple of 2"):
            problem.but(grad_output=wrong).call(BACKWARD)
    with pytest.raises(ValueError, match=r"grad_output\[1\] must broadcast"):
        problem.but(grad_output=(1.0, np.ones(4))).call(BACKWARD)


def test_each_extent_has_its_shape_checked():
    problem = LABELLED_PROBE.draw((5, 4))
    for name, shape in {"targets": (5,), "signs": (4,), "weight": (5,)}.items():
        with pytest.raises(ValueError, match=f"{name} must"):
            problem.but(**{name: np.ones(shape)}).call()
    for name in BOXES[0].inputs:
        with pytest.raises(ValueError, match=f"{name} must have length 4"):
            BOXES[0].draw((5, 4)).but(**{name: np.ones((5, 1))}).call()


@pytest.mark.parametrize("shape", [(3, 1), (3,), (1, 1), ()])
def test_a_distribution_never_broadcasts_along_its_classes(shape):
    compare = loss(ROWS, {"x": PREDICTIONS, "y": DISTRIBUTIONS})(declare)
    for rows in [(3, 2), (1, 2), (2,)]:
        assert compare.workspace_size(np.ones((3, 2)), np.ones(rows)) == 0
    with pytest.raises(ValueError, match=r"each of the 2 classes.*sparse_softmax_cross_entropy"):
        compare(np.ones((3, 2)), np.zeros(shape, int))


@pytest.mark.parametrize(("name", "value"), [("signs", 0), ("targets", 2)])
def test_a_row_with_an_input_outside_its_domain(backend, name, value):
    problem = LABELLED_PROBE.draw((5, 4))
    expected = verify(problem, backend, FUSED)
    problem.inputs[name][2] = value
    with pytest.raises(ValueError, match=rf"{name}\[2"):
        problem.but(check=True).results(backend)
    if backend.has_kernels:
        for result, clean in zip(problem.results(backend, FUSED), expected, strict=True):
            assert np.isnan(result[2]).all()
            assert_close(np.delete(result, 2, 0), np.delete(clean, 2, 0))


@only(NUMPY, GPU)
def test_a_target_that_is_broadcast_along_the_rows_gets_the_sum_of_its_gradient(backend):
    shape = (2, 300_000)
    verify(LABELLED_PROBE.draw(shape, F64, targets=Random((2, 1)), wrt="targets"), backend, FUSED)


class Planes(Problem):
    @property
    def whole_axes(self):
        return tuple(i for i in range(len(self.shape)) if i not in self.loss_axes)


def planes(variant, shape, axis):
    summed = [i % len(shape) for i in variant.flags]
    return {i: length for i, length in enumerate(shape) if i not in summed}


def sum_planes(call, *axes):
    misses = np.subtract(*(call.operands[slot] for slot in call.problem.spec.streams))
    if (gradient := call.gradient(FIRST_INPUT)) is not None:
        gradient[...] = 2 * misses * np.expand_dims(call.upstreams[0], axes)
    return [(misses**2).sum(axes)]


@loss(
    Functor("", "", sum_planes, own=Own(Planes, None, samples=planes)),
    {"images": PREDICTIONS, "targets": TARGETS},
)
def _plane_loss(images: Array, targets: Array, *, axes: tuple, reduction: str = "mean", **shared):
    return settings(flags=axes)


@pytest.mark.parametrize("interface", ["numpy", "dask", "torch", "compiled"])
def test_a_new_loss_with_kernels_of_its_own_needs_nothing_of_the_adapters(interface):
    """It has no class axis, and a loss for each plane of an image."""
    images, targets = np.random.default_rng(0).random((2, 4, 5, 3, 6))
    weight = np.array([1.0, 0.0, 2.0])
    options = {"axes": (1, -1), "sample_weight": weight}
    if interface in ("numpy", "dask"):
        first = images if interface == "numpy" else library("dask.array").from_array(images, 2)
        value, gradient = _plane_loss.value_and_grad(first, targets, **options)
    else:
        torch = library("torch")
        function = library("cupyloss.torch._losses").function_of(_plane_loss)
        if interface == "compiled":
            function = torch.compile(function, backend="aot_eager", fullgraph=True)
        first = torch.tensor(images, requires_grad=True)
        options["sample_weight"] = torch.tensor(weight)
        value = function(first, torch.tensor(targets), **options)
        value, gradient = value.detach(), torch.autograd.grad(value, first)[0]
    weighed = (images - targets) * weight[:, None] / 12
    np.testing.assert_allclose(np.asarray(value), (weighed * (images - targets)).sum())
    np.testing.assert_allclose(np.asarray(gradient), 2 * weighed)


def test_a_type_checker_knows_the_shared_keywords_and_the_methods(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    is_right = {
        "import cupyloss as cl": True,
        "cl.softmax_js_div([1.0], [2.0], beta=0.1, divisor=2, check=True, dtype='float32')": True,
        "cl.softmax_js_div([1.0], [2.0], check='yes')": False,
        "cl.softmax_js_div([1.0], [2.0], sample_weights=1)": False,
        "cl.cross_entropy": False,
        "isinstance(sum, cl.Loss)": True,
        "any_losses: list[cl.Loss[...]] = [cl.mse_loss, cl.kl_div, cl.dice_loss]": True,
        "cl.row_loss(sum).grad_and_hessian([1.0])": False,
        "args: list[int] = []": True,
    }
    for name, x in vars(cl).items():
        for method in ("grad_and_hessian", "hvp") * isinstance(x, cl.Loss):
            is_right[f"cl.{name}.{method}(*args)"] = bool(getattr(x, method))
    program.write_text("\n".join(is_right))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    report = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    refused = {int(line.split(":")[1]) for line in report.splitlines() if ": error" in line}
    assert {line: i not in refused for i, line in enumerate(is_right, 1)} == is_right
