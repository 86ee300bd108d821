"""Walk the blocks of a head's logits as its plan says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from cupyloss._core.operands import Array
from cupyloss._heads import planner
from cupyloss._heads.head import MAX_SLICED_WORDS, Head
from cupyloss._heads.layer import Layer, layer_sizes
from cupyloss._heads.planner import Plan, Sizes, Upstream
from cupyloss._heads.slices import Slices
from cupyloss._heads.tokens import Tokens
from cupyloss._losses.vocabulary_slice import SUMS

_LOGITS = ("logits", "teacher_logits")


def sizes_of(
    head: Head, wrt: Sequence[str], count: int, *, is_staged: bool, is_gathered: bool
) -> Sizes:
    upstream = Upstream.LATER if is_staged and wrt else Upstream.NOW
    # In float16, a gradient made before its loss scale is known would underflow.
    if upstream is Upstream.LATER and head.reduction != "none" and head.storage != np.float16:
        upstream = Upstream.LATER_AND_SINGLE
    return Sizes(
        count,
        head.tokens,
        head.words,
        tuple(layer_sizes(head, names, wrt, is_gathered=is_gathered) for names in head.layers),
        head.storage,
        head.real,
        upstream,
        may_slice="labels" in head.arrays
        and (head.vocabulary <= MAX_SLICED_WORDS or bool(head.shards)),
        must_slice=bool(head.shards),
        is_host=head.library.is_host,
    )


class Evaluation:
    """One pass. A backward pass gets the `plan` of its forward pass, and what that has `kept`."""

    def __init__(
        self,
        head: Head,
        wrt: Sequence[str],
        *,
        is_staged: bool = False,
        plan: Plan | None = None,
        kept: Mapping[str, Array] | None = None,
    ) -> None:
        self.head, self.library, self.wrt, self.kept = head, head.library, wrt, dict(kept or {})
        self.tokens = tokens = Tokens(head, kept)
        is_gathered = not tokens.is_whole or tokens.is_kept is not None
        self.sizes = sizes_of(head, wrt, tokens.count, is_staged=is_staged, is_gathered=is_gathered)
        self.plan = plan or planner.choose(self.sizes, head.max_memory)
        self.results: dict[str, Array] = {}
        """The gradients, by name. A caller may put its own arrays here."""
        self.layers = [
            Layer(
                head,
                names,
                own,
                self.plan,
                tokens,
                sums_weight=planner.sums_weight(self.sizes, self.plan, own),
                kept=self.kept,
                results=self.results,
            )
            for names, own in zip(head.layers, self.sizes.layers, strict=True)
        ]
        self._chunks = _cuts(tokens.count, self.plan.tokens)
        self._slices = _cuts(head.words if tokens.count else 0, self.plan.words)
        self._is_one_block = len(self._chunks) == len(self._slices) == 1
        self._has_logits = "logits of hidden" in self.kept

    def value(self) -> list[Array]:
        return self.tokens.conclude(self._sum_slices() if self.plan.is_sliced else self._walk())

    def value_and_gradients(self, upstreams: Sequence[Array]) -> list[Array]:
        """Return the values, and leave the gradients in `results`."""
        self._allocate_results()
        if self.plan.is_sliced:
            values = self._sum_slices()
            self._differentiate_slices(upstreams)
        else:
            values = self._walk(upstreams)
        self._finish()
        return self.tokens.conclude(values)

    def forward(self) -> tuple[list[Array], dict[str, Array]]:
        """Return the values, and what the backward pass needs."""
        values = self.tokens.conclude(self._walk([None])) if self.plan.is_early else self.value()
        kept = {
            k: x for k, x in self.kept.items() if self._has_logits or not k.startswith("logits")
        }
        if self.plan.is_sliced:
            kept |= zip(SUMS, self._slice_sums.sums, strict=True)
        return values, kept | self.tokens.to_keep()

    def backward(self, upstreams: Sequence[Array]) -> None:
        """Leave the gradients in `results`. Logits that were kept are used up."""
        self._allocate_results()
        if self.plan.is_early:
            self._finish(self.library.cast(upstreams[0], self.head.real))
            return
        if self.plan.is_sliced:
            self._slice_sums.sums = [self.kept[name] for name in SUMS]
            self._differentiate_slices(upstreams)
        else:
            self._walk(upstreams)
        self._finish()

    def _walk(self, upstreams: Sequence[Array] = ()) -> list[Array]:
        """Take the tokens in chunks. With `upstreams`, pass each chunk's gradient on."""
        head, words = self.head, slice(0, self.head.words)
        values = [self.library.empty((self.tokens.count,), head.real) for _ in range(head.results)]
        learners = [layer for layer in self.layers if upstreams and layer.wants_gradient]
        wrt = tuple(_LOGITS[self.layers.index(layer)] for layer in learners)
        options = {**head.options, "dtype": head.real} | (
            {"reduction": "none"} if head.results == 1 else {}
        )
        factors: list[Array] = []
        for own in _cuts(head.words, self.plan.summed_words) if self.tokens.count else ():
            for chunk in self._chunks:
                arrays = dict(zip(_LOGITS, self._logits(chunk, words), strict=False))
                # The GPU has been idle since the count of the tokens, so a product went first.
                factors = factors or list(map(self.tokens.upstream, upstreams))
                if self.tokens.labels is not None:
                    arrays["labels"] = self.tokens.labels[chunk]
                    arrays |= {"weight": head.arrays["weight"]} if "weight" in head.arrays else {}
                method, parts = "value_and_grad" if wrt else "value", [x[chunk] for x in factors]
                results = self.library.apply(head.loss, method, arrays, options, wrt, parts)
                for value, result in zip(values, results, strict=True):
                    value[chunk] = result
                for layer in learners:
                    self._has_logits = False
                    if not own.start:
                        layer.pass_to_hidden(chunk, words)
                    layer.pass_to_weight(chunk, words, own)
            for layer in () if self.plan.is_early else learners:
                layer.round_weight(own)
        return values

    @cached_property
    def _slice_sums(self) -> Slices:
        return Slices(self.head, self.tokens)

    def _sum_slices(self) -> list[Array]:
        for words in self._slices:
            self._slice_sums.add(self._logits(self._chunks[0], words)[0], words)
        self._slice_sums.join_shards()
        return self._slice_sums.values()

    def _differentiate_slices(self, upstreams: Sequence[Array]) -> None:
        (layer,), tokens = self.layers, slice(0, self.tokens.count)
        self._slice_sums.prepare_gradient(list(map(self.tokens.upstream, upstreams)))
        for words in self._slices:
            self._slice_sums.differentiate(self._logits(tokens, words)[0], words)
            layer.pass_to_hidden(tokens, words)
            layer.pass_to_weight(tokens, words, words)
        if self.head.shards and layer.sizes.wants_hidden:
            if not self._slices:
                layer.hidden_sums[...] = 0
            self.head.shards.add_up(layer.hidden_sums)

    def _logits(self, tokens: slice, words: slice) -> list[Array]:
        for layer in () if self._has_logits else self.layers:
            layer.make_logits(tokens, words)
        self._has_logits = self._is_one_block
        return [layer.block(tokens, words) for layer in self.layers]

    def _allocate_results(self) -> None:
        head, library = self.head, self.library
        for name in (name for name in self.wrt if name not in self.results):
            shape, dtype = tuple(head.arrays[name].shape), head.gradient_dtype(name)
            is_turned = (
                name.endswith("weight") and library.strides(head.arrays[name])[0] == 1 < shape[1]
            )
            self.results[name] = (
                library.empty(shape[::-1], dtype).T if is_turned else library.empty(shape, dtype)
            )

    def _finish(self, scale: Array = None) -> None:
        if not self.tokens.count:
            for result in self.results.values():
                result[...] = 0
            return
        for layer in self.layers:
            if self.plan.is_early:
                layer.round_weight(slice(0, self.head.words), scale)
            layer.round_the_rest(scale)


def _cuts(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
