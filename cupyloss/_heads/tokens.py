"""Which tokens of a head count, and by how much."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cupyloss._core.dtypes import holds
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head

_INDEX = np.dtype(np.int64)


class Tokens:
    """A token that is ignored or has weight 0 is left out of all products.

    A graph cannot wait for their number. There they stay, with a hidden state and a weight of 0.
    """

    def __init__(self, head: Head, rows: Array = None, *, is_new: bool = True) -> None:
        """A backward pass gives the `rows` that its forward pass found, and so need not wait."""
        self.head, library, xp, arrays = head, head.library, head.library.xp, head.arrays
        self.weights = self._flat(arrays["sample_weight"]) if "sample_weight" in arrays else None
        masks = [] if self.weights is None else [self.weights != 0]
        self.labels: Array = None
        self.label_weights = None
        self.total: Array = head.tokens
        """What a mean divides by."""
        if "labels" in arrays:
            self.labels = library.cast(arrays["labels"], _INDEX).reshape(-1)
            masks += self._weigh_labels()
        self.is_kept = None
        for mask in masks:
            self.is_kept = mask if self.is_kept is None else self.is_kept & mask
        if is_new and self.labels is not None and (head.check or library.is_host):
            is_bad = self.find_bad_labels()
            head.refuse_bad_labels(is_bad if self.is_kept is None else is_bad & self.is_kept)

        # All that can be queued is, before the wait.
        self._divisor = self._find_divisor()
        if is_new and self.is_kept is not None:
            rows = library.positions(self.is_kept)
        self.rows = rows
        """The positions of those that count, or None if they are not known."""
        self.count = head.tokens if rows is None else len(rows)
        self.is_whole = self.count == head.tokens
        if rows is not None:
            self.is_kept = None
        if self.labels is not None:
            self.labels = self.take(
                self.labels if self.is_kept is None else xp.where(self.is_kept, self.labels, 0)
            )

    def find_bad_labels(self) -> Array:
        return (self.labels < 0) | (self.labels >= self.head.vocabulary)

    def _weigh_labels(self) -> list[Array]:
        head, library, xp, masks = self.head, self.head.library, self.head.library.xp, []
        counts: Array = None
        if head.ignore_index is not None and holds(_INDEX, head.ignore_index):
            masks.append(counts := self.labels != head.ignore_index)
        if "weight" in head.arrays:
            is_bad = self.find_bad_labels()
            weights = library.cast(head.arrays["weight"], head.real)[
                xp.where(is_bad, 0, self.labels)
            ]
            self.label_weights = weights
            # Smoothing gives a token a loss even if its own word has no weight.
            masks += [] if head.options.get("label_smoothing") else [is_bad | (weights != 0)]
            counts = xp.where(is_bad if counts is None else is_bad | ~counts, 0, weights)
        if counts is not None:
            self.total = library.cast(counts.sum(), head.real)
        return masks

    def take(self, flat: Array) -> Array:
        return flat if self.is_whole else flat[self.rows]

    def take_hidden(self, hidden: Array) -> Array:
        if self.is_kept is not None:
            hidden = self.head.library.xp.where(
                self.is_kept.reshape(*self.head.shape, 1), hidden, 0
            )
        if self.is_whole:
            return hidden.reshape(self.count, hidden.shape[-1])
        positions: list[Array] = []
        rest = self.rows
        for length in reversed(self.head.shape):
            positions.insert(0, rest % length)
            rest = rest // length
        return hidden[tuple(positions)] if positions else hidden[None][:0]

    def upstream(self, given: Array) -> Array:
        """The factor of each token's gradient. `given` may be None for 1."""
        head, xp = self.head, self.head.library.xp
        factors = (
            head.library.full((head.tokens,), 1, head.real) if given is None else self._flat(given)
        )
        if self.weights is not None:
            factors = factors * self.weights
        if (divisor := self._divisor) is not None:
            # A mean over nothing has no gradient.
            is_own = "divisor" not in head.arrays
            factors = xp.where(divisor == 0, 0, factors / divisor) if is_own else factors / divisor
        return self._masked(self.take(factors))

    def conclude(self, values: Sequence[Array]) -> list[Array]:
        """Turn the results of the tokens that count into those of the call."""
        head, library, divisor = self.head, self.head.library, self._divisor
        results = []
        for value in values:
            value = self._masked(value if self.weights is None else value * self.take(self.weights))
            if head.reduction != "none":
                value = value.sum(dtype=library.xp.float64)
            value = value if divisor is None else value / divisor
            if head.reduction == "none" and not self.is_whole:
                whole = library.full((head.tokens,), 0, head.real)
                whole[self.rows] = value
                value = whole
            shape = head.shape if head.reduction == "none" else ()
            library.copy(result := library.empty(shape, head.value_dtype), value.reshape(shape))
            results.append(result)
        return results

    def _find_divisor(self) -> Array | None:
        head, library = self.head, self.head.library
        if "divisor" in head.arrays:
            return library.cast(head.arrays["divisor"], head.real)
        if head.reduction != "mean":
            return None
        return (
            library.full((), self.total, head.real) if isinstance(self.total, int) else self.total
        )

    def _masked(self, flat: Array) -> Array:
        return flat if self.is_kept is None else self.head.library.xp.where(self.is_kept, flat, 0)

    def _flat(self, array: Array) -> Array:
        library = self.head.library
        library.copy(result := library.empty(self.head.shape, self.head.real), array)
        return result.reshape(-1)
