"""Time the fused heads beside their peers, as a Markdown table and a plot.

Run ``python -m asv_bench.heads``. Each figure is that of a forward and a backward pass in bfloat16:
its milliseconds, and its megabytes beyond the inputs and their gradients.
"""

from __future__ import annotations

import argparse
import csv
import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import cupyloss.torch as ct

SHAPES = {
    "Llama 3 8B": (8192, 4096, 128_256),
    "Gemma 2 2B": (8192, 2304, 256_000),
    "Qwen2.5 0.5B": (16_384, 896, 151_936),
    "GPT-2": (16_384, 768, 50_257),
}
"""Tokens, width and vocabulary."""
OURS = ("cupyloss", "cupyloss in 1 GB", "cupyloss in 256 MB", "cupyloss, 3/4 ignored")
FLOOR = "the three products"
PEERS = ("PyTorch eager", "torch.compile", "Liger", "cut-cross-entropy")
_PACKAGES = {"Liger": "liger_kernel", "cut-cross-entropy": "cut_cross_entropy"}
_CALLS = 4


class Figure(NamedTuple):
    job: str
    peer: str
    milliseconds: float
    megabytes: float


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), labels)


def _head(peer: str) -> Callable[..., Tensor]:
    if peer == "Liger":
        loss = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerFusedLinearCrossEntropyLoss()
        return lambda hidden, weight, labels: loss(weight, hidden, labels)
    if peer == "cut-cross-entropy":
        return importlib.import_module("cut_cross_entropy").linear_cross_entropy
    if peer in PEERS:
        return torch.compile(_eager, dynamic=False) if peer == "torch.compile" else _eager
    limit = {OURS[1]: 10**9, OURS[2]: 256 * 10**6}.get(peer, 2**32)
    return partial(ct.linear_cross_entropy, ignore_index=-100, max_memory=limit)


def _both_passes(loss: Callable[[], Tensor], wanted: Sequence[Tensor]) -> Any:
    return torch.autograd.grad(loss(), wanted)


def _race(
    job: str, calls: dict[str, Callable[[], Any]], *, counts_results: bool = False
) -> Iterator[Figure]:
    """Calls run back to back, as in training. At its power limit, a card slows down."""
    figures: dict[str, list[tuple[float, float]]] = {peer: [] for peer in calls}
    # The first round compiles, and warms the card up.
    for _ in range(2):
        for peer, call in calls.items():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            results = call()
            held = 0 if counts_results else held + sum(x.nbytes for x in results)
            megabytes = (torch.cuda.max_memory_allocated() - held) / 1e6
            del results
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(_CALLS):
                call()
            end.record()
            end.synchronize()
            figures[peer].append((start.elapsed_time(end) / _CALLS, megabytes))
    yield from (Figure(job, peer, *own[-1]) for peer, own in figures.items())
    torch.cuda.empty_cache()


def _layer(tokens: int, width: int, words: int) -> list[Tensor]:
    hidden, weight = (
        torch.randn(n, width, dtype=torch.bfloat16, device="cuda") for n in (tokens, words)
    )
    return [hidden, weight * width**-0.5]


def _products(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = hidden @ weight.T
    return logits @ weight, logits.T @ hidden


def _installed(peers: Sequence[str]) -> list[str]:
    return [peer for peer in peers if find_spec(_PACKAGES.get(peer, "torch"))]


def cross_entropy(peers: Sequence[str] = ()) -> Iterator[Figure]:
    for job, (tokens, width, words) in SHAPES.items():
        layer = [x.requires_grad_() for x in _layer(tokens, width, words)]
        labels = torch.randint(words, (tokens,), device="cuda")
        few = labels.where(torch.rand(tokens, device="cuda") < 0.25, -100)
        calls: dict[str, Callable[[], Any]] = {
            FLOOR: partial(_products, *_layer(tokens, width, -(-words // 64) * 64))
        }
        for peer in (*OURS, *_installed(peers)):
            loss = partial(_head(peer), *layer, few if peer == OURS[3] else labels)
            calls[peer] = partial(_both_passes, loss, layer)
        yield from _race(job, calls)


def distillation(peers: Sequence[str] = ()) -> Iterator[Figure]:
    student, teacher = (
        [x.requires_grad_() for x in _layer(4096, 896, 151_936)],
        _layer(4096, 3584, 151_936),
    )
    losses = {"cupyloss": partial(ct.linear_js_div, *student, *teacher)}
    if "Liger" in _installed(peers):
        theirs = importlib.import_module("liger_kernel.transformers").LigerFusedLinearJSD()
        losses["Liger"] = partial(theirs, *student, *teacher, None)
    yield from _race(
        "Jensen-Shannon", {k: partial(_both_passes, x, student) for k, x in losses.items()}
    )


def training_step(peers: Sequence[str] = ()) -> Iterator[Figure]:
    """Of Qwen2.5-0.5B with random weights, on 8 x 2048 tokens. Its memory is the whole peak."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from cupyloss.transformers import fuse_loss

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    config = Qwen2Config(
        **sizes,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model, tokens = (
            Qwen2ForCausalLM(config).bfloat16().train(),
            torch.randint(config.vocab_size, (8, 2048)),
        )
    stock, fused = model.forward, fuse_loss(model).forward
    losses = {
        "cupyloss": lambda: fused(input_ids=tokens, labels=tokens).loss,
        "PyTorch eager": lambda: stock(input_ids=tokens, labels=tokens).loss,
    }
    if "Liger" in _installed(peers):
        head, labels = _head("Liger"), functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        losses["Liger"] = lambda: head(
            model.model(tokens)[0].flatten(0, 1), model.lm_head.weight, labels
        )
    calls = {k: partial(_both_passes, x, list(model.parameters())) for k, x in losses.items()}
    yield from _race("a step of Qwen2.5 0.5B", calls, counts_results=True)


JOBS = {job.__name__: job for job in (cross_entropy, distillation, training_step)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--csv", type=Path, default=Path("heads.csv"))
    options = parser.parse_args()
    print("| job | implementation | ms | MB |\n|---|---|--:|--:|")
    with options.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Figure._fields)
        for job, peer, ms, mb in (x for name in options.jobs for x in JOBS[name](options.peers)):
            writer.writerow((job, peer, f"{ms:.2f}", f"{mb:.0f}"))
            print(f"| {job} | {peer} | {ms:.1f} | {mb:.0f} |", flush=True)
    from asv_bench.plots import draw_heads

    draw_heads(options.csv, options.csv.with_suffix(".png"))


if __name__ == "__main__":
    main()
