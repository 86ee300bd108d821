"""`fuse_loss` under `Trainer` and accelerate, against the same runs of the stock model."""

import copy

import pytest

from tests.language_models import (
    Watch,
    assert_close,
    batch,
    fused,
    pair,
    tiny,
    torch,
    transformers,
)
from tests.optional import library

accelerate = library("accelerate")
DATA = [dict(zip(batch(), x, strict=True)) for x in zip(*batch(rows=8).values(), strict=True)]


@pytest.fixture
def trainer_of(tmp_path, monkeypatch):
    def make(model, cls=transformers.Trainer, compute_metrics=None, **options):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        defaults = {
            "max_steps": 3,
            "learning_rate": 1e-2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": True,
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, **defaults | options)
        return cls(model, arguments, None, DATA, DATA, compute_metrics=compute_metrics)

    # A Trainer leaves its precision in the environment, where the next one would find it.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield make
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def history(trainer, **options):
    trainer.train(**options)
    logs = [x[key] for x in trainer.state.log_history for key in ("loss", "grad_norm") if key in x]
    return [*logs, trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize("name", ["llama", "bert", "bart"])
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bfloat16"])
def test_training_and_evaluating_the_loss_make_no_logits(trainer_of, name, bf16):
    model, stock = pair(name)
    rate = 1e-4 if bf16 else 1e-2
    with Watch() as watch:
        own = history(trainer_of(model, bf16=bf16, learning_rate=rate))
    expected = history(trainer_of(stock, bf16=bf16, learning_rate=rate))
    assert not watch.made and len(own) == 7
    assert own == pytest.approx(expected, rel=3e-2 if bf16 else 1e-3)


def test_evaluation_that_reads_the_logits_is_as_it_was(trainer_of):
    def results(model):
        trainer = trainer_of(model, compute_metrics=lambda x: {"sum": x.predictions.sum()})
        metrics = trainer.evaluate()
        return metrics["eval_loss"], metrics["eval_sum"], trainer.predict(DATA).predictions

    torch.testing.assert_close(*map(results, pair()), rtol=0, atol=0)


def test_the_smoothing_factor_is_refused_with_a_cure_that_gives_its_loss(trainer_of):
    model, stock = pair()
    for run in ("train", "evaluate"):
        with pytest.raises(ValueError, match=r"Llama.*fuse_loss\(model, label_smoothing=0.2\)"):
            getattr(trainer_of(model, label_smoothing_factor=0.2), run)()
    own = history(trainer_of(fused.fuse_loss(model, label_smoothing=0.2)))
    assert own == pytest.approx(history(trainer_of(stock, label_smoothing_factor=0.2)), rel=1e-3)


def test_a_trainer_that_reads_the_logits_gets_them(trainer_of):
    class Reader(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            loss = loss + outputs.logits[..., :-1, :].square().mean()
            return (loss, outputs) if return_outputs else loss

    own, expected = (history(trainer_of(model, Reader)) for model in pair())
    assert own == pytest.approx(expected, rel=1e-3)


def test_a_run_resumes_from_its_checkpoint(trainer_of, tmp_path):
    expected = history(trainer_of(fused.fuse_loss(tiny()), save_strategy="steps", save_steps=2))
    checkpoint = str(tmp_path / "checkpoint-2")
    for model in pair():
        own = history(trainer_of(model), resume_from_checkpoint=checkpoint)
        assert own == pytest.approx(expected, rel=1e-4)


def test_peft_in_mixed_precision_makes_no_logits(trainer_of):
    peft = library("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    own, stock = (peft.get_peft_model(tiny(), config) for _ in range(2))
    with Watch() as watch:
        logs = history(trainer_of(fused.fuse_loss(own), bf16=True, learning_rate=1e-4))
    assert not watch.made
    assert logs == pytest.approx(history(trainer_of(stock, bf16=True, learning_rate=1e-4)), 3e-2)


@pytest.mark.parametrize("order", ["fp", "pf", "fpf", "pfp"])
def test_fusing_and_preparing_in_any_order(trainer_of, order):
    accelerator, model, stock = trainer_of(tiny(), bf16=True).accelerator, tiny(), tiny()
    for action in order:
        model = fused.fuse_loss(model) if action == "f" else accelerator.prepare(model)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu"):
        expected = stock(**batch()).loss
    with Watch() as watch:
        assert_close(model(**batch()).loss, expected)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        unwrapped = model(**batch()).loss
        model.lm_head.weight.data.zero_()
        (loss := twin(**batch()).loss).backward()
    assert not watch.made
    assert_close((loss, unwrapped), (expected, stock(**batch()).loss))
    assert model.lm_head.weight.grad is None and twin.lm_head.weight.grad.any()
