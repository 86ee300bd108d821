"""Which tokens of a head count, and by how much."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from cupyloss._core.dtypes import holds
from cupyloss._core.layout import DType, Shape
from cupyloss._core.operands import Array
from cupyloss._heads.head import INDEX, Head, Named
from cupyloss._heads.library import cut


class Tokens:
    """A token that is ignored or has weight 0 is left out of all products.

    A graph cannot wait for their number, and logits that are given need no products. There such
    tokens stay, with a weight of 0.

    Arrays have the tokens along their last axis, after that of the ids if a token has several.
    """

    def __init__(
        self, head: Head, count: int, rows: Array, labels: Array, weights: Array, divisor: Any
    ) -> None:
        """The arrays are of the tokens that count, and `rows` is None if all do."""
        self.head, self.library, self.count = head, head.library, count
        self.rows, self.labels, self.weights, self.divisor = rows, labels, weights, divisor

    @classmethod
    def find(cls, head: Head, arrays: Named, upstreams: Sequence[Array] = ()) -> Tokens:
        """A call that returns no value gives its `upstreams`, whose zeros excuse bad labels."""
        library, xp = head.library, head.library.xp
        labels: Array = None
        weights: Array = None
        is_labelled: Array = None
        masks = []
        if "labels" in arrays:
            labels = _flat(head, library.cast(arrays["labels"], INDEX))
            if (is_labelled := is_not_ignored(head, labels)) is not None:
                masks.append(is_labelled.any(0) if head.ids > 1 else is_labelled)
        if "sample_weight" in arrays:
            weights = _flat(head, library.fresh(arrays["sample_weight"], head.real, head.shape))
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

        is_kept = reduce(operator.and_, masks) if masks else None
        rows = library.positions(is_kept) if masks and head.spec.layers else None
        if masks and rows is None:
            weights = library.times(
                library.cast(is_kept, head.real), 1 if weights is None else weights
            )
        if is_own_mean and shares is None:
            divisor = head.tokens
        elif is_own_mean and divisor is None:
            # If only the labels leave tokens out, the wait has counted them.
            divisor = rows.shape[0] if rows is not None and len(masks) == 1 else shares.sum()
        if rows is None or rows.shape[0] == head.tokens:
            return cls(head, head.tokens, None, labels, weights, divisor)
        labels, weights = (None if x is None else x[..., rows] for x in (labels, weights))
        return cls(head, rows.shape[0], rows, labels, weights, divisor)

    def of(self, chunk: slice) -> Tokens:
        if (count := chunk.stop - chunk.start) == self.count:
            return self
        own = (None if x is None else x[..., chunk] for x in (self.rows, self.labels, self.weights))
        rows, labels, weights = own
        return Tokens(self.head, count, rows, labels, weights, self.divisor)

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

    def take_upstreams(self, upstreams: Sequence[Array]) -> list[Array]:
        """Return each upstream gradient as one number, or as those of the tokens that count."""
        if self.head.is_reduced:
            return [self.library.cast(x, self.head.real) for x in upstreams]
        flat = _flat_upstreams(self.head, upstreams)
        return flat if self.rows is None else [x[..., self.rows] for x in flat]

    def weigh(self, x: Array) -> Array:
        """Apply the sample weights and the divisor to one number, or to one for each token."""
        if self.divisor is not None:
            x = x / self.divisor
        x = x if self.weights is None else self.library.times(self.weights, x)
        return self.library.broadcast(x, self.head.real, (*x.shape[:-1], self.count))

    def conclude(self, parts: Sequence[Array], shape: Shape, dtype: DType) -> Array:
        """Make one of the call's results of the weighted ones of the chunks, or of their sums."""
        head, library, xp = self.head, self.library, self.library.xp
        if not parts:
            value = library.full(shape, 0, head.real)
            if head.is_reduced and self.divisor is not None:
                value = value / self.divisor
            return library.fresh(value, dtype)
        if head.is_reduced and len(parts) == 1 and not parts[0].ndim:
            return library.cast(parts[0], dtype)
        value = xp.concatenate(parts, -1) if parts[0].ndim else xp.stack(parts)
        if head.is_reduced:
            return library.fresh(value.sum(dtype=xp.float64), dtype)
        if self.rows is not None:
            counted = value
            value = library.full((*value.shape[:-1], head.tokens), 0, library.dtype(value))
            value[..., self.rows] = counted
        return library.fresh(_shaped(head, value, shape), dtype)


def is_not_ignored(head: Head, labels: Array) -> Array:
    """Return None if no label can be ignored."""
    may_ignore = head.ignore_index is not None and holds(INDEX, head.ignore_index)
    return labels != head.ignore_index if may_ignore else None


def is_bad(head: Head, labels: Array) -> Array:
    return (labels < 0) | (labels >= head.vocabulary)


def label_weights(head: Head, arrays: Named, labels: Array) -> Array:
    """The class weight of each label, which is 0 for a bad one."""
    xp, bad = head.library.xp, is_bad(head, labels)
    weights = head.library.cast(arrays["weight"], head.real)
    return xp.where(bad, 0, weights[xp.where(bad, 0, labels)])


def _flat(head: Head, x: Array) -> Array:
    """Lay out an array of the tokens' or the labels' shape as `Tokens` does."""
    if head.ids == 1 or x.ndim == len(head.shape):
        return x if x.ndim == 1 else x.reshape(head.tokens)
    return head.library.xp.moveaxis(x, head.axis, 0).reshape(head.ids, head.tokens)


def _shaped(head: Head, flat: Array, shape: Shape) -> Array:
    if flat.ndim == 1:
        return flat.reshape(shape)
    return head.library.xp.moveaxis(flat.reshape(head.ids, *head.shape), 0, head.axis)


def _flat_upstreams(head: Head, upstreams: Sequence[Array]) -> list[Array]:
    pairs = zip(upstreams, head.values, strict=False)
    shaped = ((x, head.shape if head.is_reduced else shape) for x, (shape, _) in pairs)
    return [_flat(head, head.library.broadcast(x, head.real, shape)) for x, shape in shaped]


def _check_labels(
    head: Head, labels: Array, masks: Sequence[Array], upstreams: Sequence[Array]
) -> None:
    is_refused = reduce(operator.and_, masks, is_bad(head, labels))
    if head.ids > 1 and (is_labelled := is_not_ignored(head, labels)) is not None:
        is_refused &= is_labelled
    if upstreams:
        flows = (x != 0 for x in _flat_upstreams(head, upstreams))
        is_refused &= reduce(operator.or_, (x.any(0) if x.ndim > 1 else x for x in flows))
    if (found := head.library.to_host(_shaped(head, is_refused, head.label_shape))).any():
        at = list(map(int, np.unravel_index(found.argmax(), head.label_shape)))
        label = int(_shaped(head, labels, head.label_shape)[tuple(at)])
        ignored = head.ignore_index
        way = f"pass ignore_index={label}" if ignored is None else f"give them the label {ignored}"
        raise IndexError(
            f"labels{at or ''} is {label}, out of range for {head.vocabulary} words. To leave "
            f"such tokens out, {way}"
        )
