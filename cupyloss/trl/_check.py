"""Compare one of TRL's functions with the head that is to replace it, on tiny inputs on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cupyloss.trl._private import LOG_PROBS, Divergence, Head, LogProbs, Seam, mark_as_whole

_TOKENS, _WORDS = 6, 7


def compare(seam: Seam, head: Head) -> None:
    stock = seam.stock()
    # The caller's modes must not reach the check.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        for call in _log_probs() if seam is LOG_PROBS else _divergences():
            own = _with_gradients(head, call)
            try:
                theirs = _with_gradients(lambda x: stock.apply(*x), call)
                torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-5)
            except Exception as error:
                seam.refuse(f"gives other results on a tiny input ({' '.join(str(error).split())})")


def _log_probs() -> Iterator[LogProbs]:
    layer, targets = _layer(3), torch.arange(_TOKENS) % 4
    outputs, others = ("entropy", "is_top1"), torch.tensor([[4, 0, -1]] * _TOKENS)
    yield LogProbs(*layer, targets, 0.7, 4, None, 1.5, (*outputs, "mean_logits"))
    yield LogProbs(*layer, targets, 0.7, 4, 2.0, 1.5, outputs, None, others, _WORDS - 1)


def _divergences() -> Iterator[Divergence]:
    for beta in (0.0, 0.3, 1.0):
        yield Divergence(*_layer(3), *_layer(4), beta, 0.7, 1.5, 2.0, 0.5, 3.0, _WORDS - 1)


def _layer(width: int) -> tuple[Tensor, Tensor, Tensor]:
    return _numbers(_TOKENS, width), _numbers(_WORDS, width), _numbers(_WORDS)


def _numbers(*shape: int) -> Tensor:
    """They leave the caller's random numbers alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    numbers = torch.randn(shape, generator=generator, dtype=torch.float32, requires_grad=True)
    mark_as_whole(numbers)
    return numbers


def _with_gradients(function: Callable[[Any], Any], call: Sequence[Any]) -> list[Any]:
    results = list(function(call))
    learned = [x for x in results if x is not None and x.requires_grad]
    inputs = [x for x in call if isinstance(x, Tensor) and x.requires_grad]
    upstreams = [(i + 1) * _numbers(*x.shape).detach() for i, x in enumerate(learned)]
    return [*results, *torch.autograd.grad(learned, inputs, upstreams, allow_unused=True)]
