"""Each token's loss, and its gradient's coefficients, from sums over slices of the vocabulary.

``kernels_src/losses/vocabulary_slice.hip`` says what the sums and the coefficients are.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.library import cut
from cupyloss._heads.rows import Rows
from cupyloss._heads.tokens import Tokens, is_bad, label_weights
from cupyloss._losses import vocabulary_slice as kernels
from cupyloss._losses.logit_transform import checked_transform


class _Softmax(NamedTuple):
    """Of each token. Logits are transformed, and counted from the highest."""

    at_label: Array
    total: Array
    log_total: Array
    hit: Array
    """The label's probability."""
    miss: Array
    """That of all the other words."""


class Slices(Rows):
    @property
    @abstractmethod
    def which(self) -> int:
        """The moment that the loss needs."""

    @abstractmethod
    def losses(self, softmax: _Softmax) -> Sequence[Array]: ...

    @abstractmethod
    def coefficients(self, softmax: _Softmax, factors: Sequence[Array]) -> dict[str, Array]:
        """Those that the kernel reads for this loss, given the factor of each result."""

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        self.xp, self._is_bad = head.library.xp, is_bad(head, tokens.labels)
        self._label = self.library.cast(self.xp.where(self._is_bad, -1, tokens.labels), head.real)
        self._transform = {name: head.options[name] for name in ("temperature", "softcap")}
        self.scale = checked_transform(**self._transform)[0]
        self._running: dict[int, Sequence[Array]] = {}
        """The sums of each chunk, by its first token."""

    def add(self, logits: Sequence[Array], chunk: slice, words: slice) -> None:
        sums = dict(zip(kernels.SUMS, self._sums_so_far(chunk), strict=True))
        arguments = self._arguments(logits, chunk, words, sums)
        self._running[chunk.start] = self.library.apply(kernels._slice_sums, "value", *arguments)

    def values(self, chunks: Sequence[slice]) -> Sequence[Sequence[Array]]:
        by_sum = zip(*map(self._sums_so_far, chunks or [slice(0, 0)]), strict=True)
        sums = [self.xp.concatenate(parts) if parts[1:] else parts[0] for parts in by_sum]
        self._running.clear()
        self.kept.update(zip(kernels.SUMS, self._joined(sums), strict=True))
        return [[self.tokens.weigh(loss)] for loss in self.losses(self._softmax())]

    def prepare(self, upstreams: Sequence[Array], learners: Sequence[int]) -> None:
        one = self.library.full((), 1, self.head.real)
        factors = [self.tokens.weigh(upstream) for upstream in upstreams or [one]]
        top = self.kept["top"]
        self._vectors = dict.fromkeys(kernels.COEFFICIENTS, top)
        self._vectors |= self.coefficients(self._softmax(), factors)
        # A masked token's coefficients may be NaN.
        self._vectors["sample_weight"] = self.xp.stack(factors).any(0)

    def differentiate(
        self, logits: Sequence[Array], chunk: slice, words: slice, *, adds: bool
    ) -> None:
        vectors = {name: cut(x, chunk) for name, x in self._vectors.items()}
        arguments = self._arguments(logits, chunk, words, vectors)
        self.library.apply(kernels._slice_gradient, "backward", *arguments, ("logits",))

    def _sums_so_far(self, chunk: slice) -> Sequence[Array]:
        if chunk.start in self._running:
            return self._running[chunk.start]
        shape, real = (chunk.stop - chunk.start,), self.head.real
        top, zero = (self.library.full(shape, x, real) for x in (float(np.finfo(real).min), 0))
        return [top, *[zero] * len(kernels.SUMS[1:])]

    def _joined(self, sums: Sequence[Array]) -> Sequence[Array]:
        """Merge the sums of all ranks, as the kernel merges those of slices."""
        if not (shards := self.head.shards):
            return sums
        xp, times = self.xp, self.library.times
        tops, others, at_label, mass, moment = shards.gather(xp.stack(sums)).swapaxes(0, 1)
        top = xp.amax(tops, 0)
        fade = xp.exp(shift := (tops - top) * self.scale)
        moment = moment + times(mass, shift)
        if self.which == kernels.MEAN:
            mass, moment = fade * mass, times(fade, moment)
        return [top, *(x.sum(0) for x in (fade * others, at_label, mass, moment))]

    def _softmax(self) -> _Softmax:
        xp, others = self.xp, self.kept["others"]
        lag = (self.kept["at_label"] - self.kept["top"]) * self.scale
        own = xp.exp(at_label := xp.where(self._is_bad, math.nan, lag))
        total = others + own
        return _Softmax(at_label, total, xp.log1p(others + (own - 1)), own / total, others / total)

    def _arguments(
        self, logits: Sequence[Array], chunk: slice, words: slice, vectors: Named
    ) -> tuple[Named, dict[str, Any]]:
        first = words.start + (self.head.shards.first if self.head.shards else 0)
        arrays = {"logits": logits[0], "label": cut(self._label, chunk), **vectors}
        if self.which == kernels.WEIGHTED_SUM and "weight" in self.arrays:
            arrays["weight"] = self.arrays["weight"][first : first + words.stop - words.start]
        return arrays, {"first": first, "which": self.which, **self._transform}


class CrossEntropySlices(Slices):
    @property
    def which(self) -> int:
        return kernels.WEIGHTED_SUM if self.head.options["label_smoothing"] else kernels.NO_MOMENT

    def losses(self, softmax: _Softmax) -> Sequence[Array]:
        hard, soft = self._shares()
        loss = self.library.times(hard, softmax.log_total - softmax.at_label)
        if soft:
            loss = loss + soft * (self.kept["mass"] * softmax.log_total - self.kept["moment"])
        if z_loss := self.head.options["z_loss"]:
            loss = loss + z_loss * self._log_sum(softmax) ** 2
        return [self.xp.where(self._is_bad, math.nan, loss)]

    def coefficients(self, softmax: _Softmax, factors: Sequence[Array]) -> dict[str, Array]:
        (factor,), (hard, soft) = factors, self._shares()
        pull = soft * self.kept["mass"]
        if z_loss := self.head.options["z_loss"]:
            pull = pull + 2 * z_loss * self._log_sum(softmax)
        return {
            "level": (hard + pull) * factor / softmax.total,
            "own": (pull * softmax.hit - hard * softmax.miss) * factor,
            "soft": soft * factor,
        }

    def _shares(self) -> tuple[Array, float]:
        """The label's share of the target, and each word's share per unit of its weight."""
        head, smoothing = self.head, self.head.options["label_smoothing"]
        hard = self.library.full((), 1 - smoothing, head.real)
        if "weight" in self.arrays:
            hard = hard * label_weights(head, self.arrays, self.tokens.labels)
        return hard, smoothing / head.vocabulary

    def _log_sum(self, softmax: _Softmax) -> Array:
        return self.kept["top"] * self.scale + softmax.log_total


class LogProbAndEntropySlices(Slices):
    which = kernels.MEAN

    def losses(self, softmax: _Softmax) -> Sequence[Array]:
        mean = self.kept["moment"] / softmax.total
        return [softmax.at_label - softmax.log_total, softmax.log_total - mean]

    def coefficients(self, softmax: _Softmax, factors: Sequence[Array]) -> dict[str, Array]:
        (by_log_prob, by_entropy), mean = factors, self.kept["moment"] / softmax.total
        own = self.library.times(softmax.hit, softmax.at_label - mean)
        return {
            "level": -by_log_prob / softmax.total,
            "own": by_log_prob * softmax.miss - by_entropy * own,
            "tilt": -by_entropy / softmax.total,
            "centre": mean,
        }
