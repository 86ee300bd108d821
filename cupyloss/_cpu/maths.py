"""Pieces of maths that several losses share, safe at the infinities."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from cupyloss._cpu.blocks import NDArray


def times(weight: NDArray | float, value: NDArray) -> NDArray:
    """Multiply, with a zero weight winning over an infinite value."""
    product: NDArray = weight * value
    return np.where(weight == 0, 0, product) if np.isnan(product).any() else product


def row_sum(values: NDArray) -> NDArray:
    total: NDArray = values.sum(axis=-1, keepdims=True)
    return total


def row_max(values: NDArray) -> NDArray:
    top: NDArray = values.max(axis=-1, keepdims=True, initial=-np.inf)
    return top


def at_labels(labels: NDArray) -> tuple[NDArray, ...]:
    """Return the index that picks each row's labelled entry, keeping the class axis."""
    return (*np.indices(labels.shape, sparse=True)[:-1], labels)


class Logistic:
    """A logit folded onto its positive side, where nothing overflows or cancels."""

    def __init__(self, x: NDArray) -> None:
        self.sign: NDArray = np.copysign(1, x)
        self.size: NDArray = np.abs(x)
        self.odds: NDArray = np.exp(-self.size)
        """Of the side that the logit speaks against."""
        self.tail: NDArray = np.log1p(self.odds)

    @cached_property
    def likely(self) -> NDArray:
        return 1 / (1 + self.odds)

    @cached_property
    def unlikely(self) -> NDArray:
        return self.odds * self.likely
