"""What runs through PyTorch on a GPU. A peer's own time is not kept: no commit moves it.

The scripts import PyTorch, which finding the benchmarks must not. So their jobs are named again
here, and a test compares the names.
"""

from __future__ import annotations

from statistics import geometric_mean
from typing import Any

from asv_bench import series
from asv_bench.series import Looked, Measured, by_column, on_gpu, unit


class DropIn(Looked):
    params = (
        (
            "cross_entropy",
            "binary_cross_entropy_with_logits",
            "mse_loss",
            "triplet_margin_loss",
            "ctc_loss",
            "every loss",
        ),
        ("small", "large"),
    )
    param_names = ("function", "size")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss.torch.nn"):
            return {}
        from asv_bench import torch_adapter

        measured = {
            (name, size): t["cupyloss"] / t["eager"] for name, size, t in torch_adapter.measure()
        }
        for size in torch_adapter.SHAPES:
            measured["every loss", size] = geometric_mean(
                measured[name, size] for name in torch_adapter.FUNCTIONS
            )
        return measured

    @unit("times PyTorch's")
    def track_time_against_eager(self, *_: Any) -> float:
        return self.figure


class ChangingSizes(series.Microseconds):
    params = (
        (
            "cross-entropy of tokens",
            "cross-entropy of images",
            "smooth L1 of boxes",
            "generalized IoU",
            "CTC",
            "a language model's head",
            "the gradient of an embedding",
        ),
        ("a new size", "the same again", "CuPy, a new size", "CuPy, the same again"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss.torch.nn"):
            return {}
        from asv_bench import changing

        return by_column(changing.measure())


class Heads(series.TimeAndMemory):
    params = (
        ("Llama 3 8B", "Gemma 2 2B", "Qwen2.5 0.5B", "GPT-2"),
        ("cupyloss", "cupyloss in 256 MB", "cupyloss, 3/4 ignored"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss.torch.nn"):
            return {}
        from asv_bench import heads

        return {x[:2]: x[2:] for x in heads.cross_entropy(self.params[1])}


class PostTraining(series.TimeAndMemory):
    params = (
        (
            "log-probabilities, Qwen2.5 1.5B, frozen",
            "log-probabilities, Qwen2.5 1.5B, trained",
            "distillation by KL",
            "distillation by JS",
        ),
    )
    param_names = ("job",)

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss.torch.nn"):
            return {}
        from asv_bench import heads

        figures = [*heads.log_probs(()), *heads.distillation(())]
        return {x[:1]: x[2:] for x in figures if x.peer == heads.OURS}


class Transformers(series.TimeAndMemory):
    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "transformers", "cupyloss.transformers"):
            return {}
        from asv_bench import heads

        (figure,) = heads.training_step(())
        return {(): figure[2:]}


class FusedModels(series.TimeAndMemory):
    params = (("BERT base", "XLM-R base", "BART base", "mT5 small"),)
    param_names = ("model",)

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "transformers", "cupyloss.transformers._model"):
            return {}
        from asv_bench import fused_models

        figures = (x for name in self.params[0] for x in fused_models.measure(name))
        return {x[:1]: x[2:] for x in figures if x.peer == "fused"}


class Trl(series.TimeAndMemory):
    params = (("SFT", "GRPO"),)
    param_names = ("job",)

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "trl", "peft", "cupyloss.trl"):
            return {}
        from asv_bench import trl_steps

        return {(job,): trl_steps.measure(job, rounds=3)["cupyloss"] for job in self.params[0]}


class Transducer(series.TimeAndMemory):
    params = (("32 letters", "1024 pieces, float16", "a layer of 512 by 1024, float16"),)
    param_names = ("job",)

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "torchaudio", "cupyloss.torch.audio"):
            return {}
        from asv_bench import speech

        results = (x for loss in speech.JOBS for x in speech.measure(loss))
        return {(x.job,): (*x.ours[2:], 1 / x.speedup) for x in results}

    @unit("times torchaudio's")
    def track_time_against_torchaudio(self, *_: Any) -> float:
        return self.figure[2]


class Ssim(series.Microseconds):
    params = (
        (
            "8 crops of 256 x 256",
            "64 crops of 256 x 256",
            "16 crops of 512 x 512",
            "an HD frame",
            "an HD frame, channels last",
            "a 4K frame",
        ),
        ("CuPy", "autograd"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss._losses.ssim"):
            return {}
        from asv_bench import ssim

        return by_column(ssim.measure())


class Sparse(series.Microseconds):
    params = (
        ("16,000 words of 1 M x 64", "100,000 words of 2 M x 128", "1 M items of 5 M x 64"),
        ("on arrays", "backward pass"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "cupyloss.torch._sparse"):
            return {}
        from asv_bench import sparse

        return by_column(sparse.measure())


class Formulas(series.Microseconds):
    params = (
        ("charbonnier", "negative_binomial", "censored", "varifocal", "poly", "listnet"),
        ("f32", "bf16"),
    )
    param_names = ("formula", "dtype")

    def setup_cache(self) -> Measured:
        if not on_gpu("torch", "scipy", "cupyloss._formula"):
            return {}
        from asv_bench import formulas

        return by_column(formulas.measure())
