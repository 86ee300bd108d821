"""Put the fused heads under the trainers of TRL.

Those trainers compute their losses with two autograd functions of TRL's own, and never with the
model's. `_private.py` knows where the two are, `_heads.py` has what takes their place, and
`_check.py` compares each pair before the exchange.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cupyloss._core import options
from cupyloss.trl import _check, _heads, _private

__all__ = ["fuse_heads", "unfuse_heads"]


def fuse_heads(*, max_memory: int | None = None) -> None:
    """Make TRL's trainers compute log-probabilities and divergences with the fused heads.

    It applies to every trainer of this process, whether that is made before or after the call. What
    the heads do not serve still goes to TRL's own functions. A second call replaces the options of
    the first.

    Parameters
    ----------
    max_memory : int, optional
        As in `linear_cross_entropy`, for each call of a head.

    Raises
    ------
    RuntimeError
        If TRL's functions have other parameters than in the tested release, or give other results
        or gradients than the heads on a tiny input. TRL is then left as it was.
    """
    if max_memory is not None:
        max_memory = int(options.number("max_memory", max_memory, 0, hint=", in bytes"))
    heads: dict[_private.Seam, Callable[..., Any]] = {
        _private.LOG_PROBS: _heads.log_probs,
        _private.DIVERGENCE: _heads.divergence,
    }
    for seam, head in heads.items():
        _check.compare(seam, head)
    for seam, head in heads.items():
        seam.install(partial(head, max_memory=max_memory))


def unfuse_heads() -> None:
    """Undo `fuse_heads`. Without an earlier call of that, it does nothing."""
    _private.LOG_PROBS.restore()
    _private.DIVERGENCE.restore()
