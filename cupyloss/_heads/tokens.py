"""Which tokens of a head count, and by how much."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from cupyloss._core.dtypes import holds
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import cut

_INDEX = np.dtype(np.int64)


class Tokens:
    """A token that is ignored or has weight 0 is left out of all products.

    A graph cannot wait for their number. There they stay, with a weight of 0.
    """

    STATE = ("rows", "labels", "weights", "divisor")

    def __init__(
        self, head: Head, rows: Array, labels: Array, weights: Array, divisor: Any
    ) -> None:
        """The vectors are of the tokens that count, and `rows` is None if all do."""
        self.head, self.library = head, head.library
        self.rows, self.labels, self.weights, self.divisor = rows, labels, weights, divisor
        self.count: int = head.tokens if rows is None else rows.shape[0]

    @classmethod
    def find(cls, head: Head, arrays: Named, upstreams: Sequence[Array] = ()) -> Tokens:
        """A call that returns no value gives its `upstreams`, whose zeros excuse bad labels."""
        library, xp = head.library, head.library.xp
        labels: Array = None
        weights: Array = None
        is_labelled: Array = None
        masks = []
        if "labels" in arrays:
            labels = library.cast(arrays["labels"], _INDEX).reshape(-1)
            if head.ignore_index is not None and holds(_INDEX, head.ignore_index):
                masks.append(is_labelled := labels != head.ignore_index)
        if "sample_weight" in arrays:
            weights = _flat(head, arrays["sample_weight"])
            masks.append(weights != 0)

        # What each token adds to the divisor of a mean, if not 1.
        shares = is_labelled
        if "weight" in arrays:
            shares = label_weights(head, arrays, labels)
            if not head.objective.weighs_all_words:
                masks.append(is_bad(head, labels) | (shares != 0))
            shares = shares if is_labelled is None else xp.where(is_labelled, shares, 0)
        if labels is not None and (head.check or library.is_host):
            _check_labels(head, labels, masks, upstreams)
        divisor = arrays.get("divisor", head.divisor)
        is_own_mean = head.is_mean and divisor is None
        if is_own_mean and "weight" in arrays:
            # A mean over nothing has no gradient.
            masks.append(xp.broadcast_to((divisor := shares.sum()) != 0, shares.shape))

        rows = None
        if masks and (rows := library.positions(is_kept := reduce(operator.and_, masks))) is None:
            weights = library.times(
                library.cast(is_kept, head.real), 1 if weights is None else weights
            )
        if is_own_mean and shares is None:
            divisor = head.tokens
        elif is_own_mean and divisor is None:
            # If only the labels leave tokens out, the wait has counted them.
            divisor = rows.shape[0] if rows is not None and len(masks) == 1 else shares.sum()
        if rows is None or rows.shape[0] == head.tokens:
            return cls(head, None, labels, weights, divisor)
        labels, weights = (None if x is None else x[rows] for x in (labels, weights))
        return cls(head, rows, labels, weights, divisor)

    def take_hidden(self, hidden: Array, chunk: slice) -> Array:
        """Return the hidden states of a chunk as rows, and copy no others."""
        head = self.head
        is_all = chunk.stop - chunk.start == head.tokens
        if is_all or hidden.ndim == 2 or head.lies_in_rows(hidden):
            flat = hidden if hidden.ndim == 2 else hidden.reshape(head.tokens, hidden.shape[-1])
            return cut(flat, chunk) if self.rows is None else flat[cut(self.rows, chunk)]
        rest = (
            self.library.arange(chunk.start, chunk.stop) if self.rows is None else self.rows[chunk]
        )
        positions: list[Array] = []
        for length in reversed(head.shape[1:]):
            positions.insert(0, rest % length)
            rest = rest // length
        return hidden[(rest, *positions)]

    def take_upstream(self, upstream: Array) -> Array:
        """Return an upstream gradient as one number, or as one for each token that counts."""
        if self.head.is_reduced:
            return self.library.cast(upstream, self.head.real)
        flat = _flat(self.head, upstream)
        return flat if self.rows is None else flat[self.rows]

    def weigh(self, x: Array) -> Array:
        """Apply the sample weights and the divisor to one number, or to one for each token."""
        if self.divisor is not None:
            x = x / self.divisor
        x = x if self.weights is None else self.library.times(self.weights, x)
        return self.library.fresh(x, self.head.real, (self.count,))

    def conclude(self, parts: Sequence[Array]) -> Array:
        """Make the call's result of the weighted losses of the chunks, or of their sums."""
        head, library = self.head, self.library
        if head.is_reduced and len(parts) == 1 and not parts[0].ndim:
            return library.cast(parts[0], head.value_dtype)
        if not self.count:
            value = library.full(head.value_shape, 0, head.real)
            if head.is_reduced and self.divisor is not None:
                value = value / self.divisor
            return library.fresh(value, head.value_dtype)
        value = (library.xp.concatenate if parts[0].ndim else library.xp.stack)(parts)
        if head.is_reduced:
            value = value.sum(dtype=library.xp.float64)
        elif self.rows is not None:
            value, counted = library.full((head.tokens,), 0, head.real), value
            value[self.rows] = counted
        return library.fresh(value.reshape(head.value_shape), head.value_dtype)


def is_bad(head: Head, labels: Array) -> Array:
    return (labels < 0) | (labels >= head.vocabulary)


def label_weights(head: Head, arrays: Named, labels: Array) -> Array:
    """The class weight of each label, which is 0 for a bad one."""
    xp, bad = head.library.xp, is_bad(head, labels)
    weights = head.library.cast(arrays["weight"], head.real)
    return xp.where(bad, 0, weights[xp.where(bad, 0, labels)])


def _flat(head: Head, x: Array) -> Array:
    return head.library.fresh(x, head.real, head.shape).reshape(-1)


def _check_labels(
    head: Head, labels: Array, masks: Sequence[Array], upstreams: Sequence[Array]
) -> None:
    is_refused = reduce(operator.and_, masks, is_bad(head, labels))
    if upstreams:
        is_refused &= reduce(operator.or_, (_flat(head, x) != 0 for x in upstreams))
    if (found := head.library.to_host(is_refused)).any():
        first = int(found.argmax())
        at, label = list(map(int, np.unravel_index(first, head.shape))), int(labels[first])
        raise IndexError(
            f"labels{at or ''} is {label}, out of range for {head.vocabulary} words. To leave "
            f"such tokens out, pass ignore_index={label}"
        )
