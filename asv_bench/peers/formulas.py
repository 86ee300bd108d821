"""The losses with their default options, as array expressions for NumPy, CuPy and JAX."""

from __future__ import annotations

from typing import Any

from asv_bench.devices import Array


class Formulas:
    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def loss(self, op: str, reduction: str, *arrays: Array) -> Array:
        # As in cupyloss, 16-bit inputs are computed in float32, and their sums stay in it.
        widened = [a.astype("float32") if a.dtype.itemsize == 2 else a for a in arrays]
        losses = getattr(self, op)(*widened)
        if reduction == "none":
            return losses.astype(arrays[0].dtype, copy=False)
        return losses.sum() if reduction == "sum" else losses.mean()

    def pick(self, x: Array, labels: Array) -> Array:
        """Return each row's element at its label, as a column."""
        return self.xp.take_along_axis(x, labels[..., None], -1)

    def constant(self, x: Array) -> Array:
        """Mark `x` as something not to differentiate through."""
        return x

    def bce(self, x: Array, t: Array) -> Array:
        xp = self.xp
        return xp.maximum(x, 0) - x * t + xp.log1p(xp.exp(-xp.abs(x)))

    def focal(self, x: Array, t: Array) -> Array:
        s = 1 / (1 + self.xp.exp(-x))
        cross_entropy = self.bce(x, t)
        q = t + s * (1 - 2 * t)
        return (0.75 - 0.5 * t) * cross_entropy * q * q

    def ce(self, x: Array, labels: Array) -> Array:
        top = self.constant(x.max(-1, keepdims=True))
        return self.xp.log(self.xp.exp(x - top).sum(-1)) + (top - self.pick(x, labels))[..., 0]

    def margin(self, x: Array, labels: Array) -> Array:
        # The label's own term is the margin, and subtracting it is cheaper than a mask.
        return (self.xp.maximum(1 - self.pick(x, labels) + x, 0).sum(-1) - 1) / x.shape[-1]

    def triplet(self, anchor: Array, positive: Array, negative: Array) -> Array:
        near, far = (
            self.xp.sqrt(self.xp.square(anchor - other + 1e-6).sum(-1))
            for other in (positive, negative)
        )
        return self.xp.maximum(1 + near - far, 0)
