"""Which tokens of a head count, and by how much."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from cupyloss._core.dtypes import holds
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head

_INDEX = np.dtype(np.int64)
_VECTORS = ("weights", "labels", "label_weights", "is_kept", "rows", "divisor")


class Tokens:
    """A token that is ignored or has weight 0 is left out of all products.

    A graph cannot wait for their number. There they stay, with a hidden state and a weight of 0.
    """

    def __init__(self, head: Head, kept: Mapping[str, Array] | None = None) -> None:
        """A backward pass gives what its forward pass has `kept`, and so need not wait."""
        self.head = head
        self.weights: Array = None
        self.labels: Array = None
        self.label_weights: Array = None
        self.is_kept: Array = None
        self.rows: Array = None
        """The positions of those that count, or None if they are not known."""
        self.divisor: Array = None
        if kept is None:
            self._find()
        else:
            vars(self).update({name: kept.get(f"tokens' {name}") for name in _VECTORS})

    @property
    def count(self) -> int:
        return self.head.tokens if self.rows is None else self.rows.shape[0]

    @property
    def is_whole(self) -> bool:
        return self.count == self.head.tokens

    def to_keep(self) -> dict[str, Array]:
        vectors = {f"tokens' {name}": vars(self)[name] for name in _VECTORS}
        return {key: x for key, x in vectors.items() if x is not None}

    def _find(self) -> None:
        head, library, arrays = self.head, self.head.library, self.head.arrays
        masks: list[Array] = []
        total: Array = head.tokens
        if "sample_weight" in arrays:
            self.weights = self._flat(arrays["sample_weight"])
            masks.append(self.weights != 0)
        if "labels" in arrays:
            self.labels = library.cast(arrays["labels"], _INDEX).reshape(-1)
            own, total = self._weigh_labels()
            masks += own
        is_kept = reduce(operator.and_, masks) if masks else None
        if self.labels is not None and (head.check or library.is_host):
            is_bad = self.find_bad_labels()
            head.refuse_bad_labels(is_bad if is_kept is None else is_bad & is_kept)

        # All that can be queued is, before the wait.
        if "divisor" in arrays:
            self.divisor = library.cast(arrays["divisor"], head.real)
        elif head.reduction == "mean":
            self.divisor = library.full((), total, head.real) if isinstance(total, int) else total
        self.rows = None if is_kept is None else library.positions(is_kept)
        self.is_kept = is_kept if self.rows is None else None
        if self.labels is not None:
            self.labels = self._masked(self.take(self.labels))

    def find_bad_labels(self) -> Array:
        return (self.labels < 0) | (self.labels >= self.head.vocabulary)

    def _weigh_labels(self) -> tuple[list[Array], Array]:
        """Return masks of the tokens that count, and what a mean divides by."""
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
        return masks, head.tokens if counts is None else library.cast(counts.sum(), head.real)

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
        for length in reversed(self.head.shape[1:]):
            positions.insert(0, rest % length)
            rest = rest // length
        return hidden[(rest, *positions)] if self.head.shape else hidden[None][:0]

    def upstream(self, given: Array) -> Array:
        """The factor of each token's gradient. `given` may be None for 1."""
        head, xp = self.head, self.head.library.xp
        factors = (
            head.library.full((head.tokens,), 1, head.real) if given is None else self._flat(given)
        )
        if self.weights is not None:
            factors = factors * self.weights
        if (divisor := self.divisor) is not None:
            # A mean over nothing has no gradient.
            is_own = "divisor" not in head.arrays
            factors = xp.where(divisor == 0, 0, factors / divisor) if is_own else factors / divisor
        return self._masked(self.take(factors))

    def conclude(self, values: Sequence[Array]) -> list[Array]:
        """Turn the results of the tokens that count into those of the call."""
        head, library, divisor = self.head, self.head.library, self.divisor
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

    def _masked(self, flat: Array) -> Array:
        return flat if self.is_kept is None else self.head.library.xp.where(self.is_kept, flat, 0)

    def _flat(self, array: Array) -> Array:
        library = self.head.library
        library.copy(result := library.empty(self.head.shape, self.head.real), array)
        return result.reshape(-1)
