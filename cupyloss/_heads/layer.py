"""Where a head's logits come from, and where their gradient goes, a block at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from cupyloss._core.layout import DType, Shape, round_up
from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import cut
from cupyloss._heads.planner import Plan, lends_room, summed_rows
from cupyloss._heads.tokens import Tokens
from cupyloss._heads.tuning import VECTOR_WORDS, WORD_UNIT


class Source(ABC):
    """Only `logits` is called for a value. The other methods come in the order of a gradient."""

    learns, buffer = True, None

    def __init__(self, head: Head, arrays: Named, results: dict[str, Array]) -> None:
        self.head, self.library, self.arrays, self.results = head, head.library, arrays, results

    def start(self, unit: Array, *, may_mask: bool) -> None:
        """The gradients will come in this `unit`, if any, and `may_mask` some tokens with zeros."""
        self._unit, self._may_mask = unit, may_mask

    @abstractmethod
    def logits(self, chunk: slice, words: slice, *, is_made: bool) -> Array:
        """Return a block. One that `is_made` is still in the `buffer`."""

    @abstractmethod
    def place_for(self, logits: Array) -> Array:
        """Return the array for the gradient of a block."""

    @abstractmethod
    def pass_on(self, gradient: Array, chunk: slice, words: slice, own: slice) -> None:
        """Of the block's `words`, only the `own` rows of a weight get their gradient now."""

    def round_hidden(self, chunk: slice) -> None:  # noqa: B027 (only a layer has hidden states)
        """All words of a chunk have been passed on."""

    def finish(self) -> None:  # noqa: B027
        """All blocks have been passed on."""


class GivenLogits(Source):
    """Logits that are in memory already, and so are one block."""

    def __init__(self, head: Head, arrays: Named, results: dict[str, Array]) -> None:
        super().__init__(head, arrays, results)
        self._given, self._shape = arrays["logits"], (head.tokens, head.words)

    def logits(self, chunk: slice, words: slice, *, is_made: bool) -> Array:
        if not is_made:
            own = self.library.cast(self._by_rows(self._given), self.head.logits)
            self._rows = own.reshape(self._shape)
        return self._rows

    def place_for(self, logits: Array) -> Array:
        result = self._by_rows(self._result())
        dtype = self.library.dtype(logits)
        self._is_direct = self.head.lies_in_rows(result) and self.library.dtype(result) == dtype
        return (
            result.reshape(self._shape) if self._is_direct else self.library.xp.empty_like(logits)
        )

    def pass_on(self, gradient: Array, chunk: slice, words: slice, own: slice) -> None:
        if not self._is_direct:
            result = self._by_rows(self._result())
            self.library.copy(result, gradient.reshape(result.shape))

    def finish(self) -> None:
        self._result()

    def _by_rows(self, x: Array) -> Array:
        return self.library.xp.moveaxis(x, self.head.axis, -1)

    def _result(self) -> Array:
        if "logits" not in self.results:
            floats = self.library.cast(self._given, self.head.gradient_dtype("logits"))
            self.results["logits"] = self.library.xp.empty_like(floats)
        return self.results["logits"]


