"""The PyTorch drop-in and the fused heads. Without PyTorch on a GPU, every row is skipped."""

from __future__ import annotations

from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from asv_bench.devices import has_gpu

Measured = dict[tuple[str, ...], Any]


def _can_run() -> bool:
    return (
        has_gpu() and find_spec("torch") is not None and find_spec("cupyloss.torch.nn") is not None
    )


class _Looked:
    """As in `gpu`, `setup_cache` measures everything once."""

    def setup(self, measured: Measured, *key: str) -> None:
        if key not in measured:
            raise NotImplementedError("not measured")
        self.figure = measured[key]


class DropIn(_Looked):
    params = (
        (
            "cross_entropy",
            "binary_cross_entropy_with_logits",
            "mse_loss",
            "triplet_margin_loss",
            "ctc_loss",
            "every loss",
            "a small MLP's step",
        ),
        ("small", "large"),
    )
    param_names = ("function", "size")

    def setup_cache(self) -> Measured:
        if not _can_run():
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

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def track_time_against_eager(self, *_: Any) -> float:
        return self.figure

    track_time_against_eager.unit = "times PyTorch's"  # type: ignore[attr-defined]


class ChangingSizes(_Looked):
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
        ("a new size", "the same again", "PyTorch", "CuPy, a new size", "CuPy, the same again"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not _can_run():
            return {}
        from asv_bench import changing

        return {(job, call): us for job, row in changing.measure() for call, us in row.items()}

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def track_time(self, *_: Any) -> float:
        return self.figure / 1e6

    track_time.unit = "seconds"  # type: ignore[attr-defined]


class Heads(_Looked):
    params = (
        (
            "Llama 3 8B",
            "Gemma 2 2B",
            "Qwen2.5 0.5B",
            "GPT-2",
            "Jensen-Shannon",
            "a step of Qwen2.5 0.5B",
        ),
        ("cupyloss", "cupyloss in 256 MB", "cupyloss, 3/4 ignored", "the three products"),
    )
    param_names = ("job", "implementation")

    def setup_cache(self) -> Measured:
        if not _can_run():
            return {}
        from asv_bench import heads

        jobs = [heads.cross_entropy, heads.distillation] + [heads.training_step] * bool(
            find_spec("transformers")
        )
        return {figure[:2]: figure[2:] for job in jobs for figure in job()}

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def track_time(self, *_: Any) -> float:
        return self.figure[0] / 1e3

    track_time.unit = "seconds"  # type: ignore[attr-defined]

    def track_peak_extra_memory(self, *_: Any) -> float:
        return self.figure[1] * 1e6

    track_peak_extra_memory.unit = "bytes"  # type: ignore[attr-defined]


class Ssim(_Looked):
    """The time is the GPU's. fused-ssim is timed if it can be imported."""

    params = (
        (
            "8 crops of 256 x 256",
            "64 crops of 256 x 256",
            "16 crops of 512 x 512",
            "an HD frame",
            "an HD frame, channels last",
            "a 4K frame",
        ),
        ("CuPy", "autograd", "fused-ssim", "PyTorch"),
    )
    param_names = ("job", "implementation")

    def setup_cache(self) -> Measured:
        if not _can_run():
            return {}
        from asv_bench import ssim

        return {(job, name): us for job, row in ssim.measure() for name, us in row.items()}

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def track_time(self, *_: Any) -> float:
        return self.figure / 1e6

    track_time.unit = "seconds"  # type: ignore[attr-defined]
