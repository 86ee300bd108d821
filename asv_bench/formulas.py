"""Time losses that are made of formulas, as a Markdown table.

Run ``python -m asv_bench.formulas``. Each time is that of the kernels for one value and gradient.
The peers are one graph of `torch.compile` for both, and plain CuPy with a hand-derived gradient.
"""

from __future__ import annotations

import argparse
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

import cupyloss as cl
from asv_bench.devices import Array, Gpu, get_device
from asv_bench.measure import device_times
from asv_bench.peers.pytorch import Eager
from asv_bench.tables import print_header, print_row
from asv_bench.timing import THOROUGH, Call, Loop, call_times

ELEMENTS = 2**26
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@cl.elementwise_loss
def charbonnier(predictions, targets, *, eps=1e-3):
    return np.sqrt((predictions - targets) ** 2 + eps**2)


@cl.elementwise_loss
def negative_binomial(log_means, counts, *, size=2.0):
    odds = log_means - np.log(size)
    ways = special.gammaln(counts + size) - special.gammaln(size) - special.gammaln(counts + 1)
    return -(ways + counts * special.log_expit(odds) + size * special.log_expit(-odds))


@cl.elementwise_loss
def censored(means, observed, *, limit=1.0):
    residual = means - observed
    return np.where(observed >= limit, -special.log_ndtr(residual), residual**2 / 2)


@cl.elementwise_loss
def varifocal(logits, qualities, *, alpha=0.75, gamma=2.0):
    weight = np.where(qualities > 0, qualities, alpha * special.expit(logits) ** gamma)
    return weight * (np.logaddexp(0, logits) - qualities * logits)


@cl.row_loss
def poly(logits, labels, *, epsilon=2.0):
    log_p = logits[labels] - cl.logsumexp(logits)
    return epsilon * (1 - np.exp(log_p)) - log_p


@cl.row_loss
def listnet(scores, relevances):
    wanted = np.exp(relevances - cl.logsumexp(relevances))
    return (wanted * (cl.logsumexp(scores) - scores)).sum()


class InTorch:
    @staticmethod
    def charbonnier(x: Tensor, t: Tensor) -> Tensor:
        return torch.sqrt((x - t) ** 2 + 1e-6)

    @staticmethod
    def negative_binomial(x: Tensor, t: Tensor) -> Tensor:
        odds, ways = x - 0.6931471805599453, torch.lgamma(t + 2) - torch.lgamma(t + 1)
        return -(ways + t * functional.logsigmoid(odds) + 2 * functional.logsigmoid(-odds))

    @staticmethod
    def censored(x: Tensor, t: Tensor) -> Tensor:
        # PyTorch has no log_ndtr for bfloat16.
        r = x.float() - t
        return torch.where(t >= 1, -torch.special.log_ndtr(r), r**2 / 2)

    @staticmethod
    def varifocal(x: Tensor, t: Tensor) -> Tensor:
        weight = torch.where(t > 0, t, 0.75 * torch.sigmoid(x) ** 2)
        return weight * functional.binary_cross_entropy_with_logits(x, t, reduction="none")

    @staticmethod
    def poly(x: Tensor, labels: Tensor) -> Tensor:
        # A mask's gradient needs no scatter, so it fuses where that of `gather` would not.
        is_label = labels[:, None] == torch.arange(x.shape[1], device=x.device)
        log_p = torch.where(is_label, x, 0).sum(1) - torch.logsumexp(x, 1)
        return 2 * (1 - log_p.exp()) - log_p

    @staticmethod
    def listnet(x: Tensor, t: Tensor) -> Tensor:
        return -(t.softmax(1) * x.log_softmax(1)).sum(1)


