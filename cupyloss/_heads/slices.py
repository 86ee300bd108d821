"""Each token's loss, and its gradient's coefficients, from sums over slices of the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head
from cupyloss._heads.tokens import Tokens
from cupyloss._losses import vocabulary_slice as kernels


class Slices:
    """For cross-entropy, or with two results for the log-probability and the entropy."""

    def __init__(self, head: Head, tokens: Tokens) -> None:
        self.head, self.tokens, self.library, self.xp = head, tokens, head.library, head.library.xp
        self.smoothing = head.options.get("label_smoothing", 0.0)
        self.z_loss = head.options.get("z_loss", 0.0)
        self.which = kernels.WEIGHTED_SUM if self.smoothing else kernels.NO_MOMENT
        if head.results == 2:
            self.which = kernels.MEAN
        self.is_bad = tokens.find_bad_labels()
        self.label = self.library.cast(self.xp.where(self.is_bad, -1, tokens.labels), head.real)
        self.sums: Sequence[Array] = [
            self.library.full((tokens.count,), x, head.real) for x in (-math.inf, 0, 0)
        ]

    def add(self, logits: Array, words: slice) -> None:
        arrays, options = self._arguments(logits, words, kernels.SUMS, self.sums)
        self.sums = self.library.apply(kernels._slice_sums, "value", arrays, options)

    def join_shards(self) -> None:
        if shards := self.head.shards:
            xp = self.xp
            others, at_label, moment = shards.gather(xp.stack(self.sums)).swapaxes(0, 1)
            joint = others[0]
            for own in others[1:]:
                joint = xp.logaddexp(joint, own)
            if self.which == kernels.MEAN:
                moment = xp.where(others == -math.inf, 0, moment * xp.exp(others - joint))
            self.sums = [joint, at_label.sum(0), moment.sum(0)]

    def values(self) -> list[Array]:
        log_total, surprise, hit, miss = self._softmax()
        moment = self.sums[2]
        if self.which == kernels.MEAN:
            return [-surprise, miss * (log_total - moment) + self._times(hit, surprise)]
        hard, soft, total_weight = self._targets()
        value = self._times(hard, surprise) + self.z_loss * log_total * log_total
        return [value + soft * (total_weight * log_total - moment) if soft else value]

    def prepare_gradient(self, upstreams: Sequence[Array]) -> None:
        log_total, _, hit, miss = self._softmax()
        _, at_label, moment = self.sums
        if self.which == kernels.MEAN:
            by_log_prob, by_entropy = upstreams
            centre = miss * moment + self._times(hit, at_label)
            own = miss * (by_log_prob + by_entropy * self._times(hit, moment - at_label))
            self._coefficients = (log_total, -by_log_prob, own, own, -by_entropy, centre)
            return
        (upstream,), (hard, soft, total_weight) = upstreams, self._targets()
        pull = soft * total_weight + 2 * self.z_loss * log_total
        level, own = (hard + pull) * upstream, (pull * hit - hard * miss) * upstream
        self._coefficients = (log_total, level, own, soft * upstream, own, own)

    def differentiate(self, logits: Array, words: slice) -> None:
        arrays, options = self._arguments(logits, words, kernels.COEFFICIENTS, self._coefficients)
        self.library.apply(kernels._slice_gradient, "backward", arrays, options, ("logits",))

    def _softmax(self) -> tuple[Array, Array, Array, Array]:
        """The log-sum-exp, less the label's logit, the label's probability, and all others'."""
        xp, (others, at_label, _) = self.xp, self.sums
        lead = xp.where(self.is_bad, math.nan, others - at_label)
        zero = xp.zeros_like(lead)
        surprise = xp.logaddexp(zero, lead)
        log_total = xp.where(self.is_bad, math.nan, xp.logaddexp(others, at_label))
        return log_total, surprise, xp.exp(-surprise), xp.exp(-xp.logaddexp(zero, -lead))

    def _targets(self) -> tuple[Array, float, Array]:
        """The label's share, each class's share per unit of its weight, and all those weights."""
        head, weights = self.head, self.tokens.label_weights
        soft = self.smoothing / head.vocabulary
        if weights is None:
            return self.library.full((), 1 - self.smoothing, head.real), soft, head.vocabulary
        total = self.library.cast(head.arrays["weight"], head.real).sum()
        return (1 - self.smoothing) * self.tokens.take(weights), soft, total

    def _times(self, weight: Array, value: Array) -> Array:
        return self.xp.where(weight == 0, 0, weight * value)

    def _arguments(
        self, logits: Array, words: slice, names: Sequence[str], vectors: Sequence[Array]
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        head = self.head
        first = words.start + (head.shards.first if head.shards else 0)
        arrays = {"logits": logits, "label": self.label, **dict(zip(names, vectors, strict=True))}
        if self.smoothing and "weight" in head.arrays:
            arrays["weight"] = head.arrays["weight"][first : first + logits.shape[1]]
        options = {
            name: head.options[name] for name in ("temperature", "softcap") if name in head.options
        }
        return arrays, {"first": first, "which": self.which, **options}
