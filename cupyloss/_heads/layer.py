"""The three products of one linear layer, a block of logits at a time."""

from __future__ import annotations

from collections.abc import Iterator

from cupyloss._core.layout import Shape, round_up
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import cut
from cupyloss._heads.planner import Blocks, Sizes, lends_room, summed_rows
from cupyloss._heads.tokens import Tokens
from cupyloss._heads.tuning import VECTOR_WORDS, WORD_UNIT


class Layer:
    """Its buffers are in `kept`, by name, from which a forward pass hands on those that it must."""

    def __init__(
        self,
        head: Head,
        arrays: Named,
        number: int,
        tokens: Tokens,
        plan: tuple[Sizes, Blocks],
        results: dict[str, Array],
    ) -> None:
        self.head, self.library, self.tokens, self.results = head, head.library, tokens, results
        self.names, self.arrays = head.spec.layers[number], arrays
        sizes, self.blocks = plan
        self.sizes = own = sizes.layers[number]
        self.learns = own.wants_hidden or own.wants_weight or own.wants_bias
        self._summed_rows = summed_rows(sizes, self.blocks, own)
        self._lends_room = lends_room(sizes, self.blocks, own)
        self._adds_up_chunks = self.blocks.is_early or self.blocks.tokens < sizes.tokens
        self.kept: dict[str, Array] = {}
        self.scale: Array = None
        """What multiplies the sums as they are rounded into the results."""
        self._chunk: slice | None = None
        self._hidden = self._finite = None
        self._weight: tuple[slice | None, Array] = (None, None)

    def block(self, chunk: slice, words: slice) -> Array:
        """Where those logits lie, and later their gradient."""
        if "logits" not in self.kept:
            columns = self.blocks.words if self.blocks.is_sliced else self.head.words
            shape = (min(self.blocks.tokens, self.tokens.count), round_up(columns, WORD_UNIT))
            self.kept["logits"] = self.library.scratch(shape, self.head.storage)
        rows = cut(self.kept["logits"], slice(0, chunk.stop - chunk.start))
        return _columns(rows, words, words)

    def make_logits(self, block: Array, chunk: slice, words: slice) -> None:
        if (bias := self.arrays.get(self.names[2])) is not None:
            self.library.copy(block, cut(bias, words))
        for part, weight in self._weights(words):
            out = _columns(block, words, part)
            self.library.multiply(out, self._rows(chunk), weight.T, adds=bias is not None)

    def pass_to_hidden(self, gradient: Array, chunk: slice, words: slice) -> None:
        sums = self._hidden_sums(chunk)
        for part, weight in self._weights(words):
            self.library.multiply(
                sums, _columns(gradient, words, part), weight, adds=part.start > 0
            )

    def round_hidden(self, chunk: slice) -> None:
        """Store the gradient of a chunk, to which all words have been passed."""
        library, rows, sums = self.library, self.tokens.rows, self._hidden_sums(chunk)
        if self.head.shards:
            if not self.head.words:
                sums[...] = 0
            self.head.shards.add_up(sums)
        result = self._hidden_result()
        if rows is None:
            library.copy(cut(result, chunk), sums, self.scale)
        else:
            library.copy(own := library.empty(sums.shape, library.dtype(result)), sums, self.scale)
            result[cut(rows, chunk)] = own
        if not self.blocks.is_early:
            del self.kept["hidden sums"]

    def pass_to_weight(
        self, gradient: Array, chunk: slice, words: slice, own: slice, *, may_mask: bool
    ) -> None:
        """Of the block's `words`, only the `own` ones get their gradient in this walk.

        If the call `may_mask` tokens, a gradient of 0 must not meet a hidden state of NaN. Where
        the token counts, its gradient is NaN anyway.
        """
        library, adds = self.library, chunk.start > 0
        common = slice(max(words.start, own.start), min(words.stop, own.stop))
        if self.sizes.wants_bias and common.start < common.stop:
            # A product with one column of ones would be misaligned.
            ones = library.full((gradient.shape[0], VECTOR_WORDS), 1, self.head.storage)
            sums = self._sums("bias sums", (self.head.words, VECTOR_WORDS))
            for part in _aligned(common):
                library.multiply(sums[part], _columns(gradient, words, part).T, ones, adds=adds)
        for piece in self._pieces(common) if self.sizes.wants_weight else ():
            hidden = self._finite_rows(chunk) if may_mask else self._rows(chunk)
            result = None if self.blocks.is_early else cut(self.results[self.names[1]], piece)
            sums = result
            if self._summed_rows:
                first = own.start if self._adds_up_chunks else piece.start
                sums = cut(self._weight_sums(), _from(first, piece))
            for part in _aligned(piece):
                out, factor = cut(sums, _from(piece.start, part)), _columns(gradient, words, part)
                library.multiply(out, factor.T, hidden, adds=adds)
            is_last = chunk.stop == self.tokens.count and not self.blocks.is_early
            if is_last and (sums is not result or self.scale is not None):
                library.copy(result, sums, self.scale)
        if words.stop == self.head.words:
            self._finite = None

    def round_the_rest(self) -> None:
        if self.sizes.wants_weight and self.blocks.is_early:
            self.library.copy(self.results[self.names[1]], self._weight_sums(), self.scale)
        if self.sizes.wants_bias and self.head.words:
            self.library.copy(self.results[self.names[2]], self.kept["bias sums"][:, 0], self.scale)

    def _rows(self, chunk: slice) -> Array:
        if self._chunk != chunk:
            self._hidden = self._finite = None
            rows = self.tokens.take_hidden(self.arrays[self.names[0]], chunk)
            self._chunk, self._hidden = chunk, self._factor(rows)
        return self._hidden

    def _finite_rows(self, chunk: slice) -> Array:
        rows = self._rows(chunk)
        if self._finite is None:
            if self._lends_room:
                self._finite = cut(self._hidden_result(), chunk)
            else:
                self._finite = self.library.empty(rows.shape, self.head.storage)
            self.library.copy_finite(self._finite, rows)
        return self._finite

    def _weights(self, words: slice) -> Iterator[tuple[slice, Array]]:
        """Yield the words of each product, and their rows of the weight as BLAS can read them."""
        for piece in self._pieces(words) if self.sizes.copies_weight else [words]:
            if self._weight[0] != piece:
                self._weight = (None, None)
                self._weight = (piece, self._factor(cut(self.arrays[self.names[1]], piece)))
            for part in _aligned(piece):
                yield part, cut(self._weight[1], _from(piece.start, part))

    def _pieces(self, words: slice) -> Iterator[slice]:
        for start in range(words.start, words.stop, self.blocks.words):
            yield slice(start, min(start + self.blocks.words, words.stop))

    def _factor(self, matrix: Array) -> Array:
        library, storage = self.library, self.head.storage
        is_ready = library.dtype(matrix) == storage and library.is_matrix(matrix)
        return matrix if is_ready else library.fresh(matrix, storage)

    def _hidden_result(self) -> Array:
        result = self.results[self.names[0]]
        return result if result.ndim == 2 else result.reshape(self.head.tokens, self.sizes.width)

    def _hidden_sums(self, chunk: slice) -> Array:
        if self.blocks.is_early:
            return cut(self._sums("hidden sums", (self.tokens.count, self.sizes.width)), chunk)
        return self._sums("hidden sums", (chunk.stop - chunk.start, self.sizes.width))

    def _weight_sums(self) -> Array:
        if "weight sums" not in self.kept:
            shape = (self._summed_rows, self.sizes.width)
            self.kept["weight sums"] = self.library.scratch(shape, self.head.real)
        return self.kept["weight sums"]

    def _sums(self, name: str, shape: Shape) -> Array:
        if name not in self.kept:
            self.kept[name] = self.library.empty(shape, self.head.real)
        return self.kept[name]


def _from(first: int, words: slice) -> slice:
    return slice(words.start - first, words.stop - first)


def _columns(block: Array, words: slice, part: slice) -> Array:
    """Those of a `part` of the `words` with which the block begins."""
    is_all = part.stop - part.start == block.shape[1]
    return block if is_all else block[:, _from(words.start, part)]


def _aligned(words: slice) -> list[slice]:
    """An odd vocabulary's last few words get products of their own, so that the rest is quick."""
    end = words.stop - (words.stop - words.start) % VECTOR_WORDS
    is_whole = end == words.stop or words.stop - words.start <= WORD_UNIT
    return [words] if is_whole else [slice(words.start, end), slice(end, words.stop)]
