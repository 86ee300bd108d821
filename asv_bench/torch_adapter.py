"""Time the PyTorch drop-in beside PyTorch's own losses, as a Markdown table.

Run ``python -m asv_bench.torch_adapter``. Each time is that of a forward and a backward pass in
float32, by the host's clock, with PyTorch's default settings.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from asv_bench.tables import print_header, print_row
from asv_bench.timing import Effort, Loop, call_times
from asv_bench.workers import Worker, close_all, default_jobs, share_out
from cupyloss.torch.nn import functional

SHAPES = {"small": (256, 128), "large": (16384, 4096)}
STEP = "a small MLP's step"
# The inputs of each function: a letter for each, as `_input` reads them.
FUNCTIONS = {
    "cross_entropy": "xl",
    "nll_loss": "xl",
    "binary_cross_entropy_with_logits": "xu",
    "binary_cross_entropy": "pu",
    "multilabel_soft_margin_loss": "xu",
    "kl_div": "xu",
    "mse_loss": "xu",
    "l1_loss": "xu",
    "huber_loss": "xu",
    "smooth_l1_loss": "xu",
    "poisson_nll_loss": "xu",
    "gaussian_nll_loss": "xup",
    "soft_margin_loss": "xs",
    "hinge_embedding_loss": "xs",
    "margin_ranking_loss": "xxs",
    "multi_margin_loss": "xl",
    "multilabel_margin_loss": "xm",
    "cosine_embedding_loss": "xxr",
    "triplet_margin_loss": "xxx",
    "triplet_margin_with_distance_loss": "xxx",
    "ctc_loss": "",
}
_EFFORT = Effort(seconds=0.006, rounds=20)
# The compiler has no kernel of its own for these, or cannot take them whole.
_UNCOMPILED = ("multi_margin_loss", "multilabel_margin_loss", "gaussian_nll_loss", "ctc_loss")

Times = dict[str, float]
"""Microseconds, by "cupyloss", "eager" and "compile"."""


def _input(letter: str, rows: int, columns: int) -> Tensor:
    uniform, labels = torch.rand(rows, columns), torch.randint(columns, (rows, columns))
    return {
        "x": lambda: torch.randn(rows, columns, requires_grad=True),
        "p": lambda: (0.9 * uniform + 0.05).requires_grad_(),
        "u": lambda: uniform,
        "s": lambda: 2 * uniform.round() - 1,
        "r": lambda: 2 * uniform[:, 0].round() - 1,
        "l": lambda: labels[:, 0].clone(),
        "m": lambda: labels.where(torch.arange(columns) < 5, -1),
    }[letter]()


def _inputs(name: str, size: str, device: str) -> list[Tensor]:
    rows, columns = SHAPES[size]
    with torch.device(device):
        if name != "ctc_loss":
            return [_input(letter, rows, columns) for letter in FUNCTIONS[name]]
        frames = 4 * math.isqrt(rows)
        batch, count = rows // frames, frames // 5
        logs = torch.randn(frames, batch, columns).log_softmax(2).requires_grad_()
        labels = torch.randint(1, columns, (batch, count))
    return [logs, labels, torch.full((batch,), frames), torch.full((batch,), count)]


def _both_passes(function: Callable[..., Tensor], inputs: list[Tensor]) -> None:
    for tensor in inputs:
        tensor.grad = None
    function(*inputs).backward()


def _time(calls: dict[str, Callable[[], Any]], device: str) -> Times:
    loops = [
        Loop([call], lambda _: getattr(torch, device).synchronize()) for call in calls.values()
    ]
    for loop in loops:
        loop.run(5)
    return dict(zip(calls, call_times(loops, _EFFORT), strict=True))


def _calls(name: str, size: str, device: str, compiles: bool) -> dict[str, Callable[[], Any]]:
    functions = {"cupyloss": getattr(functional, name), "eager": getattr(torch.nn.functional, name)}
    if compiles and name not in _UNCOMPILED:
        torch.compiler.reset()
        functions["compile"] = torch.compile(functions["eager"], dynamic=False)
    inputs = _inputs(name, size, device)
    return {peer: partial(_both_passes, function, inputs) for peer, function in functions.items()}


def _warm(name: str, size: str, device: str, compiles: bool) -> None:
    for call in _calls(name, size, device, compiles).values():
        call()
    torch.cuda.empty_cache()


def _step(device: str) -> Times:
    layers = (torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    images, labels = torch.randn(256, 784, device=device), torch.randint(10, (256,), device=device)

    def step(module: Any) -> None:
        optimizer.zero_grad()
        module.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return _time(
        {"cupyloss": partial(step, functional), "eager": partial(step, torch.nn.functional)}, device
    )


def measure(device: str = "cuda", *, compiles: bool = False) -> Iterator[tuple[str, str, Times]]:
    """Yield each function's name, size and times. The CPU gets only the small size."""
    sizes = list(SHAPES) if device == "cuda" else ["small"]
    jobs = [
        (name, size, device, compiles and size == "large") for size in sizes for name in FUNCTIONS
    ]
    if device == "cuda":
        # Compiling takes far longer than timing, so a pool fills the caches on disk first.
        workers = [Worker({"TORCHINDUCTOR_COMPILE_THREADS": "1"}) for _ in range(default_jobs())]
        try:
            list(share_out(workers, lambda worker, job: worker.call(_warm, *job), jobs[::-1]))
        finally:
            close_all(workers)
        # The driver clears up after them for a while, which would slow the first timings.
        time.sleep(2)
    for job in jobs:
        yield job[0], job[1], _time(_calls(*job), device)
    yield STEP, "small", _step(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--compile", action="store_true", help="time torch.compile on large tensors"
    )
    options = parser.parse_args()
    figures = ["cupyloss, µs", "eager, µs", "torch.compile, µs", "eager / cupyloss"]
    print_header(["function", "size"], figures)
    ratios: dict[str, list[float]] = {}
    for name, size, times in measure(options.device, compiles=options.compile):
        ratio = times["eager"] / times["cupyloss"]
        print_row(name, size, *map(times.get, ("cupyloss", "eager", "compile")), f"{ratio:.2f}")
        if name != STEP:
            ratios.setdefault(size, []).append(ratio)
    for size, own in ratios.items():
        print(f"\n{size}: geometric mean {geometric_mean(own):.2f}, worst {min(own):.2f}")


if __name__ == "__main__":
    # Workers can find a function only under its module's real name.
    from asv_bench import torch_adapter

    torch_adapter.main()
