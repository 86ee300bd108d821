"""The three products of one linear layer, a block of logits at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from cupyloss._core.layout import round_up
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head
from cupyloss._heads.planner import BIAS_COLUMNS, WORD_UNIT, LayerSizes, Plan
from cupyloss._heads.tokens import Tokens


def layer_sizes(
    head: Head, names: tuple[str, ...], wrt: Collection[str], *, is_gathered: bool
) -> LayerSizes:
    library, (hidden, weight) = head.library, (head.arrays[name] for name in names[:2])
    own = library.dtype(hidden)
    copies = [own.itemsize] * (is_gathered or not _lies_in_rows(head, hidden))
    copies += [head.storage.itemsize] * (own != head.storage)
    return LayerSizes(
        hidden.shape[-1],
        names[0] in wrt,
        names[1] in wrt,
        names[2] in wrt,
        head.gradient_dtype(names[1]) == head.real,
        hidden.shape[-1] * sum(copies),
        library.dtype(weight) != head.storage or not library.is_matrix(weight),
    )


def _lies_in_rows(head: Head, hidden: Array) -> bool:
    step = 1
    for length, stride in zip(
        reversed(hidden.shape), reversed(head.library.strides(hidden)), strict=True
    ):
        if length > 1 and stride != step:
            return hidden.ndim == 2 and head.library.is_matrix(hidden)
        step *= length
    return True


class Layer:
    """Its buffers are in `kept`, by name, from which a forward pass hands on those that it must."""

    def __init__(
        self,
        head: Head,
        names: tuple[str, ...],
        sizes: LayerSizes,
        plan: Plan,
        tokens: Tokens,
        *,
        sums_weight: bool,
        kept: dict[str, Array],
        results: Mapping[str, Array],
    ) -> None:
        self.head, self.library, self.names, self.sizes = head, head.library, names, sizes
        self.plan, self.tokens, self.sums_weight = plan, tokens, sums_weight
        self.kept, self.results = kept, results
        self.wants_gradient = sizes.wants_hidden or sizes.wants_weight or sizes.wants_bias
        self._weight: tuple[slice | None, Array] = (None, None)

    @cached_property
    def hidden(self) -> Array:
        return self._factor(self.tokens.take_hidden(self.head.arrays[self.names[0]]))

    def weight(self, words: slice) -> Array:
        if self._weight[0] != words:
            self._weight = (None, None)
            self._weight = (words, self._factor(self.head.arrays[self.names[1]][words]))
        return self._weight[1]

    def block(self, tokens: slice, words: slice) -> Array:
        """Where those logits lie, and later their gradient."""
        shape = (min(self.plan.tokens, self.tokens.count), round_up(self.plan.words, WORD_UNIT))
        buffer = self._buffer("logits", shape, is_sum=False)
        return buffer[: tokens.stop - tokens.start, : words.stop - words.start]

    def make_logits(self, tokens: slice, words: slice) -> None:
        logits, bias = self.block(tokens, words), self.head.arrays.get(self.names[2])
        if bias is not None:
            self.library.copy(logits, bias[words])
        for part in _aligned(logits.shape[1]):
            self.library.multiply(
                logits[:, part],
                self.hidden[tokens],
                self.weight(words)[part].T,
                adds=bias is not None,
            )

    def pass_to_hidden(self, tokens: slice, words: slice) -> None:
        if self.sizes.wants_hidden:
            gradient, sums = self.block(tokens, words), self.hidden_sums[tokens]
            for part in _aligned(gradient.shape[1]):
                adds = words.start + part.start > 0
                self.library.multiply(sums, gradient[:, part], self.weight(words)[part], adds=adds)

    def pass_to_weight(self, tokens: slice, words: slice, own: slice) -> None:
        """Of the block's `words`, only the `own` ones get their gradient now."""
        gradient = self.block(tokens, words)[:, own.start - words.start : own.stop - words.start]
        pairs = []
        if self.sizes.wants_weight:
            out = self._weight_sums(own) if self.sums_weight else self.results[self.names[1]][own]
            pairs.append((out, self.hidden[tokens]))
        if self.sizes.wants_bias:
            pairs.append((self._bias_sums[own], self._ones[: len(gradient)]))
        for out, factor in pairs:
            for part in _aligned(gradient.shape[1]):
                self.library.multiply(out[part], gradient[:, part].T, factor, adds=tokens.start > 0)

    def round_weight(self, own: slice, scale: Array = None) -> None:
        if self.sums_weight:
            self.library.copy(self.results[self.names[1]][own], self._weight_sums(own), scale)

    def round_the_rest(self, scale: Array = None) -> None:
        library, tokens = self.library, self.tokens
        vars(self).pop("hidden", None)
        if self.sizes.wants_bias:
            library.copy(self.results[self.names[2]], self._bias_sums[:, 0], scale)
        if self.sizes.wants_hidden:
            result = self.results[self.names[0]].reshape(self.head.tokens, self.sizes.width)
            rows = (
                result
                if tokens.is_whole
                else library.empty(tuple(self.hidden_sums.shape), library.dtype(result))
            )
            library.copy(rows, self.hidden_sums, scale)
            if not tokens.is_whole:
                result[...] = 0
                result[tokens.rows] = rows

    @property
    def hidden_sums(self) -> Array:
        return self._buffer("hidden sums", (self.tokens.count, self.sizes.width))

    def _weight_sums(self, own: slice) -> Array:
        shape = (self.plan.summed_words, self.sizes.width)
        return self._buffer("weight sums", shape)[: own.stop - own.start]

    @property
    def _bias_sums(self) -> Array:
        key = f"bias sums of {self.names[0]}"
        if key not in self.kept:
            self.kept[key] = self.library.empty((self.head.words, BIAS_COLUMNS), self.head.real)
        return self.kept[key]

    @cached_property
    def _ones(self) -> Array:
        return self.library.full((self.plan.tokens, BIAS_COLUMNS), 1, self.head.storage)

    def _buffer(self, what: str, shape: tuple[int, int], *, is_sum: bool = True) -> Array:
        if (key := f"{what} of {self.names[0]}") not in self.kept:
            self.kept[key] = self.library.scratch(
                shape, self.head.real if is_sum else self.head.storage
            )
        return self.kept[key]

    def _factor(self, matrix: Array) -> Array:
        library = self.library
        if library.dtype(matrix) == self.head.storage and library.is_matrix(matrix):
            return matrix
        library.copy(result := library.empty(tuple(matrix.shape), self.head.storage), matrix)
        return result


def _aligned(words: int) -> Iterator[slice]:
    """An odd vocabulary's last few words get products of their own, so that the rest is quick."""
    whole = words - words % BIAS_COLUMNS if words > WORD_UNIT else words
    yield from (part for part in (slice(0, whole), slice(whole, words)) if part.start < part.stop)
