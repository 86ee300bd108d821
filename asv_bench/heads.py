"""Time the fused heads beside their peers, as a Markdown table and a plot.

Run ``python -m asv_bench.heads``. Each figure is that of a forward and a backward pass in bfloat16:
its milliseconds, and its megabytes beyond the inputs and their gradients. A peer that is not
installed is left out.
"""

from __future__ import annotations

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import cupyloss.torch as ct
from asv_bench.tables import print_header, print_row

SHAPES = {
    "Llama 3 8B": (8192, 4096, 128_256),
    "Gemma 2 2B": (8192, 2304, 256_000),
    "Qwen2.5 1.5B": (16_384, 1536, 151_936),
    "Qwen2.5 0.5B": (16_384, 896, 151_936),
    "TinyLlama": (4096, 2048, 32_000),
    "GPT-2": (16_384, 768, 50_257),
}
"""Tokens, width and vocabulary."""
POLICIES = {"Qwen2.5 1.5B": (16_384, 1536, 151_936), "Llama 3 8B": (24_576, 4096, 128_256)}
OURS, FLOOR, TUNED_LIGER = "cupyloss", "the products alone", "Liger, chunk_mem_const=16"
LIMITS = {"cupyloss in 1 GB": 10**9, "cupyloss in 256 MB": 256 * 10**6}
FEW = "cupyloss, 3/4 ignored"
OTHERS = {
    **dict.fromkeys((*LIMITS, FEW, "PyTorch eager", "torch.compile"), "torch"),
    **dict.fromkeys(("Liger", TUNED_LIGER), "liger_kernel"),
    "cut-cross-entropy": "cut_cross_entropy",
    "TRL": "trl",
}
"""The contestants beside `OURS` and `FLOOR`, and the package that each needs."""
_ROUNDS, _CALLS = 4, 2

Calls = dict[str, Callable[[], Any]]


class Figure(NamedTuple):
    job: str
    peer: str
    milliseconds: float
    megabytes: float


def race(
    job: str, calls: Calls, *, counts_results: bool = False, repeats: int = _CALLS
) -> Iterator[Figure]:
    """A card slows down at its power limit, so the contestants take turns, without a pause."""
    megabytes, spans = {}, defaultdict(list)
    for peer, call in calls.items():
        # The first call compiles, and may try kernels that take other memory.
        call()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        results = sum(x.nbytes for x in call())
        held = 0 if counts_results else held + results
        megabytes[peer] = (torch.cuda.max_memory_allocated() - held) / 1e6
    for turn in range(_ROUNDS):
        for peer in list(calls)[:: -1 if turn % 2 else 1]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(repeats):
                calls[peer]()
            end.record()
            spans[peer].append((start, end))
    torch.cuda.synchronize()
    for peer in calls:
        milliseconds = median(start.elapsed_time(end) for start, end in spans[peer]) / repeats
        yield Figure(job, peer, milliseconds, megabytes[peer])
    torch.cuda.empty_cache()


def _passes(losses: Calls, inputs: Sequence[Tensor], others: Sequence[str]) -> Calls:
    """Both passes of each loss that is in the race."""
    wanted = [x for x in inputs if x.requires_grad]
    return {
        peer: partial(lambda loss: torch.autograd.grad(loss(), wanted), loss)
        for peer, loss in losses.items()
        if peer in (OURS, *others)
    }


def _layer(tokens: int, width: int, words: int, learners: int = 2) -> list[Tensor]:
    hidden, weight = (
        torch.randn(n, width, dtype=torch.bfloat16, device="cuda") for n in (tokens, words)
    )
    return [x.requires_grad_(i < learners) for i, x in enumerate([hidden, weight * width**-0.5])]


@torch.no_grad()
def _products(*layers: Sequence[Tensor]) -> list[Tensor]:
    """The logits of each layer, and one product for each of its gradients, on aligned words."""
    results = []
    for hidden, whole in layers:
        weight = whole[: len(whole) // 64 * 64]
        logits = hidden @ weight.T
        results += [logits @ weight] if hidden.requires_grad else []
        results += [logits.T @ hidden] if whole.requires_grad else []
    return results


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), labels)


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(import_module(module), function)(*args, **kwargs)


_liger = partial(_call, "liger_kernel.transformers.functional.liger_fused_linear_cross_entropy")


def cross_entropy(others: Sequence[str]) -> Iterator[Figure]:
    for job, (tokens, width, words) in SHAPES.items():
        layer, labels = _layer(tokens, width, words), torch.randint(words, (tokens,), device="cuda")
        few = labels.where(torch.rand(tokens, device="cuda") < 0.25, -100)
        ours = partial(ct.linear_cross_entropy, *layer, ignore_index=-100)
        losses: Calls = {
            OURS: partial(ours, labels),
            **{name: partial(ours, labels, max_memory=limit) for name, limit in LIMITS.items()},
            FEW: partial(ours, few),
            "PyTorch eager": partial(_eager, *layer, labels),
            "torch.compile": partial(torch.compile(_eager, dynamic=False), *layer, labels),
            "Liger": partial(_liger, *layer, labels),
            TUNED_LIGER: partial(_liger, *layer, labels, chunk_mem_const=16),
            "cut-cross-entropy": partial(
                _call, "cut_cross_entropy.linear_cross_entropy", *layer, labels
            ),
        }
        calls = {FLOOR: partial(_products, layer), **_passes(losses, layer, others)}
        # A contestant that draws little power leaves the card several per cent quicker for the
        # next one. That is as much as the quickest differ by, so they race among themselves.
        quickest = {
            k: calls.pop(k) for k in (FLOOR, OURS, "torch.compile", TUNED_LIGER) if k in calls
        }
        yield from race(job, quickest, repeats=3)
        yield from race(job, calls, repeats=1)


