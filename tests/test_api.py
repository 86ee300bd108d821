"""The operators as Python objects, and what importing and calling them must not do."""

import inspect
import pickle
import pydoc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cupyloss
from cupyloss._plan.packing import MAX_RANK
from tests.arrays import F16, arrange
from tests.backends import EMULATOR, GPU, only
from tests.cases import SMALL, indices
from tests.checks import assert_close, assert_same_bits, verify
from tests.losses import LOSSES
from tests.operators import (
    CROSS_ENTROPY,
    FOCAL,
    MULTI_MARGIN,
    TRIPLET,
    Random,
    draw_getitem,
)
from tests.problems import BACKWARD, FUSED, GETITEM, VALUE, Problem, leaves, map_arrays

every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=str)
every_operator = pytest.mark.parametrize("operator", [*LOSSES, GETITEM])

SHARED = "sample_weight=None, divisor=None, out=None, workspace=None, check=False, dtype=None"
SIGNATURES = {
    "sigmoid_focal_loss": (
        f"(logits, targets, *, alpha=0.25, gamma=2.0, reduction='none', {SHARED})"
    ),
    "binary_cross_entropy_with_logits": (
        f"(logits, targets, *, pos_weight=None, reduction='mean', {SHARED})"
    ),
    "sparse_softmax_cross_entropy": (
        "(logits, labels, *, axis=-1, weight=None, ignore_index=None, label_smoothing=0.0, "
        "temperature=1.0, softcap=None, z_loss=0.0, "
        ""
        f"reduction='none', {SHARED})"
    ),
    "multi_margin_loss": (
        f"(scores, labels, *, axis=-1, p=1, margin=1.0, weight=None, reduction='mean', {SHARED})"
    ),
    "triplet_margin_loss": (
        "(anchor, positive, negative, *, axis=-1, margin=1.0, p=2.0, eps=1e-06, swap=False, "
        f"reduction='mean', {SHARED})"
    ),
    "getitem_backward": (
        "(grad_output, shape, index, *, out=None, accumulate=False, deterministic=True, "
        "workspace=None, check=True)"
    ),
}


def valid(operator):
    if operator == GETITEM:
        return draw_getitem((5, 4), indices(5, 7)), VALUE
    return LOSSES[operator].draw((5, 4)), FUSED


def parameters(function):
    return list(inspect.signature(function).parameters)


def run_python(code):
    root = Path(__file__).parent.parent
    return subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip()


@pytest.mark.parametrize("operator", SIGNATURES)
def test_released_signatures_do_not_change(operator):
    own = inspect.signature(getattr(cupyloss, operator)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in own])
    assert str(bare) == SIGNATURES[operator]


@every_loss
def test_methods_have_the_parameters_of_their_loss(loss):
    function = getattr(cupyloss, loss.name)
    own = parameters(function)
    assert parameters(function.backward) == ["grad_output", *own, "wrt"]
    assert parameters(function.value_and_grad) == [*own, "grad_output", "wrt"]
    assert parameters(function.workspace_size) == own
    assert bool(function.grad_and_hessian) == loss.has_hessian


@every_operator
def test_help_shows_the_signature_and_every_parameter(operator):
    function = getattr(cupyloss, operator)
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert f"{operator}(" in text
    headings = [line.partition(" : ")[0] for line in function.__doc__.splitlines() if " : " in line]
    documented = {name.strip() for heading in headings for name in heading.split(",")}
    assert documented >= set(parameters(function))
    assert all(name in text for name in documented)


@every_operator
def test_operators_and_their_methods_pickle(operator):
    function = getattr(cupyloss, operator)
    methods = ["workspace_size"] + [BACKWARD, FUSED] * (operator != GETITEM)
    for target in (function, *(getattr(function, name) for name in methods)):
        assert pickle.loads(pickle.dumps(target)) is target


@every_operator
def test_inputs_by_keyword(operator):
    problem, method = valid(operator)
    by_keyword = getattr(problem.function, method)(**problem.inputs)
    assert_same_bits(leaves(by_keyword), leaves(problem.call(method)))


@every_operator
def test_an_unknown_keyword_is_named(operator):
    problem, method = valid(operator)
    with pytest.raises(TypeError, match=f"{operator}.*'dim'"):
        problem.but(dim=1).call(method)


@every_loss
def test_wrt_decides_the_structure(loss):
    problem = loss.draw((5, 4), grad_output=(1.0,) * loss.results if loss.results > 1 else 1.0)
    each = {name: problem.but(wrt=name).call(BACKWARD) for name in loss.gradients}
    for names in (loss.gradients[:1], loss.gradients[::-1]):
        value, gradients = problem.but(wrt=names).call(FUSED)
        assert type(gradients) is tuple
        assert_same_bits(
            [*leaves(value), *gradients], [*leaves(problem.call()), *(each[name] for name in names)]
        )
    assert isinstance(problem.call(BACKWARD), tuple if loss.default_wrt else np.ndarray)


def test_importing_loads_no_optional_package():
    optional = {"cupy", "torch", "dask", "pandas", "xgboost", "lightgbm"}
    assert run_python(f"import sys, cupyloss; print(sorted({optional} & set(sys.modules)))") == "[]"


