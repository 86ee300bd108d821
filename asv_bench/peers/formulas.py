"""The losses with their default options, as array expressions for NumPy, CuPy and JAX."""

from __future__ import annotations

import math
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

    def mse(self, x: Array, t: Array) -> Array:
        return self.xp.square(x - t)

    def huber(self, x: Array, t: Array) -> Array:
        size = self.xp.abs(x - t)
        return self.xp.where(size < 1, size * size / 2, size - 0.5)

    def sparsefocal(self, x: Array, labels: Array) -> Array:
        return self.focal(x, self._one_hot(x, labels))

    def softce(self, x: Array, t: Array) -> Array:
        return -(t * self._log_softmax(x)).sum(-1)

    def kl(self, x: Array, y: Array) -> Array:
        student, teacher = self._log_softmax(x), self._log_softmax(y)
        return (self.xp.exp(teacher) * (teacher - student)).sum(-1)

    def js(self, x: Array, y: Array) -> Array:
        both = self._log_softmax(x), self._log_softmax(y)
        mixture = self.xp.logaddexp(*both) - math.log(2)
        return sum(self.xp.exp(own) * (own - mixture) for own in both).sum(-1) / 2

    def giou(self, a: Array, b: Array) -> Array:
        def area(low: Array, high: Array) -> Array:
            sides = self.xp.maximum(high - low, 0)
            return sides[:, 0] * sides[:, 1]

        low, high = self.xp.minimum(a, b), self.xp.maximum(a, b)
        shared, hull = area(high[:, :2], low[:, 2:]), area(low[:, :2], high[:, 2:])
        union = area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - shared
        return 1 - shared / (union + 1e-7) + (hull - union) / (hull + 1e-7)

    def dice(self, x: Array, labels: Array) -> Array:
        p = self.xp.exp(self._log_softmax(self.xp.moveaxis(x, 1, -1)))
        t, pixels = self._one_hot(p, labels), tuple(range(1, x.ndim - 1))
        return 1 - (2 * (p * t).sum(pixels) + 1e-5) / ((p + t).sum(pixels) + 1e-5)

    def _one_hot(self, x: Array, labels: Array) -> Array:
        return (self.xp.arange(x.shape[-1]) == labels[..., None]).astype(x.dtype)

    def _log_softmax(self, x: Array) -> Array:
        shifted = x - self.constant(x.max(-1, keepdims=True))
        return shifted - self.xp.log(self.xp.exp(shifted).sum(-1, keepdims=True))

    def margin(self, x: Array, labels: Array) -> Array:
        # The label's own term is the margin, and subtracting it is cheaper than a mask.
        return (self.xp.maximum(1 - self.pick(x, labels) + x, 0).sum(-1) - 1) / x.shape[-1]

    def triplet(self, anchor: Array, positive: Array, negative: Array) -> Array:
        near, far = (
            self.xp.sqrt(self.xp.square(anchor - other + 1e-6).sum(-1))
            for other in (positive, negative)
        )
        return self.xp.maximum(1 + near - far, 0)
