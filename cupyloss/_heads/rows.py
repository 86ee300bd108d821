"""The loss of blocks of logits, and their gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import cut
from cupyloss._heads.tokens import Tokens


class Rows(ABC):
    """A block comes as one array of logits for each layer, with its tokens and its words."""

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        self.head, self.library, self.arrays, self.tokens = head, head.library, arrays, tokens
        self.reduces = reduces
        """Whether the losses of a chunk may be summed at once."""
        self.kept: dict[str, Array] = {}
        """What a backward pass needs of the forward pass."""

    @abstractmethod
    def add(self, logits: Sequence[Array], chunk: slice, words: slice) -> None:
        """Take a block into the losses."""

    @abstractmethod
    def values(self, chunks: Sequence[slice]) -> Sequence[Sequence[Array]]:
        """For each result, the weighted losses in parts, once all blocks have been added."""

    @abstractmethod
    def prepare(self, upstreams: Sequence[Array], learners: Sequence[int]) -> None:
        """Take the upstream gradients, and the numbers of the layers that want a gradient."""

    @abstractmethod
    def differentiate(
        self, logits: Sequence[Array], chunk: slice, words: slice, *, adds: bool
    ) -> None:
        """Overwrite a block with its gradient. If it `adds`, also take it into the losses."""


class WholeRows(Rows):
    """Each block has all the words, so the row loss does everything, the weighting included."""

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        self._loss, self._parts = head.spec.row_loss, list[Sequence[Array]]()
        self._names = [self._loss._spec.names[slot] for slot in self._loss._spec.streams]

    def add(self, logits: Sequence[Array], chunk: slice, words: slice) -> None:
        self._parts.append(self.library.apply(self._loss, "value", *self._arguments(logits, chunk)))

    def values(self, chunks: Sequence[slice]) -> Sequence[Sequence[Array]]:
        return [[part[i] for part in self._parts] for i in range(len(self.head.spec.values))]

    def prepare(self, upstreams: Sequence[Array], learners: Sequence[int]) -> None:
        self._upstreams, self._wrt = upstreams, tuple(self._names[i] for i in learners)

    def differentiate(
        self, logits: Sequence[Array], chunk: slice, words: slice, *, adds: bool
    ) -> None:
        upstreams = [cut(x, chunk) if x.ndim else x for x in self._upstreams]
        method = "value_and_grad" if adds else "backward"
        arguments = self._arguments(logits, chunk)
        values = self.library.apply(self._loss, method, *arguments, self._wrt, upstreams)
        self._parts += [values] * adds

    def _arguments(self, logits: Sequence[Array], chunk: slice) -> tuple[Named, dict[str, Any]]:
        head, tokens = self.head, self.tokens
        arrays = dict(zip(self._names, logits, strict=True))
        options = {**head.options, "dtype": head.real}
        if self._loss._spec.takes("reduction"):
            options["reduction"] = "sum" if self.reduces else "none"
        if tokens.labels is not None:
            arrays["labels"] = cut(tokens.labels, chunk)
        if "weight" in self.arrays:
            arrays["weight"] = self.arrays["weight"]
        if tokens.weights is not None:
            arrays["sample_weight"] = cut(tokens.weights, chunk)
        if tokens.divisor is not None:
            is_number = isinstance(tokens.divisor, int | float)
            (options if is_number else arrays)["divisor"] = tokens.divisor
        return arrays, options
