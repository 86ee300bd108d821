"""`hvp` of the two softmax cross-entropies. ``softmax_products.hip`` has the derivation."""

from __future__ import annotations

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.functor import Functor
from cupyloss._cpu.rows import Rows, Softmax
from cupyloss._losses.logit_transform import Transform


def _product(rows: Rows, softmax: Softmax, vector: NDArray) -> NDArray:
    """The Hessian of the log-sum-exp, times `vector`."""
    p = softmax.probabilities
    return softmax.balanced(p * (vector - rows.sum(p * vector)))


class _SoftProduct:
    def __init__(
        self, rows: Rows, x: NDArray, t: NDArray, w: NDArray | None, v: NDArray, smoothing: float
    ) -> None:
        shares = (1 - smoothing) * t + smoothing / max(rows.length, 1)
        mass = rows.sum(shares if w is None else shares * w)
        self.product = mass * _product(rows, Softmax(rows, x), v)

    def gradient(self, index: int) -> NDArray:
        return self.product


class _SparseProduct:
    def __init__(self, rows: Rows, x: NDArray, w: NDArray | None, v: NDArray, *own: float) -> None:
        smoothing, z_loss, scale, per_cap, _, _, kind = own
        transform = Transform(x, scale, per_cap, int(kind))
        softmax, moved = Softmax(rows, transform.capped, scale), transform.chain(v)
        shares = np.zeros_like(x)
        rows.set_at_label(shares, (1 - smoothing) * rows.label_weight)
        shares += smoothing / rows.length * (1 if w is None else w)
        mass, p = rows.sum(shares), softmax.probabilities
        if z_loss:
            mass = mass + 2 * z_loss * (softmax.top * scale + softmax.log_total)
        product = mass * _product(rows, softmax, moved) + 2 * z_loss * p * rows.sum(p * moved)

        def gradient() -> NDArray:
            at_top = (mass - shares) - mass * softmax.complements
            return transform.chain(np.where(softmax.is_top, at_top, mass * p - shares))

        self.product = transform.chain(product) + v * transform.chain_twice(0 * p, gradient)

    def gradient(self, index: int) -> NDArray:
        return self.product


SOFT_PRODUCT = Functor("softmax_products", "SoftCrossEntropyProduct", _SoftProduct, 6, 6)
SPARSE_PRODUCT = Functor("softmax_products", "CrossEntropyProduct", _SparseProduct, 6, 9)
