"""Time forward and backward of `cupyloss.torch` beside PyTorch's own, as a Markdown table.

Run ``python -m asv_bench.torch_adapter``. Both sides are eager, and the clock is the host's. As in
the other benchmarks, autograd stays on the calling thread, unless ``--threads`` is given.
"""

from __future__ import annotations

import argparse
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cupyloss.torch as ct
from asv_bench.timing import Effort, Loop, call_times

SHAPES = {"cuda": [(256, 128), (16384, 4096)], "cpu": [(256, 128), (1024, 512)]}
EFFORT = Effort(seconds=0.02, rounds=5)

Function = Callable[..., torch.Tensor]


def focal(logits: torch.Tensor, targets: torch.Tensor, reduction: str) -> torch.Tensor:
    """PyTorch has no focal loss, so this is the formula in its operators."""
    miss = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), targets)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return getattr((0.75 - 0.5 * targets) * entropy * miss**2, reduction)()


def cases(shape: tuple[int, int], device: str) -> Iterator[tuple[Function, Function, list[Any]]]:
    """Yield our function, PyTorch's, and their inputs."""
    x, y, z = (torch.randn(shape, device=device, requires_grad=True) for _ in range(3))
    targets = (y > 1).float()
    labels = torch.randint(shape[1], shape[:1], device=device)
    rows = torch.randint(shape[0], shape[:1], device=device)
    yield ct.sigmoid_focal_loss, focal, [x, targets]
    yield ct.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits, [x, targets]
    yield ct.sparse_softmax_cross_entropy, F.cross_entropy, [x, labels]
    yield ct.multi_margin_loss, F.multi_margin_loss, [x, labels]
    yield ct.triplet_margin_loss, F.triplet_margin_loss, [x, y, z]
    yield ct.getitem, operator.getitem, [x, rows]


def microseconds(function: Function, inputs: list[Any], device: str) -> float:
    if function not in (ct.getitem, operator.getitem):
        function = partial(function, reduction="mean")
    wanted = [x for x in inputs if x.requires_grad]
    upstream = torch.ones_like(function(*inputs))
    loop = Loop(
        [lambda: torch.autograd.grad(function(*inputs), wanted, upstream)],
        lambda _: getattr(torch, device).synchronize(),
    )
    loop.run(3)
    return call_times([loop], EFFORT)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cuda")
    parser.add_argument("--threads", action="store_true", help="let autograd use its own thread")
    options = parser.parse_args()
    device = options.device
    torch.autograd.set_multithreading_enabled(options.threads)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, PyTorch {torch.__version__}, float32, forward and backward\n")
    print("| function | shape | cupyloss.torch (µs) | PyTorch (µs) | speed-up |")
    print("|---|---|--:|--:|--:|")
    for shape in SHAPES[device]:
        for ours, theirs, inputs in cases(shape, device):
            mine, other = (microseconds(f, inputs, device) for f in (ours, theirs))
            size = " x ".join(map(str, shape))
            print(f"| `{ours.__name__}` | {size} | {mine:.0f} | {other:.0f} | {other / mine:.2f} |")


if __name__ == "__main__":
    main()