class Layer(Source):
    """The three products of one linear layer."""

    def __init__(
        self,
        head: Head,
        arrays: Named,
        number: int,
        tokens: Tokens,
        plan: Plan,
        results: dict[str, Array],
    ) -> None:
        super().__init__(head, arrays, results)
        self.tokens, self.names, self.blocks = tokens, head.spec.layers[number], plan.blocks
        self.sizes = own = plan.sizes.layers[number]
        wants = own.wants_hidden, own.wants_weight, own.wants_bias
        self._wrt = [name for name, is_wanted in zip(self.names, wants, strict=True) if is_wanted]
        self.learns = any(wants)
        self._summed_rows, self._lends_room = summed_rows(*plan, own), lends_room(*plan, own)
        self._adds_up_chunks = self.blocks.tokens < plan.sizes.tokens
        self._rounds_last = self._summed_rows >= plan.sizes.words
        is_one_chunk = tokens.count <= self.blocks.tokens
        padded = min(self.library.padded(tokens.count), self.blocks.tokens)
        self._padding = is_one_chunk * (padded - tokens.count)
        """The rows of zeros that the products see after the tokens."""
        is_wide = self.blocks.is_early or head.gradient_dtype(self.names[0]) == head.real
        is_in_place = tokens.rows is None and not self._padding
        self._sums_in_result = is_wide and is_in_place and not self._lends_room
        self._is_cleared = False
        self._chunk: slice | None = None
        self._hidden = self._finite = self._narrow = None
        self._hidden_sums = self._weight_sums = self._bias_sums = None
        self._weight: tuple[slice | None, Array] = (None, None)

    def logits(self, chunk: slice, words: slice, *, is_made: bool) -> Array:
        if self.buffer is None:
            self.buffer = self._new_block(self.head.logits)
        block, bias = self._within(self.buffer, chunk, words), self.arrays.get(self.names[2])
        for part, weight in () if is_made else self._weights(words):
            own = None if bias is None else cut(bias, part)
            self.library.project(_columns(block, words, part), self._rows(chunk), weight.T, own)
        return cut(block, _from(chunk.start, chunk))

    def place_for(self, logits: Array) -> Array:
        return logits

    def pass_on(self, gradient: Array, chunk: slice, words: slice, own: slice) -> None:
        if self.head.logits != self.head.storage:
            if self._narrow is None:
                self._narrow = self._new_block(self.head.storage)
            wide, gradient = gradient, self._within(self._narrow, chunk, words)
            self.library.copy(cut(gradient, _from(chunk.start, chunk)), wide)
        elif self._padding:
            gradient = self._within(self.buffer, chunk, words)
        if self._padding:
            gradient[-self._padding :] = 0
        if self.sizes.wants_hidden and not own.start:
            for part, weight in self._weights(words):
                factor = _columns(gradient, words, part)
                self.library.multiply(self._sums_of(chunk), factor, weight, adds=part.start > 0)
            if not self.blocks.is_sliced:
                # This frees the chunk's sums before the finite copy is made.
                self.round_hidden(chunk)
        common = slice(max(words.start, own.start), min(words.stop, own.stop))
        if self.sizes.wants_bias and common.start < common.stop:
            self._pass_to_bias(gradient, chunk, words, common)
        for piece in self._pieces(common) if self.sizes.wants_weight else ():
            self._pass_to_weight(gradient, chunk, words, piece, own.start)
        if words.stop == self.head.words:
            self._finite = None

    def round_hidden(self, chunk: slice) -> None:
        library, rows = self.library, self.tokens.rows
        if self.sizes.wants_hidden and not self.head.words:
            self._sums_of(chunk)[...] = 0
        if (sums := self._hidden_sums) is None:
            return
        sums, self._hidden_sums = cut(sums, _from(chunk.start, chunk)), None
        if self.head.shards:
            self.head.shards.add_up(sums)
        result = self._hidden_result()
        if rows is None:
            library.copy(sums if self._sums_in_result else cut(result, chunk), sums, self._unit)
        else:
            library.copy(own := library.empty(sums.shape, library.dtype(result)), sums, self._unit)
            result[cut(rows, chunk)] = own

    def finish(self) -> None:
        # The weight's gradient may now take the room of the logits.
        self.buffer = self._narrow = None
        if self._rounds_last and self._weight_sums is not None:
            result = self._result(self.names[1])
            self.library.copy(result, cut(self._weight_sums, slice(0, len(result))), self._unit)
        if self._bias_sums is not None:
            self.library.copy(self._result(self.names[2]), self._bias_sums[:, 0], self._unit)
        for result in map(self._result, self._wrt):
            if not self.tokens.count:
                result[...] = 0

    def _pass_to_bias(self, gradient: Array, chunk: slice, words: slice, common: slice) -> None:
        library = self.library
        if self._bias_sums is None:
            self._bias_sums = library.empty((self.head.words, VECTOR_WORDS), self.head.real)
        # A product with one column of ones would be misaligned.
        ones = library.full((gradient.shape[0], VECTOR_WORDS), 1, self.head.storage)
        for part in _aligned(common):
            factor = _columns(gradient, words, part).T
            library.multiply(cut(self._bias_sums, part), factor, ones, adds=chunk.start > 0)

    def _pass_to_weight(
        self, gradient: Array, chunk: slice, words: slice, piece: slice, first: int
    ) -> None:
        """The sums of this walk begin at the word `first`."""
        library = self.library
        hidden = self._finite_rows(chunk) if self._may_mask else self._rows(chunk)
        if self._summed_rows and self._weight_sums is None:
            shape = (self._summed_rows, self.sizes.width)
            self._weight_sums = library.scratch(shape, self.head.real)
        if self._summed_rows:
            is_shared = not (self._adds_up_chunks or self._rounds_last)
            sums = cut(self._weight_sums, _from(piece.start if is_shared else first, piece))
        else:
            sums = cut(self._result(self.names[1]), piece)
        for part in _aligned(piece):
            out, factor = cut(sums, _from(piece.start, part)), _columns(gradient, words, part)
            library.multiply(out, factor.T, hidden, adds=chunk.start > 0)
        if chunk.stop == self.tokens.count and not self._rounds_last:
            result = cut(self._result(self.names[1]), piece) if self._summed_rows else sums
            library.copy(result, sums, self._unit)

    def _new_block(self, dtype: DType) -> Array:
        columns = self.blocks.words if self.blocks.is_sliced else self.head.words
        rows = min(self.blocks.tokens, self.tokens.count + self._padding)
        return self.library.scratch((rows, round_up(columns, WORD_UNIT)), dtype)

    def _within(self, buffer: Array, chunk: slice, words: slice) -> Array:
        rows = cut(buffer, slice(0, chunk.stop - chunk.start + self._padding))
        return _columns(rows, words, words)

    def _rows(self, chunk: slice) -> Array:
        if self._chunk != chunk:
            self._hidden = self._finite = None
            rows = self.tokens.take_hidden(self.arrays[self.names[0]], chunk)
            if self._padding:
                shape = (self.tokens.count + self._padding, self.sizes.width)
                own, rows = rows, self.library.full(shape, 0, self.head.storage)
                self.library.copy(rows[chunk], own)
            self._chunk, self._hidden = chunk, self._factor(rows)
        return self._hidden

    def _finite_rows(self, chunk: slice) -> Array:
        """A gradient of 0 must not meet a NaN. Where the token counts, its gradient is NaN too."""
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

    def _result(self, name: str) -> Array:
        """Each is allocated when it is first written."""
        if name not in self.results:
            library, like = self.library, self.arrays[name]
            dtype = self.head.real if self.blocks.is_early else self.head.gradient_dtype(name)
            is_turned = name == self.names[1] and library.strides(like)[0] == 1 < like.shape[1]
            shape: Shape = like.shape[::-1] if is_turned else like.shape
            result = library.empty(shape, dtype)
            self.results[name] = result.T if is_turned else result
        return self.results[name]

    def _hidden_result(self) -> Array:
        result = self._result(self.names[0])
        if self.tokens.rows is not None and not self._is_cleared:
            result[...], self._is_cleared = 0, True
        return result if result.ndim == 2 else result.reshape(self.head.tokens, self.sizes.width)

    def _sums_of(self, chunk: slice) -> Array:
        """The float sums of the gradient of a chunk's hidden states."""
        if self._hidden_sums is None and self._sums_in_result:
            self._hidden_sums = cut(self._hidden_result(), chunk)
        elif self._hidden_sums is None:
            shape = (chunk.stop - chunk.start + self._padding, self.sizes.width)
            self._hidden_sums = self.library.empty(shape, self.head.real)
        return self._hidden_sums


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
