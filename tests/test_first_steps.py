"""The slips of someone who knows another library, and what each is told."""

import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest

import cupyloss as cl

X = np.zeros((3, 3))


@cl.row_loss
def spread(scores, targets):
    return (scores * targets).sum()


LOSSES = [x for x in (*vars(cl).values(), spread) if isinstance(x, cl.Loss)]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)


def inputs_of(loss):
    own = inspect.signature(loss).parameters.values()
    return {x.name: X for x in own if x.default is x.empty and x.kind is not x.KEYWORD_ONLY}


def test_a_reduced_result_serves_as_out_and_its_float_as_a_number():
    loss = cl.mse_loss(X, 1)
    assert cl.mse_loss(X, 1 / 3, out=loss) is loss
    assert json.dumps(round(float(loss), 2)) == "0.11"


@every_loss
def test_a_first_argument_that_is_left_out_is_named(loss):
    inputs = inputs_of(loss)
    first, *others = inputs
    for method, name in [(loss.backward, "grad_output"), *[(loss.hvp, "vector")] * bool(loss.hvp)]:
        expected = f"takes {name} first, and then {', '.join(inputs)}"
        with pytest.raises(TypeError, match=expected):
            method(*inputs.values(), reduction="sum")
        with pytest.raises(TypeError, match=expected):
            method(inputs[first], **dict.fromkeys(others, X))


def test_other_mistakes_are_not_blamed_on_grad_output():
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'targets'"):
        cl.mse_loss.backward(1.0, X)
    with pytest.raises(TypeError, match="unexpected keyword argument 'axis'"):
        cl.mse_loss.backward(X, X, X, axis=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'axis'"):
        cl.mse_loss.value_and_grad(X, X, axis=1)


def test_value_and_grad_says_where_grad_output_goes():
    with pytest.raises(TypeError, match="predictions, targets, and grad_output and all options by"):
        cl.mse_loss.value_and_grad(1.0, X, X)


@pytest.mark.parametrize(
    ("loss", "method"),
    [
        (cl.dice_loss, "grad_and_hessian"),
        (cl.linear_cross_entropy, "grad_and_hessian"),
        (cl.softmax_kl_div, "hvp"),
        (spread, "hvp"),
    ],
)
def test_a_method_that_a_loss_lacks_says_who_has_it(loss, method):
    with pytest.raises(AttributeError, match=f"{loss.__name__} has no {method}, which is for the"):
        getattr(loss, method)(X, X)


def test_each_name_that_the_reference_knows_from_elsewhere_points_to_its_row():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text().partition("\n## ")[0]
    rows = [line.split("|")[2:4] for line in page.splitlines() if line.startswith("| ")]
    foreign = [
        (name.replace(".", "_"), re.findall(r"`(\w+)`", ours))
        for ours, theirs in rows
        for name in re.findall(r"`([\w.]+)`", theirs)
        if name not in cl.__all__
    ]
    assert len(foreign) > 20
    for name, ours in foreign:
        with pytest.raises(AttributeError, match=rf"cupyloss\.({'|'.join(ours)})\b"):
            getattr(cl, name)


@pytest.mark.parametrize(
    ("module", "name", "ours"),
    [
        ("cupyloss", "CrossEntropyLoss", "sparse_softmax_cross_entropy"),
        ("cupyloss", "BCEWithLogitsLoss", "binary_cross_entropy_with_logits"),
        ("cupyloss", "MSELoss", "mse_loss"),
        ("cupyloss", "huber", "huber_loss"),
        ("cupyloss.torch", "cross_entropy", "sparse_softmax_cross_entropy"),
        ("cupyloss.jax", "squared_error", "mse_loss"),
        ("cupyloss.jax", "getitem_backward", "getitem"),
    ],
)
def test_other_spellings_point_to_ours(module, name, ours):
    pytest.importorskip(module.rpartition(".")[2])
    with pytest.raises(AttributeError, match=rf"{module}\.{ours}\b"):
        getattr(importlib.import_module(module), name)


def test_an_adapter_must_be_imported_and_an_unknown_name_gets_no_advice(monkeypatch):
    monkeypatch.delitem(vars(cl), "boosting", raising=False)
    with pytest.raises(AttributeError, match=r"import cupyloss\.boosting first"):
        _ = cl.boosting
    with pytest.raises(AttributeError, match=r"has no attribute 'perceptual_loss'$"):
        _ = cl.perceptual_loss


def test_categories_and_text_are_told_how_to_become_labels():
    pandas = pytest.importorskip("pandas")
    loss, logits = cl.sparse_softmax_cross_entropy, np.log([[0.25, 0.75]] * 3)
    pets = pandas.Series(["dog", None, "cat"], dtype="category")
    for labels, advice in [
        (pets, r"labels\.cat\.codes.*ignore_index=-1"),
        (pets.array, r"labels\.codes"),
        (pandas.CategoricalIndex(pets), r"labels\.codes"),
        (pandas.Categorical([0, None, 1]), r"labels\.codes"),
        (pandas.cut([1, 2, 3], 2), r"labels\.codes"),
        (pandas.Series(["dog", "dog", "cat"]), "return_inverse"),
        (["dog", "dog", "cat"], "return_inverse"),
        (np.array([b"dog", b"dog", b"cat"]), "return_inverse"),
    ]:
        with pytest.raises(TypeError, match=advice):
            loss(logits, labels)
    expected = -np.log([0.75, 1, 0.25])
    np.testing.assert_allclose(loss(logits, pets.cat.codes, ignore_index=-1), expected)
    np.testing.assert_allclose(loss(logits, pandas.Categorical([1, 1, 1])), expected[0])