class ByHand:
    """Each returns the losses and their gradients, for CuPy or NumPy."""

    def __init__(self, xp: Any, own_special: Any) -> None:
        self.xp, self.special = xp, own_special

    def charbonnier(self, x: Array, t: Array) -> tuple[Array, Array]:
        r = x - t
        losses = self.xp.sqrt(r * r + 1e-6)
        return losses, r / losses

    def negative_binomial(self, x: Array, t: Array) -> tuple[Array, Array]:
        own, odds, total = self.special, x - 0.6931471805599453, t + 2
        ways = own.gammaln(total) - own.gammaln(t + 1)
        return total * self.xp.logaddexp(0, odds) - t * odds - ways, total * own.expit(odds) - t

    def censored(self, x: Array, t: Array) -> tuple[Array, Array]:
        xp, r, is_censored = self.xp, x - t, t >= 1
        half_square, log_share = r * r / 2, self.special.log_ndtr(r)
        slope = xp.exp(-half_square - log_share) * -0.3989422804014327
        return xp.where(is_censored, -log_share, half_square), xp.where(is_censored, slope, r)

    def varifocal(self, x: Array, t: Array) -> tuple[Array, Array]:
        xp, p, is_object = self.xp, self.special.expit(x), t > 0
        weight, entropy = xp.where(is_object, t, 0.75 * p * p), xp.logaddexp(0, x) - t * x
        return weight * entropy, weight * (p - t + xp.where(is_object, 0, 2 * (1 - p) * entropy))

    def poly(self, x: Array, labels: Array) -> tuple[Array, Array]:
        log_p, own = self._log_softmax(x), (self.xp.arange(len(x)), labels)
        gradient = self.xp.exp(log_p)
        p = gradient[own]
        gradient[own] -= 1
        return 2 * (1 - p) - log_p[own], gradient * (1 + 2 * p)[:, None]

    def listnet(self, x: Array, t: Array) -> tuple[Array, Array]:
        log_p, wanted = self._log_softmax(x), self.xp.exp(self._log_softmax(t))
        return -(wanted * log_p).sum(1), self.xp.exp(log_p) - wanted

    def _log_softmax(self, x: Array) -> Array:
        shifted = x - x.max(1, keepdims=True)
        return shifted - self.xp.log(self.xp.exp(shifted).sum(1, keepdims=True))

    def mean(self, name: str, *arrays: Array) -> tuple[Array, Array]:
        losses, gradient = getattr(self, name)(*arrays)
        gradient /= losses.size
        return losses.mean(), gradient


