"""The losses of one chunk of tokens, and the gradients of its blocks of logits."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cupyloss._core.dtypes import FLOAT64
from cupyloss._core.operands import Array
from cupyloss._heads.head import FLOAT32_WORDS, INDEX, Head, Named
from cupyloss._heads.tokens import Tokens
from cupyloss._losses.head_steps import _highest

Differentiate: TypeAlias = Callable[[Sequence[Array], Sequence[Array], slice], None]
"""Takes a block, the arrays for the learners' gradients, which may be the same, and its words."""


class Rows(ABC):
    """A block comes as one array of logits for each layer. Autograd keeps this between passes."""

    is_measured = False
    """Whether it is ready to differentiate."""

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        self.head, self.library, self.xp, self.tokens = head, head.library, head.library.xp, tokens
        self.weights = {"weight": arrays["weight"]} if "weight" in arrays else {}
        self.reduces = reduces
        """Whether the losses may be summed at once."""
        if head.gives_argmax:
            self._top = self.library.full((tokens.count,), -math.inf, head.real)
            self._argmax = self.library.full((tokens.count,), head.vocabulary, INDEX)

    @abstractmethod
    def prepare(
        self, upstreams: Sequence[Array], learners: Sequence[int], *, adds: bool
    ) -> Differentiate:
        """`learners` are the layers that want a gradient. If it `adds`, blocks are also added."""

    @abstractmethod
    def _add(self, logits: Sequence[Array], words: slice) -> None: ...

    @abstractmethod
    def _values(self) -> list[Array]: ...

    def add(self, logits: Sequence[Array], words: slice) -> None:
        """Take a block into the values. The last words come first."""
        self._rank(logits[0], words)
        self._add(logits, words)

    def values(self) -> list[Array]:
        """The weighted results, once all blocks have been added."""
        return self._values() + ([self._likeliest()] if self.head.gives_argmax else [])

    def first(self, words: slice) -> int:
        """The index of the first of these words in the whole vocabulary."""
        return words.start + (self.head.shards.first if self.head.shards else 0)

    def _rank(self, logits: Array, words: slice) -> None:
        if self.head.gives_argmax:
            library, where = self.library, self.xp.where
            options = {"dtype": FLOAT64} if logits.shape[1] > FLOAT32_WORDS else {}
            top, column = library.apply(_highest, "value", {"logits": logits}, options)
            leads, word = top >= self._top, library.cast(column, INDEX) + self.first(words)
            self._top, self._argmax = where(leads, top, self._top), where(leads, word, self._argmax)

    def _likeliest(self) -> Array:
        xp, argmax = self.xp, self._argmax
        if shards := self.head.shards:
            tops, words = shards.gather(self._top), shards.gather(argmax)
            argmax = xp.amin(xp.where(tops == xp.amax(tops, 0), words, shards.total), 0)
        return argmax if self.tokens.weights is None else argmax * (self.tokens.weights != 0)


class WholeRows(Rows):
    """The one block has all the words, so the row loss does everything, the weighting included."""

    is_measured = True

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        self._loss, self._results = head.spec.row_loss, list[Array]()
        self._names = [self._loss._spec.names[slot] for slot in self._loss._spec.streams]

    def _add(self, logits: Sequence[Array], words: slice) -> None:
        self._results += self.library.apply(self._loss, "value", *self._arguments(logits))

    def _values(self) -> list[Array]:
        # A result that stayed here would make a cycle with its own node of autograd.
        results, self._results = self._results, []
        return results

    def prepare(
        self, upstreams: Sequence[Array], learners: Sequence[int], *, adds: bool
    ) -> Differentiate:
        wrt = tuple(self._names[i] for i in learners)

        def differentiate(logits: Sequence[Array], out: Sequence[Array], words: slice) -> None:
            if adds:
                self._rank(logits[0], words)
            call = self._loss, "value_and_grad" if adds else "backward", *self._arguments(logits)
            self._results += self.library.apply(*call, out, wrt, upstreams)

        return differentiate

    def _arguments(self, logits: Sequence[Array]) -> tuple[Named, dict[str, Any]]:
        head, tokens = self.head, self.tokens
        arrays = dict(zip(self._names, logits, strict=True)) | self.weights
        options = {**head.options, "dtype": head.real}
        if self._loss._spec.takes("reduction"):
            options["reduction"] = "sum" if self.reduces else "none"
        if tokens.labels is not None:
            arrays["labels"] = tokens.labels
        if tokens.weights is not None:
            arrays["sample_weight"] = tokens.weights
        if tokens.divisor is not None:
            is_number = isinstance(tokens.divisor, int | float)
            (options if is_number else arrays)["divisor"] = tokens.divisor
        return arrays, options
