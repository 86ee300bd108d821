"""Time the value and gradient of SSIM beside fused-ssim and plain PyTorch, as a Markdown table.

Run ``python -m asv_bench.ssim``. Each figure is the GPU's time in microseconds, with the padding
"same", which is fused-ssim's default and its quickest. It is timed if it can be imported.
"""

from __future__ import annotations

import argparse
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d

import cupyloss as cl
import cupyloss.torch as ct
from asv_bench.devices import get_device
from asv_bench.measure import device_times
from asv_bench.tables import print_header, print_row
from asv_bench.timing import Effort, Loop

ARRAYS, AUTOGRAD, FUSED_SSIM, PYTORCH = COLUMNS = ("CuPy", "autograd", "fused-ssim", "PyTorch")
# Enough sets of inputs that none is still in the cache when its turn comes again.
_ROTATION_BYTES = 2**28
_OPTIONS: dict[str, Any] = {"data_range": 1.0, "padding": "same"}


class Job(NamedTuple):
    shape: tuple[int, int, int, int]
    layout: torch.memory_format = torch.contiguous_format


JOBS = {
    "8 crops of 256 x 256": Job((8, 3, 256, 256)),
    "64 crops of 256 x 256": Job((64, 3, 256, 256)),
    "16 crops of 512 x 512": Job((16, 3, 512, 512)),
    "an HD frame": Job((1, 3, 1080, 1920)),
    "an HD frame, channels last": Job((1, 3, 1080, 1920), torch.channels_last),
    "a 4K frame": Job((1, 3, 2160, 3840)),
}


def by_convolutions(x: Tensor, y: Tensor) -> Tensor:
    """The five moments, filtered together along each axis in turn."""
    maps = torch.cat([x, y, x * x, y * y, x * y], 1)
    taps = (torch.arange(-5.0, 6.0, device=x.device) ** 2 / -4.5).softmax(0)
    taps = taps.expand(maps.shape[1], 1, 1, -1)
    for weights in (taps, taps.mT):
        maps = conv2d(maps, weights, padding="same", groups=maps.shape[1])
    mean_x, mean_y, xx, yy, xy = maps.chunk(5, 1)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    return 1 - (luminance * (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)).mean()


def _both_passes(loss: Callable[..., Tensor], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(x, y)
    return value.detach(), torch.autograd.grad(value, x)[0]


def _calls(job: Job, device: str) -> dict[str, Callable[[], Any]]:
    """Each returns a value and a gradient, on the same new inputs."""
    y = torch.rand(job.shape, device=device).contiguous(memory_format=job.layout)
    x = (y + 0.1 * torch.randn_like(y)).requires_grad_()
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    arrays = xp.from_dlpack(x.detach()), xp.from_dlpack(y)
    calls: dict[str, Callable[[], Any]] = {
        ARRAYS: partial(cl.ssim_loss.value_and_grad, *arrays, **_OPTIONS),
        AUTOGRAD: partial(_both_passes, partial(ct.ssim_loss, **_OPTIONS), x, y),
    }
    if device == "cuda" and find_spec("fused_ssim"):
        similarity = importlib.import_module("fused_ssim").fused_ssim
        # It is spared the subtraction from 1, and the copy of its targets to channels first.
        calls[FUSED_SSIM] = partial(_both_passes, similarity, x, y.contiguous())
    return calls | {PYTORCH: partial(_both_passes, by_convolutions, x, y)}


def _check(calls: Mapping[str, Callable[[], Any]]) -> None:
    expected, slopes = calls[AUTOGRAD]()
    for name, call in calls.items():
        value, gradient = map(torch.from_dlpack, call())
        if name == FUSED_SSIM:
            value, gradient = 1 - value, -gradient
        # PyTorch's convolutions may round their inputs to TF32.
        tolerance = 2e-2 if name == PYTORCH else 1e-4
        errors = (value / expected - 1).abs(), (gradient - slopes).norm() / slopes.norm()
        if not all(error < tolerance for error in errors):
            raise AssertionError(f"{name} differs from cupyloss by {errors}")


def measure(
    jobs: Mapping[str, Job] = JOBS, device: str = "cuda"
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each job's name, and its microseconds by column. On the CPU they are of whole calls."""
    effort, runner = Effort(max_sets=8), get_device("gpu" if device == "cuda" else "cpu")
    for name, job in jobs.items():
        count = min(math.ceil(_ROTATION_BYTES / (8 * math.prod(job.shape))), effort.max_sets)
        sets = [_calls(job, device) for _ in range(count)]
        _check(sets[0])
        loops = [Loop([own[x] for own in sets], lambda _: runner.synchronize()) for x in sets[0]]
        yield name, dict(zip(sets[0], device_times(loops, runner, effort), strict=True))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    print_header(["job"], COLUMNS)
    for name, times in measure():
        print_row(name, *map(times.get, COLUMNS))
        rows.append(times)
    for column in (ARRAYS, AUTOGRAD) if FUSED_SSIM in rows[0] else ():
        ratios = [row[FUSED_SSIM] / row[column] for row in rows]
        print(
            f"\nfused-ssim's time over that through {column}: {geometric_mean(ratios):.2f}, "
            f"from {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