def test_numpy_calls_work_where_cupy_cannot_be_imported():
    code = """
import sys
sys.modules["cupy"] = None
import cupyloss as cl
print(cl.multi_margin_loss([[0.0] * 4], [1]), cl.getitem_backward([1.0, 2.0], (2,), [1, 1]))
"""
    assert run_python(code) == "0.75 [0. 3.]"


@only(EMULATOR, GPU)
@pytest.mark.parametrize(
    ("loss", "option", "values"),
    [
        (FOCAL, "gamma", (0.5, 1.7, 2.3)),
        (CROSS_ENTROPY, "label_smoothing", (0.1, 0.2, 0.3)),
        (MULTI_MARGIN, "margin", (0.5, 1.7, 2.3)),
        (TRIPLET, "p", (1.5, 2.5, 4.5)),
    ],
    ids=str,
)
def test_a_new_batch_size_or_option_value_compiles_nothing(backend, loss, option, values):
    compiled = []
    for rows, value in zip((37, 38, 41), values, strict=True):
        for problem in (
            loss.draw((rows, 24), reduction="none"),
            loss.draw((37, 24), reduction="none"),
        ):
            verify(problem.but(**{option: value}), backend, FUSED)
        compiled.append(len(backend.runtime._functions))
    assert len(set(compiled)) == 1


@only(EMULATOR, GPU)
def test_short_rows_of_neighbouring_lengths_share_a_kernel(backend):
    compiled = []
    with backend.shrunk(SMALL) as device:
        for shape in ((700, 2), (801, 3), (900, 4)):
            verify(CROSS_ENTROPY.draw(shape, reduction="none"), device, VALUE)
            compiled.append(len(device.runtime._functions))
    assert len(set(compiled)) == 1


@only(EMULATOR, GPU)
def test_a_new_number_of_indices_compiles_nothing(backend):
    compiled = []
    for count in (90, 91, 101):
        verify(draw_getitem((count // 2, 24), indices(40, count)), backend)
        compiled.append(len(backend.runtime._functions))
    assert len(set(compiled)) == 1


@only(EMULATOR, GPU)
@every_loss
def test_one_workspace_serves_every_call(backend, loss):
    """The size is asked for without `wrt`, and a broadcast input's gradient needs the most."""
    second = loss.gradients[-1]
    broadcast = {second: Random((1, 24))} if second != loss.inputs[0] else {}
    options = {"grad_output": (Random(),) * 2} if loss.results == 2 else {"reduction": "sum"}
    problem = loss.draw((3000, 24), **broadcast, **options)
    # The terms of KL against a broadcast target cancel, and they are about 1 in each row.
    floors = (3000.0 * (loss.name == "kl_div"), 0.0)
    with backend.shrunk(SMALL) as device:
        nbytes = problem.on(device).call("workspace_size")
        garbage = arrange(np.full(nbytes, 0xFF, np.uint8), "misaligned")
        for method in (VALUE, BACKWARD, FUSED):
            verify(
                problem.but(wrt=loss.gradients, workspace=garbage), device, method, floors=floors
            )


@only(EMULATOR, GPU)
@every_operator
def test_the_workspace_grows_no_faster_than_the_input(backend, operator):
    def nbytes(rows):
        def repeat(array):
            one = backend.asarray(array[:1].ravel().view("u1"))
            shape, strides = (rows, *array.shape[1:]), (0, *array.strides[1:])
            return backend.view(one, shape, array.dtype, 0, strides)

        problem, _ = valid(operator)
        options = {"reduction": "mean"} if is_reduced else {}
        return Problem(operator, map_arrays(repeat, problem.inputs), options).call("workspace_size")

    is_reduced = operator != GETITEM and LOSSES[operator].results == 1
    assert (is_reduced or operator == GETITEM) <= nbytes(10**7) <= 11 * nbytes(10**6)


@only(EMULATOR, GPU)
def test_the_limit_on_axes_that_cannot_be_merged(backend):
    def alternating(rank):
        """Targets that broadcast along every other axis keep all axes apart."""
        targets = Random(((2, 1) * rank)[:rank], bool)
        return FOCAL.draw((2,) * rank, F16, targets=targets, reduction="sum")

    if backend.name == "gpu":
        verify(alternating(MAX_RANK), backend)
    with pytest.raises(ValueError, match=f"{MAX_RANK + 1} axes.*{MAX_RANK}.*contiguous"):
        alternating(MAX_RANK + 1).results(backend)


@every_operator
def test_any_rank_whose_axes_merge(backend, operator):
    problem, method = valid(operator)
    ones = (1,) * 40
    tall = Problem(operator, map_arrays(lambda x: x.reshape(ones + x.shape), problem.inputs))
    pairs = zip(tall.results(backend, method), problem.results(backend, method), strict=True)
    for result, expected in pairs:
        assert_close(result.reshape(expected.shape), expected)


def test_numpy_keeps_its_settings():
    before = np.getbufsize(), np.geterr()
    cupyloss.multi_margin_loss.value_and_grad(np.ones((3, 1001)), [0, 1, 2])
    assert (np.getbufsize(), np.geterr()) == before
