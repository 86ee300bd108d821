"""Time jobs whose sizes change at every step, as a Markdown table.

Run ``python -m asv_bench.changing``. Each time is the median, over 150 sizes, of a forward and a
backward pass by the host's clock, with a wait after each.
"""

from __future__ import annotations

import argparse
import importlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as theirs

import cupyloss as cl
import cupyloss.torch as ct
from asv_bench.peers import torch_formulas
from asv_bench.tables import print_header, print_row
from asv_bench.timing import clocked
from cupyloss.torch import ops
from cupyloss.torch.nn import functional as ours

Draw = Callable[[int, int], int]
NEW, AGAIN, PYTORCH, CUPY_NEW, CUPY_AGAIN = COLUMNS = (
    "a new size",
    "the same again",
    "PyTorch",
    "CuPy, a new size",
    "CuPy, the same again",
)
_LIBRARIES = ((NEW, AGAIN), (PYTORCH,), (CUPY_NEW, CUPY_AGAIN))
# A library keeps the processor's caches for so many steps. Turns even out a host's drift.
_TURN = 25


class Step(NamedTuple):
    """The inputs of one step, and three ways to its loss and gradient."""

    inputs: tuple[Tensor, ...]
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    on_arrays: Callable[..., Any]


def _scores(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Step:
    fused = cl.sparse_softmax_cross_entropy.value_and_grad
    on_arrays = partial(fused, axis=1, ignore_index=-100, reduction="mean")
    return Step((logits, labels), ours.cross_entropy, theirs.cross_entropy, on_arrays)


def _tokens(draw: Draw) -> Step:
    count = draw(500, 4000)
    return _cross_entropy(_scores(count, 8000), torch.randint(8000, (count,)))


def _images(draw: Draw) -> Step:
    sides = draw(128, 384), draw(128, 384)
    return _cross_entropy(_scores(4, 21, *sides), torch.randint(21, (4, *sides)))


def _offsets(draw: Draw) -> Step:
    inputs = _scores(count := draw(50, 5000), 4), torch.randn(count, 4)
    return Step(
        inputs, ours.smooth_l1_loss, theirs.smooth_l1_loss, cl.smooth_l1_loss.value_and_grad
    )


def _boxes(draw: Draw) -> Step:
    corners = torch.rand(2, draw(50, 5000), 2, 2).cumsum(2).flatten(2)
    inputs = corners[0].clone().requires_grad_(), corners[1].clone()
    return Step(
        inputs,
        partial(ops.generalized_box_iou_loss, reduction="mean"),
        partial(torch_formulas.LOSSES["giou"], reduction="mean"),
        partial(cl.generalized_box_iou_loss.value_and_grad, reduction="mean"),
    )


def _speech(draw: Draw) -> Step:
    frames, longest = draw(150, 400), draw(20, 60)
    logs = torch.randn(frames, 16, 64).log_softmax(2).requires_grad_()
    lengths = torch.randint(frames // 2 + 60, frames + 1, (16,)), torch.randint(10, longest, (16,))
    inputs = (logs, torch.randint(1, 64, (16, longest)), *lengths)
    return Step(inputs, ours.ctc_loss, theirs.ctc_loss, cl.ctc_loss.value_and_grad)


def _head(draw: Draw) -> Step:
    hidden, weight = (_scores(n, 512, dtype=torch.float16) for n in (draw(500, 4000), 32_000))
    inputs = (
        hidden,
        weight.detach().mul(0.02).requires_grad_(),
        torch.randint(32_000, hidden.shape[:1]),
    )
    return Step(
        inputs,
        partial(ct.linear_cross_entropy, ignore_index=-100, reduction="mean"),
        lambda x, w, labels: theirs.cross_entropy(theirs.linear(x, w), labels),
        partial(cl.linear_cross_entropy.value_and_grad, ignore_index=-100, reduction="mean"),
    )


def _embedding(draw: Draw) -> Step:
    index = torch.randint(20_000, (draw(500, 20_000),))
    return Step(
        (_scores(20_000, 128), index, torch.randn(len(index), 128)),
        lambda table, index, _: ct.getitem(table, index).sum(),
        lambda table, index, _: table[index].sum(),
        lambda table, index, rows: cl.getitem_backward(rows, table.shape, index),
    )


JOBS = {
    "cross-entropy of tokens": _tokens,
    "cross-entropy of images": _images,
    "smooth L1 of boxes": _offsets,
    "generalized IoU": _boxes,
    "CTC": _speech,
    "a language model's head": _head,
    "the gradient of an embedding": _embedding,
}


def measure(device: str = "cuda", steps: int = 150) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each job's name, and its microseconds by column. On the CPU, NumPy stands for CuPy."""
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    wait = getattr(torch, device).synchronize

    def time_of(job: Callable[[Draw], Step], column: str, seed: int) -> float:
        """Every call gets new inputs, as in a training loop, so a repeated size finds no cache."""
        with torch.device(device):
            call = _call(job(random.Random(seed).randint), column, xp)
        return clocked(call, wait)

    for name, job in JOBS.items():
        times = defaultdict(list)
        for turn in range(0, steps, _TURN):
            # Each library has sizes of its own: BLAS and the allocator would remember another's.
            for library, columns in enumerate(_LIBRARIES):
                for step in range(turn, min(turn + _TURN, steps)):
                    for column in columns:
                        times[column].append(time_of(job, column, 3 * step + library))
        yield name, {column: median(own) for column, own in times.items()}


def _call(step: Step, column: str, xp: Any) -> Callable[[], object]:
    if column in (CUPY_NEW, CUPY_AGAIN):
        return partial(step.on_arrays, *[xp.from_dlpack(x.detach()) for x in step.inputs])
    loss = step.theirs if column == PYTORCH else step.ours
    return lambda: loss(*step.inputs).backward()


RATIOS = {
    "a new size over a repeated one, through PyTorch": (NEW, AGAIN),
    "a new size over a repeated one, through CuPy": (CUPY_NEW, CUPY_AGAIN),
    "a new size over PyTorch's time": (NEW, PYTORCH),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=150)
    options, rows = parser.parse_args(), []
    print_header(["job"], COLUMNS)
    for name, times in measure(options.device, options.steps):
        print_row(name, *map(times.get, COLUMNS))
        rows.append(times)
    for name, (above, below) in RATIOS.items():
        print(f"\n{name}: {geometric_mean(row[above] / row[below] for row in rows):.2f}")


if __name__ == "__main__":
    main()
