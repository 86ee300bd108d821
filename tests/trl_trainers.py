"""Train tiny models with TRL's trainers, and count the calls of its heads and of ours."""

from collections import Counter, namedtuple
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from tests.language_models import WORDS, tiny, torch, transformers
from tests.optional import library

trl, datasets, peft = library("trl"), library("datasets"), library("peft")
tokenizers, ct, switch = library("tokenizers"), library("cupyloss.torch"), library("cupyloss.trl")
LOG_PROBS = library("trl.kernels.chunked_logprob").ChunkedLogProbFunction
DIVERGENCE = library("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
STEPS = 3
Run = namedtuple("Run", "metrics gradients calls")


@contextmanager
def fused_heads(**options):
    switch.fuse_heads(**options)
    try:
        yield
    finally:
        switch.unfuse_heads()


@contextmanager
def counted():
    calls = Counter()

    def counting(name, function):
        return lambda *args, **kwargs: calls.update([name]) or function(*args, **kwargs)

    with ExitStack() as stack:
        for name in ("linear_log_prob_and_entropy", "linear_kl_div", "linear_js_div"):
            stack.enter_context(mock.patch.object(ct, name, counting(name, getattr(ct, name))))
        for stock in (LOG_PROBS, DIVERGENCE):
            stack.enter_context(mock.patch.object(stock, "apply", counting("TRL", stock.apply)))
        yield calls


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def data(*columns):
    """Few words, so that a model soon gets some right."""
    generator = torch.Generator().manual_seed(0)

    def text(length):
        return "".join(f"w{i} " for i in torch.randint(3, 6, (length,), generator=generator))

    return datasets.Dataset.from_dict({k: [text(3 + i % 3) for i in range(8)] for k in columns})


def sft(model, settings, **parts):
    columns = data("prompt", "completion")
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=columns, **parts)


def dpo(model, settings, **parts):
    reference = None if parts["peft_config"] else tiny(initializer_range=0.25)
    columns = data("prompt", "chosen", "rejected")
    return trl.DPOTrainer(
        model, reference, trl.DPOConfig(**settings), train_dataset=columns, **parts
    )


def grpo(model, settings, **parts):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    config = trl.GRPOConfig(num_generations=2, max_completion_length=4, temperature=0.8, **settings)
    return trl.GRPOTrainer(model, reward, config, train_dataset=data("prompt"), **parts)


def distillation(model, settings, **parts):
    teacher = tiny("gemma2", hidden_size=48)
    config = trl.DistillationConfig(max_completion_length=4, temperature=0.8, **settings)
    return trl.DistillationTrainer(model, teacher, config, train_dataset=data("prompt"), **parts)


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        own = [x.grad.flatten().float() for x in model.parameters() if x.grad is not None]
        self.steps.append(torch.cat(own))


def train(make, model, folder, *, lora=False, **settings):
    settings = {
        "output_dir": folder,
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": model.device.type == "cpu",
    } | settings
    adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
    # A trainer reports its use to the Hub, unless that is offline.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), counted() as calls:
        transformers.set_seed(0)
        parts = {"processing_class": tokenizer(), "callbacks": [gradients := Gradients()]}
        trainer = make(model, settings, peft_config=adapter, **parts)
        trainer.train()
    timed = ("time", "second", "mfu", "flops")
    metrics = [
        {name: x for name, x in step.items() if not any(word in name for word in timed)}
        for step in trainer.state.log_history[:STEPS]
    ]
    return Run(metrics, gradients.steps, calls)


def assert_same_run(run, expected, tolerance):
    assert len(run.metrics) == len(run.gradients) == STEPS
    for own, theirs in zip(run.metrics, expected.metrics, strict=True):
        assert own == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10)
    for own, theirs in zip(run.gradients, expected.gradients, strict=True):
        assert theirs.any() and (own - theirs).norm() <= tolerance * theirs.norm()
