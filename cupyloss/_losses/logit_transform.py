"""A soft cap and a temperature, applied to the logits of a row loss."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupyloss._core import options
from cupyloss._core.blocks import NDArray

_NONE, _TEMPERATURE, _SOFT_CAP = range(3)


def checked_transform(temperature: float, softcap: float | None) -> tuple[float, float, int]:
    """Return the two numbers and the flag of ``kernels_src/losses/logit_transform.hip``."""
    scale = 1 / options.positive("temperature", temperature)
    if softcap is None:
        return scale, 1.0, _NONE if scale == 1 else _TEMPERATURE
    softcap = options.positive("softcap", softcap)
    return softcap * scale, 1 / softcap, _SOFT_CAP


class Transform:
    """The transformed logits are ``capped * scale``.

    Subtract their maximum before scaling them, or large ones lose their differences or overflow.
    """

    def __init__(self, x: NDArray, scale: float, per_cap: float, kind: int) -> None:
        self.kind, self.scale, self.per_cap, self.capped = kind, scale, per_cap, x
        self.slope: NDArray | float = scale
        if kind == _SOFT_CAP:
            self.tanh = np.tanh(x * per_cap)
            self.capped = np.where(np.isneginf(x), x, self.tanh)
            self.slope = scale * per_cap * np.square(1 / np.cosh(x * per_cap))

    def chain(self, gradient: NDArray) -> NDArray:
        return gradient if self.kind == _NONE else gradient * self.slope

    def chain_twice(self, hessian: NDArray, gradient: Callable[[], NDArray]) -> NDArray:
        hessian = self.chain(self.chain(hessian))
        if self.kind == _SOFT_CAP:
            hessian -= 2 * self.per_cap * self.tanh * gradient()
        return hessian
