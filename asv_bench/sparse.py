"""Time the sparse gradient of an embedding beside PyTorch's, as a Markdown table.

Run ``python -m asv_bench.sparse``. Each time is a median by the host's clock, with a wait after
each call. PyTorch's gradient is coalesced, as its sparse optimisers need it to be.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cupyloss as cl
import cupyloss.torch as ct
from asv_bench.tables import print_header, print_row
from asv_bench.timing import clocked


class Job(NamedTuple):
    indices: int
    rows: int
    width: int
    is_skewed: bool
    """If so, a row's frequency is the inverse of its number, as a word's is."""


JOBS = {
    "16,000 words of 1 M x 64": Job(16_000, 10**6, 64, True),
    "16,000 items of 5 M x 128": Job(16_000, 5 * 10**6, 128, False),
    "100,000 words of 2 M x 128": Job(10**5, 2 * 10**6, 128, True),
    "1 M words of 5 M x 128": Job(10**6, 5 * 10**6, 128, True),
    "1 M items of 5 M x 64": Job(10**6, 5 * 10**6, 64, False),
    "1 M items of 5 M x 16": Job(10**6, 5 * 10**6, 16, False),
}
COLUMNS = ("on arrays", "PyTorch's operators", "backward pass", "PyTorch's backward pass")


def measure(device: str = "cuda", repeats: int = 15) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each job's name, and its microseconds by column. On the CPU, NumPy stands for CuPy."""
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    wait = getattr(torch, device).synchronize

    for name, job in JOBS.items():
        with torch.device(device):
            calls = _calls(job, xp)
        # Handing each backward pass to another thread is much of the cost of a small one.
        with torch.autograd.set_multithreading_enabled(False):
            times = [[clocked(call, wait) for _ in range(1 + repeats)][1:] for call in calls]
        yield name, dict(zip(COLUMNS, map(median, times), strict=True))


def _calls(job: Job, xp: Any) -> list[Callable[[], object]]:
    draws = torch.rand(job.indices, dtype=torch.float64)
    index = (job.rows**draws - 1 if job.is_skewed else job.rows * draws).long()
    table = torch.empty(job.rows, job.width, requires_grad=True)
    upstream = torch.randn(job.indices, job.width)
    rows, positions = xp.from_dlpack(upstream), xp.from_dlpack(index)

    def backward_pass(result: Tensor) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(result, table, upstream, retain_graph=True)[0].coalesce()

    operator = torch.ops.aten.embedding_backward.default
    return [
        lambda: cl.getitem_backward.sparse(rows, (job.rows, job.width), positions),
        lambda: operator(upstream, index, job.rows, -1, False, True).coalesce(),
        backward_pass(ct.getitem(table, index, sparse=True)),
        backward_pass(torch.nn.functional.embedding(index, table, sparse=True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print_header(["job"], COLUMNS)
    for name, times in measure(options.device, options.repeats):
        print_row(name, *times.values())


if __name__ == "__main__":
    main()
