"""Walk the blocks of a head's logits as its plan says."""

from __future__ import annotations

from collections.abc import Sequence

from cupyloss._core.operands import Array
from cupyloss._heads.head import Head, Named
from cupyloss._heads.layer import GivenLogits, Layer, Source
from cupyloss._heads.library import cuts
from cupyloss._heads.planner import Plan, Upstream
from cupyloss._heads.rows import Rows, WholeRows
from cupyloss._heads.tokens import Tokens

# Half of the largest float16.
_FLOAT16_TOP = 2.0**15


class Evaluation:
    """One pass over the blocks. Gradients are left in `results`, by name."""

    def __init__(
        self,
        head: Head,
        arrays: Named,
        wrt: Sequence[str],
        tokens: Tokens,
        plan: Plan | Upstream = Upstream.NOW,
        rows: Sequence[Rows] = (),
    ) -> None:
        """A backward pass takes the `plan` and `rows` of its forward pass. Any other makes them."""
        self.head, self.library, self.arrays, self.tokens = head, head.library, arrays, tokens
        if isinstance(plan, Upstream):
            is_gathered = tokens.rows is not None
            plan = head.plan(arrays, wrt, tokens.count, is_gathered=is_gathered, upstream=plan)
        self.plan, self.blocks, blocks = plan, plan.blocks, plan.blocks
        self.results: dict[str, Array] = {}
        """A caller may put its own arrays here."""
        self._layers: list[Source] = [
            Layer(head, arrays, number, tokens, self.plan, self.results)
            for number in range(len(head.spec.layers))
        ] or [GivenLogits(head, arrays, self.results)]
        self._chunks = cuts(tokens.count, blocks.tokens)
        self._slices = cuts(head.words, blocks.words if blocks.is_sliced else head.words)
        self.rows = rows or [self._new_rows(x, reduces=head.is_reduced) for x in self._chunks]
        self._held: tuple[int, int] | None = None
        """The first token and word of the logits that are in the layers' buffers."""

    def value(self) -> list[Array]:
        """It goes from the last block to the first, with which a gradient's walk begins."""
        pairs = list(zip(self.rows, self._chunks, strict=True))
        return self._conclude([self._measure(*pair) for pair in reversed(pairs)][::-1])

    @property
    def first_block(self) -> list[Array]:
        """The buffers that `value` has left. A backward pass that is given them saves a product."""
        return [layer.buffer for layer in self._layers if layer.buffer is not None]

    @first_block.setter
    def first_block(self, buffers: Sequence[Array]) -> None:
        for layer, buffer in zip(self._layers, buffers, strict=False):
            layer.buffer, self._held = buffer, (0, 0)

    def gradients(self, upstreams: Sequence[Array], *, gives_values: bool) -> list[Array]:
        """Return the values if the call `gives_values`. No `upstreams` stand for ones."""
        parts = self._walk(upstreams, gives_values=gives_values) if self.tokens.count else []
        for layer in self._layers:
            layer.finish()
        return self._conclude(parts) if gives_values else []

    def early(self) -> list[Array]:
        """Return the values. The gradients are for an upstream of 1 for the first of them alone."""
        is_pair, full = len(self.head.spec.values) > 1, self.library.full
        upstreams = [full((), x, self.head.real) for x in (1, 0)] if is_pair else []
        return self.gradients(upstreams, gives_values=True)

    def _new_rows(self, chunk: slice, *, reduces: bool) -> Rows:
        kind = self.head.spec.slices if self.blocks.is_sliced else WholeRows
        assert kind is not None
        return kind(self.head, self.arrays, self.tokens.of(chunk), reduces=reduces)

    def _conclude(self, parts: Sequence[Sequence[Array]]) -> list[Array]:
        return [
            self.tokens.conclude([part[i] for part in parts], *outline)
            for i, outline in enumerate(self.head.values)
        ]

    def _logits(self, chunk: slice, words: slice) -> list[Array]:
        is_made, self._held = self._held == (chunk.start, words.start), (chunk.start, words.start)
        return [layer.logits(chunk, words, is_made=is_made) for layer in self._layers]

    def _measure(self, rows: Rows, chunk: slice) -> list[Array]:
        for words in reversed(self._slices):
            rows.add(self._logits(chunk, words), words)
        return rows.values()

    def _walk(self, upstreams: Sequence[Array], *, gives_values: bool) -> list[list[Array]]:
        """Walk the chunks once for each part of the weight. The first walk does all the rest."""
        head, tokens, parts = self.head, self.tokens, []
        numbers = [i for i, layer in enumerate(self._layers) if layer.learns]
        learners = [self._layers[i] for i in numbers]
        may_mask = bool(upstreams) or tokens.weights is not None
        upstreams, unit = tokens.take_upstreams(upstreams), None
        if not upstreams and (self.blocks.is_sliced or len(head.spec.values) > 1):
            upstreams = [self.library.full((), 1, head.real)] * len(head.spec.values)
            upstreams = tokens.take_upstreams(upstreams)
        if head.is_scaled:
            upstreams, unit = self._in_range(upstreams, numbers)
        for layer in learners:
            layer.start(unit, may_mask=may_mask)

        for own in cuts(head.words, self.blocks.summed_words) or [slice(0, 0)]:
            for rows, chunk in zip(self.rows, self._chunks, strict=True):
                adds = gives_values and rows.is_measured and not own.start
                if not rows.is_measured:
                    parts.append(self._measure(rows, chunk))
                factors = [x[..., chunk] if x.ndim else x for x in upstreams]
                differentiate = rows.prepare(factors, numbers, adds=adds)
                for words in self._slices:
                    if own.start and (words.stop <= own.start or own.stop <= words.start):
                        continue
                    logits, self._held = self._logits(chunk, words), None
                    out = [self._layers[i].place_for(logits[i]) for i in numbers]
                    differentiate(logits, out, words)
                    for layer, gradient in zip(learners, out, strict=True):
                        layer.pass_on(gradient, chunk, words, own)
                for layer in () if own.start else learners:
                    layer.round_hidden(chunk)
                if adds:
                    parts.append(rows.values())
        return parts

    def _in_range(
        self, upstreams: Sequence[Array], learners: Sequence[int]
    ) -> tuple[list[Array], Array]:
        """Restate the upstream gradients in a unit that makes the logits' gradient fill float16.

        A probability divided by the number of tokens is mostly a denormal float16. It would keep
        few digits, and the matrix units of some cards would take it for 0.
        """
        head, library, tokens, xp = self.head, self.library, self.tokens, self.library.xp
        bound: Array = head.objective.steepness
        scale = max(head.options.get(("scale", "teacher_scale")[i], 1) for i in learners)
        top = _FLOAT16_TOP * head.options.get("temperature", 1) / scale
        growth = float(max(head.objective.growth[i] for i in learners))
        is_uniform = head.is_reduced and tokens.weights is None and "weight" not in self.arrays
        if is_uniform and not growth and isinstance(tokens.divisor, int | float | None):
            # The common call, whose unit needs no search through the tokens.
            ratio = top * abs(tokens.divisor or 1) / bound
            if not upstreams:
                return [library.full((), ratio, head.real)], library.full((), 1 / ratio, head.real)
            return [xp.sign(upstreams[0]) * ratio], abs(upstreams[0]) / ratio
        if "weight" in self.arrays:
            bound = bound * abs(library.cast(self.arrays["weight"], head.real)).max()
        upstreams = upstreams or [library.full((), 1, head.real)]
        size = sum(abs(x).sum(0) if x.ndim > 1 else abs(x) for x in upstreams)
        largest = abs(tokens.weigh(size)) * (bound + bool(growth))
        if growth:
            losses = [self._measure(self._new_rows(x, reduces=False), x)[0] for x in self._chunks]
            largest = largest + growth * size * abs(xp.concatenate(losses))
        library.copy_finite(finite := xp.empty_like(largest), largest)
        unit = finite.max() / top
        unit = xp.where(unit > 0, unit, 1)
        return [upstream / unit for upstream in upstreams], unit
