"""Time the transducer's losses beside torchaudio's, as a Markdown table.

Run ``python -m asv_bench.speech``. Each figure is that of a forward and a backward pass through
PyTorch: its milliseconds, and its megabytes beyond the inputs and their gradients. The lengths of a
batch go from 60% to 100% of its longest sample's. torchaudio has no bfloat16.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import cupyloss.torch as ct
from asv_bench.heads import Figure, race
from asv_bench.tables import print_header, print_row
from cupyloss.torch import audio

OURS, PEER = "cupyloss", "torchaudio"
# Some calls take a few hundred microseconds, less than the host needs to get ahead of the GPU.
_REPEATS = 12


class Job(NamedTuple):
    batch: int
    frames: int
    labels: int
    classes: int
    dtype: torch.dtype
    width: int = 0
    """That of the joiner's hidden states, if the job includes its last layer."""


OF_LOGITS = {
    "32 letters": Job(32, 250, 200, 32, torch.float32),
    "128 pieces, float16": Job(32, 250, 60, 128, torch.float16),
    "500 pieces and a blank": Job(16, 300, 80, 501, torch.float32),
    "1024 pieces": Job(16, 400, 100, 1024, torch.float32),
    "1024 pieces, float16": Job(16, 400, 100, 1024, torch.float16),
}
OF_HIDDEN = {
    "a layer of 512 by 1024, float16": Job(16, 400, 100, 1024, torch.float16, 512),
    "a layer of 320 by 500, float16": Job(32, 300, 80, 500, torch.float16, 320),
    "a layer of 640 by 1025, float16": Job(16, 400, 100, 1025, torch.float16, 640),
    "a layer of 640 by 4096, float16": Job(16, 300, 60, 4096, torch.float16, 640),
}


class Result(NamedTuple):
    job: str
    ours: Figure
    theirs: Figure

    @property
    def speedup(self) -> float:
        return self.theirs.milliseconds / self.ours.milliseconds


def inputs_of(job: Job, device: str = "cuda") -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors that have a gradient, and the labels and lengths."""
    with torch.device(device):
        shares, cells = torch.linspace(1, 0.6, job.batch), (job.batch, job.frames, job.labels + 1)
        lengths = [(shares * most).round().int() for most in (job.frames, job.labels)]
        labels = torch.randint(1, job.classes, (job.batch, job.labels), dtype=torch.int32)
        learners = [torch.randn(*cells, job.width or job.classes, dtype=job.dtype)]
        if job.width:
            learners += torch.nn.Linear(job.width, job.classes, dtype=job.dtype).parameters()
    return [x.requires_grad_() for x in learners], [labels, *lengths]


def _time(job: str, peer: str, loss: Callable[[], Tensor], learners: list[Tensor]) -> Figure:
    (figure,) = race(job, {peer: lambda: torch.autograd.grad(loss(), learners)}, repeats=_REPEATS)
    return figure


def _contest(name: str, job: Job) -> Result:
    peer = partial(importlib.import_module("torchaudio.functional").rnnt_loss, blank=0)
    learners, texts = inputs_of(job)
    if not job.width:
        theirs = _time(name, PEER, partial(peer, *learners, *texts), learners)
        ours = partial(audio.rnnt_loss, *learners, *texts, blank=0)
    else:
        theirs = _time(name, PEER, lambda: peer(functional.linear(*learners), *texts), learners)
        hidden, weight, bias = learners
        quarter = int(theirs.megabytes * 1e6 / 4)
        ours = partial(
            ct.linear_rnnt_loss, hidden, weight, *texts, linear_bias=bias, max_memory=quarter
        )
    return Result(name, _time(name, OURS, ours, learners), theirs)


JOBS = {"rnnt_loss": OF_LOGITS, "linear_rnnt_loss": OF_HIDDEN}


def measure(loss: str) -> Iterator[Result]:
    """`linear_rnnt_loss` gets a quarter of the memory that the layer and torchaudio have taken."""
    return (_contest(name, job) for name, job in JOBS[loss].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", nargs="+", choices=JOBS, default=list(JOBS))
    losses = parser.parse_args().losses
    print_header(["job"], ["ms", "MB", f"{PEER}, ms", "MB", "speed-up"])
    for loss in losses:
        speedups = []
        for result in measure(loss):
            cells = (cell for x in result[1:] for cell in (f"{x.milliseconds:.2f}", x.megabytes))
            print_row(result.job, *cells, f"{result.speedup:.1f}")
            speedups.append(result.speedup)
        print_row(f"`{loss}`, geometric mean", *[None] * 4, f"{geometric_mean(speedups):.1f}")


if __name__ == "__main__":
    main()
