"""Each token's loss, and its gradient's coefficients, from sums over slices of the vocabulary.

``kernels_src/losses/vocabulary_slice.hip`` says what the sums and the coefficients are.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.rows import Differentiate, Rows
from cupyloss._heads.tokens import Tokens, is_bad, label_weights
from cupyloss._losses import vocabulary_slice as kernels
from cupyloss._losses.logit_transform import checked_transform


class Slices(Rows):
    """All blocks of the chunk are added before any is differentiated."""

    which: int
    """The moment that the loss needs."""

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        self.transform = {name: head.options[name] for name in ("temperature", "softcap")}
        self.scale, self.per_cap, _ = checked_transform(**self.transform)
        lowest = float(np.finfo(head.real).min)
        top, rest, zero = (self.library.full((), x, head.real) for x in (lowest, -1, 0))
        self.sums = dict.fromkeys(kernels.SUMS, zero) | {"top": top, "rest": rest}
        self.label = zero

    @abstractmethod
    def losses(self) -> list[Array]:
        """Those of each token, before its weight."""

    def _add(self, logits: Sequence[Array], words: slice) -> None:
        arguments = self._arguments(logits[0], words, self.sums)
        sums = self.library.apply(kernels._slice_sums, "value", *arguments)
        self.sums = dict(zip(kernels.SUMS, sums, strict=True))

    def _values(self) -> list[Array]:
        if self.head.shards:
            self._join()
        self.is_measured = True
        return list(map(self.tokens.weigh, self.losses()))

    def _join(self) -> None:
        """Merge the sums of all ranks, as the kernel merges those of slices."""
        head, xp, times = self.head, self.xp, self.library.times
        assert head.shards
        own = [
            self.library.broadcast(x, head.real, (self.tokens.count,)) for x in self.sums.values()
        ]
        tops, rest, at_label, mass, moment = head.shards.gather(xp.stack(own)).swapaxes(0, 1)
        is_top = tops == (top := xp.amax(tops, 0))
        fade = xp.exp(drop := (tops - top) * self.scale)
        if self.which == kernels.MEAN:
            moment = times(fade, moment + times(1 + rest, drop))
        else:
            moment = moment + times(mass, drop)
        rest = xp.where(is_top & (is_top.cumsum(0) == 1), rest, (1 + rest) * fade)
        sums = [top, *(x.sum(0) for x in (rest, at_label, mass, moment))]
        self.sums = dict(zip(kernels.SUMS, sums, strict=True))

    def softmax_at(self, capped: Array) -> tuple[Array, Array, Array]:
        """Return the lags of some logits, their probabilities, and those of all other words."""
        rest, lag = self.sums["rest"], (capped - self.sums["top"]) * self.scale
        term, total = self.xp.exp(lag), 1 + rest
        return lag, term / total, (rest + (1 - term)) / total

    def from_coefficients(self, is_live: Array, **coefficients: Array) -> Differentiate:
        """Those of a token that is not live may be NaN."""
        vectors = dict.fromkeys(kernels.COEFFICIENTS, self.sums["top"]) | coefficients
        vectors["sample_weight"] = is_live

        def differentiate(logits: Sequence[Array], out: Sequence[Array], words: slice) -> None:
            arguments = self._arguments(logits[0], words, vectors)
            self.library.apply(kernels._slice_gradient, "backward", *arguments, out, ("logits",))

        return differentiate

    def _arguments(
        self, logits: Array, words: slice, vectors: Named
    ) -> tuple[Named, dict[str, Any]]:
        first, arrays = self.first(words), {"logits": logits, "label": self.label, **vectors}
        if self.which == kernels.WEIGHTED_SUM and self.weights:
            arrays["weight"] = self.weights["weight"][first : first + words.stop - words.start]
        return arrays, {"first": first, "which": self.which, **self.transform}


class CrossEntropySlices(Slices):
    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        smoothing, self._z_loss = head.options["label_smoothing"], head.options["z_loss"]
        self.which = kernels.WEIGHTED_SUM if smoothing else kernels.NO_MOMENT
        self._is_bad = is_bad(head, tokens.labels)
        self.label = self.library.cast(self.xp.where(self._is_bad, -1, tokens.labels), head.real)
        # The label's share of the target, and each word's share per unit of its weight.
        self._hard = self.library.full((), 1 - smoothing, head.real)
        self._soft = smoothing / head.vocabulary
        if self.weights:
            self._hard = self._hard * label_weights(head, arrays, tokens.labels)

    def losses(self) -> list[Array]:
        sums, log_total = self.sums, self.xp.log1p(self.sums["rest"])
        lag = (sums["at_label"] - sums["top"]) * self.scale
        loss = self.library.times(self._hard, log_total - lag)
        if self._soft:
            loss = loss + self._soft * (sums["mass"] * log_total - sums["moment"])
        if self._z_loss:
            loss = loss + self._z_loss * self._log_sum() ** 2
        return [self.xp.where(self._is_bad, math.nan, loss)]

    def prepare(
        self, upstreams: Sequence[Array], learners: Sequence[int], *, adds: bool
    ) -> Differentiate:
        factor = self.tokens.weigh(upstreams[0])
        is_live, factor = factor != 0, self.xp.where(self._is_bad, math.nan, factor)
        _, hit, miss = self.softmax_at(self.sums["at_label"])
        pull = self._soft * self.sums["mass"]
        if self._z_loss:
            pull = pull + 2 * self._z_loss * self._log_sum()
        return self.from_coefficients(
            is_live,
            level=(self._hard + pull) * factor / (1 + self.sums["rest"]),
            own=(pull * hit - self._hard * miss) * factor,
            soft=self._soft * factor,
        )

    def _log_sum(self) -> Array:
        return self.sums["top"] * self.scale + self.xp.log1p(self.sums["rest"])