class Job(NamedTuple):
    loss: cl.Loss[...]
    columns: int
    targets: Callable[[Tensor], Tensor]

    def inputs(self, elements: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
        x = torch.randn(elements // self.columns, self.columns, device=device)
        targets = self.targets(x)
        return x.to(dtype), targets.to(dtype) if targets.is_floating_point() else targets


JOBS = (
    Job(charbonnier, 1024, torch.randn_like),
    Job(negative_binomial, 1024, lambda x: torch.poisson(3 * torch.rand_like(x))),
    Job(censored, 1024, lambda x: torch.randn_like(x).clamp(max=1)),
    Job(varifocal, 80, lambda x: torch.rand_like(x) * (torch.rand_like(x) < 0.05)),
    Job(poly, 1000, lambda x: torch.randint(x.shape[1], x.shape[:1], device=x.device)),
    Job(listnet, 200, lambda x: torch.randint_like(x, 5)),
)


def in_torch(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return what gives the gradient and the mean."""
    formula = getattr(InTorch, name)
    return torch.func.grad_and_value(lambda x, t: formula(x, t).float().mean())


def _operands(job: Job, dtype: str, gpu: Gpu) -> tuple[tuple[Tensor, Tensor], list[Array]]:
    tensors = job.inputs(ELEMENTS, DTYPES[dtype], "cuda")
    return tensors, list(map(Eager(gpu).export, tensors))


def _loops(calls: Iterable[Call], gpu: Gpu) -> list[Loop]:
    return [Loop([call], lambda _: gpu.synchronize()) for call in calls]


def measure() -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each formula's name, and our microseconds by dtype."""
    gpu = get_device("gpu")
    for job in JOBS:
        calls = [partial(job.loss.value_and_grad, *_operands(job, x, gpu)[1]) for x in DTYPES]
        times = device_times(_loops(calls, gpu), gpu, THOROUGH)
        yield job.loss.__name__, dict(zip(DTYPES, times, strict=True))


def _calls(job: Job, dtype: str, gpu: Gpu) -> dict[str, Call]:
    from cupyx.scipy import special as cupy_special

    name, (tensors, arrays) = job.loss.__name__, _operands(job, dtype, gpu)
    compiled = torch.compile(in_torch(name), fullgraph=True, dynamic=False)
    calls = {
        "ours": partial(job.loss.value_and_grad, *arrays),
        "compiled": partial(compiled, *tensors),
    }
    if dtype == "f32":
        calls["cupy"] = partial(ByHand(gpu.xp, cupy_special).mean, name, *arrays)
    gradient, value = calls["compiled"]()
    own_value, own_gradient = calls["ours"]()
    own = torch.from_dlpack(own_gradient.view(np.uint8)).view(gradient.dtype)
    assert abs(float(own_value) / float(value) - 1) < 1e-2, name
    assert (own - gradient).abs().max() < 0.03 * gradient.abs().max(), name
    return calls


def _large(jobs: list[tuple[Job, str]], gpu: Gpu) -> None:
    print_header(["formula"], ["µs", "of floor speed", "against `torch.compile`", "against CuPy"])
    shares = []
    for job, dtype in jobs:
        calls = _calls(job, dtype, gpu)
        ours, *peers = device_times(_loops(calls.values(), gpu), gpu, THOROUGH)
        x, targets = calls["ours"].args
        shares.append((2 * x.nbytes + targets.nbytes) / gpu.bandwidth * 1e6 / ours)
        ratios = [*(f"{peer / ours:.2f}×" for peer in peers), None][:2]  # noqa: RUF001
        print_row(f"{job.loss.__name__}, {dtype}", ours, f"{shares[-1]:.0%}", *ratios)
    print(f"\n{geometric_mean(shares):.0%} of floor speed in geometric mean")


def _small(gpu: Gpu) -> None:
    x, labels = gpu.xp.ones((32, 100), np.float32), gpu.xp.zeros(32, np.int64)
    calls = {
        "charbonnier": partial(charbonnier.value_and_grad, x, x + 1),
        "log_cosh_loss": partial(cl.log_cosh_loss.value_and_grad, x, x + 1),
        "poly": partial(poly.value_and_grad, x, labels),
        "softmax_focal_loss": partial(
            cl.softmax_focal_loss.value_and_grad, x, labels, reduction="mean"
        ),
    }
    for name, us in zip(calls, call_times(_loops(calls.values(), gpu), THOROUGH), strict=True):
        print(f"a small call of {name}: {us:.1f} µs")


def _first_results(gpu: Gpu) -> None:
    """A constant that no earlier run had keeps the kernels out of the disk cache."""
    new, x = uuid.uuid4().int % 10**9 / 1e9, gpu.xp.ones((4096, 200), np.float32)
    for decorate, formula in (
        (cl.elementwise_loss, lambda x, t: special.gammaln(x + t) - new * special.log_ndtr(x)),
        (cl.row_loss, lambda x, t: (t * (cl.logsumexp(x) - x)).sum() * new),
    ):
        start = time.perf_counter()
        float(decorate(formula).value_and_grad(x, x)[0])
        print(f"from {decorate.__name__} to a first result: {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.formulas", description=__doc__)
    parser.add_argument("--match", type=re.compile, default="", help="a regular expression")
    pattern, gpu = parser.parse_args().match, get_device("gpu")
    assert isinstance(gpu, Gpu)
    torch._dynamo.config.recompile_limit = 100
    if pattern.search("small"):
        _first_results(gpu)
        _small(gpu)
    jobs = [(x, dtype) for dtype in DTYPES for x in JOBS]
    if jobs := [(x, dtype) for x, dtype in jobs if pattern.search(f"{x.loss.__name__}, {dtype}")]:
        _large(jobs, gpu)


if __name__ == "__main__":
    main()
