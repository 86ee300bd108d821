"""The log-probabilities of any number of ids for each token, and its entropy, from slices.

The kernels know nothing of the ids. Their logits are gathered from each block, and their gradients
are worked out apart, in the dtype of sums, and scattered over what the kernel wrote.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.rows import Differentiate
from cupyloss._heads.slices import Slices
from cupyloss._heads.tokens import Tokens, is_bad, is_not_ignored
from cupyloss._losses import vocabulary_slice as kernels

_NO_ID = -1


class LogProbSlices(Slices):
    which = kernels.MEAN

    def __init__(self, head: Head, arrays: Named, tokens: Tokens, *, reduces: bool) -> None:
        super().__init__(head, arrays, tokens, reduces=reduces)
        labels = tokens.labels.reshape(head.ids, tokens.count)
        is_void = is_refused = is_bad(head, labels)
        if (is_id := is_not_ignored(head, labels)) is not None:
            is_void, is_refused = is_void | ~is_id, is_refused & is_id
        self._ids, self._is_bad = self.xp.where(is_void, _NO_ID, labels), is_refused.any(0)
        self._each = self.library.arange(0, tokens.count)
        self._picked = self.label
        """The logits of the ids. Each is 0 until its slice has come."""

    def _add(self, logits: Sequence[Array], words: slice) -> None:
        super()._add(logits, words)
        is_here, columns = self._locate(self._ids, words)
        own = self.library.cast(logits[0][self._each, columns], self.head.real)
        self._picked = self.xp.where(is_here, own, self._picked)

    def _join(self) -> None:
        super()._join()
        assert self.head.shards
        self._picked = self.library.fresh(self._picked, self.head.real, self._ids.shape)
        self.head.shards.add_up(self._picked)

    def losses(self) -> list[Array]:
        xp, sums, log_total = self.xp, self.sums, self.xp.log1p(self.sums["rest"])
        lags = (self._capped(self._picked) - sums["top"]) * self.scale
        log_probs = xp.where(self._ids == _NO_ID, 0, lags - log_total)
        entropy = log_total - sums["moment"] / (1 + sums["rest"])
        results = log_probs.reshape(self.tokens.labels.shape), entropy
        return [xp.where(self._is_bad, math.nan, x) for x in results]

    def prepare(
        self, upstreams: Sequence[Array], learners: Sequence[int], *, adds: bool
    ) -> Differentiate:
        xp, library, ids, picked = self.xp, self.library, self._ids, self._picked
        by_id, by_entropy = map(self.tokens.weigh, upstreams)
        by_id = xp.where((ids != _NO_ID) | self._is_bad, by_id, 0)
        is_live = (by_id != 0).any(0) | (by_entropy != 0)
        if len(ids) > 2:
            # No two keys are equal, so that any sort gives the same order.
            keys = ids * len(ids) + library.arange(0, len(ids))[:, None]
            order = xp.argsort(keys, 0), self._each
            ids, picked, by_id = ids[order], picked[order], by_id[order]
        by_all = xp.where(self._is_bad, math.nan, by_id.sum(0))
        self._add_up_repeats(ids, by_id)

        total = 1 + self.sums["rest"]
        mean, (lag, hit, miss) = self.sums["moment"] / total, self.softmax_at(self._capped(picked))
        own = by_id * miss - (by_all - by_id) * hit - by_entropy * library.times(hit, lag - mean)
        own = own * self.scale
        if self.transform["softcap"] is not None:
            own = own * self.per_cap / xp.cosh(picked * self.per_cap) ** 2
        own = xp.where(is_live, own, 0)
        others = self.from_coefficients(
            is_live, level=-by_all / total, tilt=-by_entropy / total, centre=mean
        )

        def differentiate(logits: Sequence[Array], out: Sequence[Array], words: slice) -> None:
            others(logits, out, words)
            # Ids of other slices store into column 0, so they all store what belongs there.
            block, columns = out[0], self._locate(ids, words)[1]
            is_first = ids == self.first(words)
            at_first = xp.amax(xp.where(is_first, own, -math.inf), 0)
            first = xp.where(is_first.any(0), at_first, library.cast(block[:, 0], self.head.real))
            stored = xp.where(columns == 0, first, own)
            block[self._each, columns] = library.cast(stored, library.dtype(block))

        return differentiate

    def _locate(self, ids: Array, words: slice) -> tuple[Array, Array]:
        """Return which ids are among the `words`, and their columns, or else 0."""
        columns = ids - self.first(words)
        is_here = (columns >= 0) & (columns < words.stop - words.start)
        return is_here, columns * is_here

    def _add_up_repeats(self, ids: Array, numbers: Array) -> None:
        """Give each id the sum over its repeats, which are adjacent. All get the same bits."""
        steps = [1 << n for n in range((len(ids) - 1).bit_length())]
        for step in steps:
            numbers[step:] += self.xp.where(ids[step:] == ids[:-step], numbers[:-step], 0)
        for step in steps:
            is_repeat = ids[step:] == ids[:-step]
            numbers[:-step] = self.xp.where(is_repeat, numbers[step:], numbers[:-step])

    def _capped(self, logits: Array) -> Array:
        """A capped logit must have the kernel's own bits, or the top one would have a lag."""
        if self.transform["softcap"] is None:
            return logits
        arrays = dict.fromkeys(("label", *kernels.SUMS), self.label) | {"logits": logits[..., None]}
        options = {"first": 0, "which": kernels.NO_MOMENT, **self.transform}
        sums = self.library.apply(kernels._slice_sums, "value", arrays, options)
        return sums[kernels.SUMS.index("at_label")]
