"""`fuse_heads` against TRL's own heads: in its trainers, at its seams, and in its refusals."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.language_models import assert_close, batch, fused, tiny, torch
from tests.optional import library
from tests.trl_trainers import (
    DIVERGENCE,
    LOG_PROBS,
    STEPS,
    assert_same_run,
    counted,
    distillation,
    dpo,
    fused_heads,
    grpo,
    sft,
    switch,
    train,
)

utils = library("trl.trainer.utils")
distilling = library("trl.trainer.distillation_trainer")
SCORES, KL, JS = "linear_log_prob_and_entropy", "linear_kl_div", "linear_js_div"
# A trainer, its settings, and our calls in one step. A reference model makes a second one.
TRAINERS = {
    "sft": (sft, {}, {SCORES: 1}),
    "dpo": (dpo, {}, {SCORES: 2}),
    "grpo": (grpo, {}, {SCORES: 1}),
    "distillation": (distillation, {"beta": 0.5}, {SCORES: 1, JS: 1}),
}


def compare(make, model, folder, calls, *, tolerance=1e-4, **settings):
    expected = train(make, model(), folder, **settings)
    with fused_heads():
        run = train(make, model(), folder, **settings)
    assert run.calls == {name: STEPS * count for name, count in calls.items()}
    assert set(expected.calls) == {"TRL"}
    assert_same_run(run, expected, tolerance)


@pytest.mark.parametrize("mode", ["full", "lora", "autocast"])
@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainer_keeps_its_losses_metrics_and_gradients(name, mode, device, tmp_path):
    make, settings, calls = TRAINERS[name]
    if mode == "autocast":
        # A small rate keeps the rounding from changing which words are sampled.
        settings = settings | {"bf16": True, "learning_rate": 1e-7, "tolerance": 0.03}
    model = lambda: tiny(num_hidden_layers=1).to(device)  # noqa: E731
    compare(make, model, tmp_path, calls, lora=mode == "lora", **settings)


@pytest.mark.parametrize(
    ("make", "name", "settings", "calls"),
    [
        (sft, "gemma2", {"gradient_accumulation_steps": 2}, {SCORES: 2}),
        (dpo, "cohere", {"gradient_checkpointing": True}, {SCORES: 2}),
        (dpo, "llama", {"use_weighting": True}, {SCORES: 1, "TRL": 1}),
        (grpo, "phi", {"entropy_coef": 0.1, "beta": 0.1, "lora": True}, {SCORES: 2}),
        (distillation, "cohere", {"beta": 1.0}, {SCORES: 1, KL: 1}),
    ],
    ids=["cap", "scale", "not served", "entropy bonus", "reverse KL"],
)
def test_other_models_and_settings(make, name, settings, calls, tmp_path):
    compare(make, lambda: tiny(name, num_hidden_layers=1), tmp_path, calls, **settings)


@pytest.mark.parametrize("make", [sft, distillation])
def test_fuse_loss_alone_changes_nothing(make, tmp_path):
    model = fused.fuse_loss(tiny())
    run = train(make, model, tmp_path)
    assert run.calls == {"TRL": STEPS}
    assert_same_run(run, train(make, tiny(), tmp_path), 0)


def test_options_of_fuse_loss_that_trl_would_drop_are_refused(tmp_path):
    with pytest.raises(ValueError, match="TRL computes it, with no label_smoothing"):
        train(sft, fused.fuse_loss(tiny(), label_smoothing=0.1), tmp_path)


def test_a_forward_that_is_read_and_stored_at_each_step_does_not_grow():
    model = fused.fuse_loss(tiny())
    expected = model(**batch()).loss
    for _ in range(2000):
        model.forward = model.forward
    assert_close(model(**batch()).loss, expected)


def layer(tokens=5, width=8, dtype=torch.float32, weight_dtype=None, device="cpu"):
    torch.manual_seed(width)
    shapes = {(tokens, width): dtype, (11, width): weight_dtype or dtype}
    shapes[11,] = weight_dtype or dtype
    return [torch.randn(k).to(device, x).requires_grad_() for k, x in shapes.items()]


def at_both_seams(student, teacher):
    return with_gradients(forward_at_both_seams(student, teacher), student)


def with_gradients(results, student):
    return results, torch.autograd.grad(sum(x.sum() for x in results), student)


def forward_at_both_seams(student, teacher):
    """Return the results of the functions that TRL would call now."""
    targets = torch.arange(len(student[0]), device=student[0].device)
    outputs = ("entropy", "mean_logits", "is_top1")
    scores = utils._ChunkedLogProbFunction.apply(*student, targets, 0.9, 4, None, 0.5, outputs)
    results = [x for x in scores if x is not None]
    return [*results, *distilling.ChunkedDivergenceFunction.apply(*student, *teacher, 0.0)]


@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        ({"tokens": 0}, {"tokens": 0}),
        ({"dtype": torch.bfloat16}, {"dtype": torch.bfloat16}),
        ({"dtype": torch.float16}, {"dtype": torch.float16}),
        ({"dtype": torch.bfloat16, "weight_dtype": torch.float32},) * 2,
        ({}, {"dtype": torch.bfloat16}),
        ({"dtype": torch.float64}, {"dtype": torch.float64}),
    ],
    ids=["no tokens", "bfloat16", "float16", "master weights", "narrow teacher", "float64"],
)
def test_shapes_and_dtypes_at_the_seams(student, teacher, device):
    layers = layer(**student, device=device), layer(width=16, **teacher, device=device)
    with fused_heads(), counted() as calls:
        own = at_both_seams(*layers)
    assert calls == {SCORES: 2, KL: 1}
    torch.testing.assert_close(own, at_both_seams(*layers), rtol=0.02, atol=0.04)


@pytest.mark.parametrize(
    "rest",
    [
        (2.0, 1.0, ("mean_logits",)),
        (None, 1.0, ("log_sum_sq_probs",)),
        (None, 0.0, ()),
        (None, 1.0, (), torch.tensor([[0, 1, -1]] * 5)),
    ],
    ids=["capped mean", "sum of squares", "scale of 0", "support"],
)
def test_what_is_not_served_goes_to_trl(rest):
    arguments = (*layer(), torch.zeros(5, dtype=torch.int64), 1.0, 4, *rest)
    with fused_heads(), counted() as calls:
        results = utils._ChunkedLogProbFunction.apply(*arguments)
    assert calls == {"TRL": 1}
    assert_close(results, LOG_PROBS.apply(*arguments))


def test_sharded_weights_are_gathered_for_each_pass_and_not_kept(monkeypatch):
    """It imitates ZeRO-3. `test_trl_parallel.py` has the real one, where that is installed."""
    student, teacher = layer(), layer(width=16)
    expected, whole = at_both_seams(student, teacher), {}
    for x in (*student[1:], *teacher[1:]):
        x.ds_id, whole[x], x.data = 0, x.data, torch.empty(0)
    lent = []

    class Gathered:
        def __init__(self, *weights):
            self.weights = weights

        def __enter__(self):
            for x in self.weights:
                x.data = whole[x].clone()
                lent.append(torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()))

        def __exit__(self, *_):
            for x in self.weights:
                x.data = torch.empty(0)

    with fused_heads():
        monkeypatch.setattr(utils, "maybe_gather_lm_head_ctx", Gathered)
        results = forward_at_both_seams(student, teacher)
    assert len(lent) == 2 + 4 and all(x.expired() for x in lent)
    assert_close(with_gradients(results, student), expected)
    assert len(lent) == 2 * (2 + 4)


def test_a_compiled_model():
    model = tiny(num_hidden_layers=1)
    utils.add_fused_lm_head(model)
    expected = model(**batch(), fused_lm_head=True).loss
    with fused_heads(), counted() as calls:
        loss = torch.compile(model, backend="eager")(**batch(), fused_lm_head=True).loss
    assert calls == {SCORES: 1}
    assert_close(*(torch.autograd.grad(x, model.lm_head.weight) for x in (loss, expected)))


def is_stock():
    seams = utils._ChunkedLogProbFunction, distilling.ChunkedDivergenceFunction
    return seams == (LOG_PROBS, DIVERGENCE)


def test_a_second_call_replaces_the_first_and_one_call_undoes_both():
    with fused_heads(max_memory=1):
        with pytest.raises(ValueError, match="max_memory"):
            at_both_seams(layer(), layer())
        switch.fuse_heads()
        at_both_seams(layer(), layer())
    assert is_stock()
    switch.unfuse_heads()
    with pytest.raises(TypeError, match="max_memory"):
        switch.fuse_heads(max_memory="1 GB")
    assert is_stock()


@pytest.mark.parametrize(
    "mode",
    [
        nullcontext,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_check_minds_no_mode_and_draws_no_random_numbers(mode):
    state = torch.get_rng_state()
    with mode(), fused_heads():
        assert not is_stock()
    assert torch.equal(state, torch.get_rng_state())


def altered(stock, change):
    return SimpleNamespace(forward=stock.forward, apply=lambda *args: change(stock.apply(*args)))


def with_another_parameter(stock):
    def forward(): ...

    own = list(inspect.signature(stock.forward).parameters.values())
    forward.__signature__ = inspect.Signature([*own, own[-1].replace(name="novelty")])
    return SimpleNamespace(forward=forward, apply=stock.apply)


CHANGES = {
    "cannot be found": lambda stock: None,
    "has the parameters .*novelty": with_another_parameter,
    "other results": lambda stock: altered(stock, lambda x: (x[0] + 0.01, *x[1:])),
    "other results on": lambda stock: altered(stock, lambda x: (*x, None)),
    "other results on a": lambda stock: altered(
        stock, lambda x: (2 * x[0] - x[0].detach(), *x[1:])
    ),
}


@pytest.mark.parametrize(
    "message", CHANGES, ids=["gone", "signature", "value", "count", "gradient"]
)
@pytest.mark.parametrize(
    ("module", "name"),
    [(utils, "_ChunkedLogProbFunction"), (distilling, "ChunkedDivergenceFunction")],
    ids=["log-probabilities", "divergence"],
)
def test_a_trl_that_differs_is_refused_and_left_alone(module, name, message, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, name, other := CHANGES[message](getattr(module, name)))
        with pytest.raises(RuntimeError, match=f"{name} .*{message}"):
            switch.fuse_heads()
        assert getattr(module, name) is other
    assert is_stock()