def _weighted(advantages: Tensor, function: Callable[..., Any], *args: Any) -> Tensor:
    """As in a policy gradient. The entropy is made too, but only to be logged."""
    log_probs, *_ = function(*args)
    return (log_probs * advantages).sum()


def _trl_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    """With the width of a tile that TRL's trainers use, and none of its further results."""
    function = import_module("trl.kernels").ChunkedLogProbFunction
    return function.apply(hidden, weight, None, labels, 1.0, 32_768, None, 1.0, ("entropy",))


def log_probs(others: Sequence[str]) -> Iterator[Figure]:
    for model, (tokens, width, words) in POLICIES.items():
        for learners, kind in enumerate(("frozen", "trained"), 1):
            layer = _layer(tokens, width, words, learners)
            labels = torch.randint(words, (tokens,), device="cuda")
            loss = partial(_weighted, torch.randn(tokens, device="cuda"))
            losses: Calls = {
                OURS: partial(loss, ct.linear_log_prob_and_entropy, *layer, labels),
                "TRL": partial(loss, _trl_log_probs, *layer, labels),
            }
            calls = {FLOOR: partial(_products, layer), **_passes(losses, layer, others)}
            yield from race(f"log-probabilities, {model}, {kind}", calls)


def _trl_divergence(student: Sequence[Tensor], teacher: Sequence[Tensor], beta: float) -> Tensor:
    function = import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    return function.apply(*student, None, *teacher, None, beta)[0].mean()


def distillation(others: Sequence[str]) -> Iterator[Figure]:
    """Of Qwen2.5 1.5B, from a teacher twice as wide."""
    student, teacher = _layer(4096, 1536, 151_936), _layer(4096, 3072, 151_936, learners=0)
    liger = partial(_call, "liger_kernel.transformers.functional.liger_fused_linear_jsd")
    for job, ours, beta in (("KL", ct.linear_kl_div, 0.0), ("JS", ct.linear_js_div, 0.5)):
        losses: Calls = {
            OURS: partial(ours, *student, *teacher),
            "TRL": partial(_trl_divergence, student, teacher, beta),
            "Liger": partial(liger, *student, *teacher, jsd_beta=beta),
        }
        calls = {FLOOR: partial(_products, student, teacher), **_passes(losses, student, others)}
        yield from race(f"distillation by {job}", calls)


def training_step(others: Sequence[str]) -> Iterator[Figure]:
    """Of Qwen2.5-0.5B with random weights, on 8 x 2048 tokens. Its memory is the whole peak."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from cupyloss.transformers import fuse_loss, unfuse_loss

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    config = Qwen2Config(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    with torch.device("cuda"):
        model = Qwen2ForCausalLM(config).bfloat16().train()
        tokens = torch.randint(config.vocab_size, (8, 2048))
    labels = functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()

    def own_loss(switch: Callable[[Any], Any]) -> Tensor:
        switch(model)
        return model(input_ids=tokens, labels=tokens).loss

    def liger(**options: int) -> Tensor:
        return _liger(model.model(tokens)[0].flatten(0, 1), model.lm_head.weight, labels, **options)

    losses: Calls = {
        OURS: partial(own_loss, fuse_loss),
        "PyTorch eager": partial(own_loss, unfuse_loss),
        "Liger": liger,
        TUNED_LIGER: partial(liger, chunk_mem_const=16),
    }
    calls = _passes(losses, list(model.parameters()), others)
    yield from race("a step of Qwen2.5 0.5B", calls, counts_results=True, repeats=1)


JOBS = {job.__name__: job for job in (cross_entropy, log_probs, distillation, training_step)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", choices=OTHERS, default=list(OTHERS))
    parser.add_argument("--csv", type=Path, default=Path("heads.csv"))
    options, times = parser.parse_args(), {}
    others = [peer for peer in options.peers if find_spec(OTHERS[peer])]
    print_header(["job", "implementation"], ["ms", "MB"])
    with options.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Figure._fields)
        for job, peer, ms, mb in (x for name in options.jobs for x in JOBS[name](others)):
            times[job, peer] = ms
            writer.writerow((job, peer, f"{ms:.2f}", f"{mb:.0f}"))
            print_row(job, peer, f"{ms:.2f}", mb)
    if "cross_entropy" in options.jobs:
        ratio = geometric_mean(times[job, OURS] / times[job, FLOOR] for job in SHAPES)
        print(f"\nThe cross-entropy takes {ratio:.3f} times its products, in geometric mean.")
        from asv_bench.plots import draw_heads

        draw_heads(options.csv, options.csv.with_suffix(".png"))


if __name__ == "__main__":
    main()
