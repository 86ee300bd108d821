"""Walk the blocks of a head's logits as its plan says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cupyloss._core.operands import Array
from cupyloss._heads import planner
from cupyloss._heads.head import Head, Named
from cupyloss._heads.layer import Layer
from cupyloss._heads.library import cuts
from cupyloss._heads.planner import Blocks, Sizes
from cupyloss._heads.rows import Rows, WholeRows
from cupyloss._heads.tokens import Tokens

# Half of the largest float16.
_FLOAT16_TOP = 2.0**15
State = dict[tuple[str, str], Any]
"""What a forward pass leaves for its backward pass, by owner and name. Much of it is arrays."""


class Evaluation:
    """One pass over the blocks. Gradients are left in `results`, by name."""

    def __init__(
        self,
        head: Head,
        arrays: Named,
        wrt: Sequence[str],
        tokens: Tokens,
        *,
        is_staged: bool = False,
        plan: tuple[Sizes, Blocks] | None = None,
    ) -> None:
        self.head, self.library, self.arrays = head, head.library, arrays
        self.wrt, self.tokens = wrt, tokens
        if plan is None:
            is_gathered = tokens.rows is not None
            sizes = head.sizes(
                arrays, wrt, tokens.count, is_gathered=is_gathered, is_staged=is_staged
            )
            plan = sizes, planner.choose(sizes, head.max_memory)
        self.plan, self.blocks = plan, plan[1]
        self.results: dict[str, Array] = {}
        """A caller may put its own arrays here."""
        self._layers = [
            Layer(head, arrays, number, tokens, plan, self.results)
            for number in range(len(head.spec.layers))
        ]
        self._chunks = cuts(tokens.count, self.blocks.tokens)
        self._slices = cuts(head.words, self.blocks.words if self.blocks.is_sliced else head.words)
        self._rows = self._new_rows(reduces=head.is_reduced)
        self._has_logits = False
        """Whether the call is of one block, whose logits are in their buffer."""
        self._unit: Array = None

    def value(self) -> list[Array]:
        return list(map(self.tokens.conclude, self._measure(self._rows)))

    def gradients(self, upstreams: Sequence[Array], *, gives_values: bool) -> list[Array]:
        """Return the values if the call `gives_values`. No `upstreams` stand for ones."""
        self._allocate_results()
        values = self.value() if self.blocks.is_sliced else []
        self._differentiate(upstreams, adds=gives_values and not values)
        return values or (self._values() if gives_values else [])

    def forward(self) -> tuple[list[Array], State]:
        """Return the values, and what `backward` needs."""
        if self.blocks.is_early:
            self._differentiate((), adds=True)
        values = self._values() if self.blocks.is_early else self.value()
        state: State = {("pass", "plan"): self.plan, ("pass", "unit"): self._unit}
        state |= {("tokens", name): vars(self.tokens)[name] for name in Tokens.STATE}
        for owner, kept in self._kept().items():
            state |= {(owner, k): x for k, x in kept.items() if self._has_logits or k != "logits"}
        return values, state

    @classmethod
    def backward(
        cls,
        head: Head,
        arrays: Named,
        wrt: Sequence[str],
        state: State,
        upstreams: Sequence[Array],
        *,
        is_first: bool,
    ) -> Mapping[str, Array]:
        """Return the gradients. Only the first backward pass finds logits: it overwrites them."""
        tokens = Tokens(head, *(state["tokens", name] for name in Tokens.STATE))
        self = cls(head, arrays, wrt, tokens, plan=state["pass", "plan"])
        kept = self._kept()
        for (owner, name), x in state.items():
            if owner in kept and (is_first or name != "logits"):
                kept[owner][name] = x
        self._has_logits = "logits" in self._layers[0].kept
        self._allocate_results()
        if self.blocks.is_early:
            self._scale_early_sums(tokens.take_upstream(upstreams[0]), state["pass", "unit"])
        else:
            self._differentiate(upstreams, adds=False)
        return self.results

    def _kept(self) -> dict[str, dict[str, Array]]:
        return {"rows": self._rows.kept} | {x.names[0]: x.kept for x in self._layers}

    def _new_rows(self, *, reduces: bool) -> Rows:
        kind = self.head.spec.slices if self.blocks.is_sliced else WholeRows
        assert kind is not None
        return kind(self.head, self.arrays, self.tokens, reduces=reduces)

    def _values(self) -> list[Array]:
        return list(map(self.tokens.conclude, self._rows.values(self._chunks)))

    def _measure(self, rows: Rows) -> Sequence[Sequence[Array]]:
        for chunk in self._chunks:
            for words in self._slices:
                rows.add(self._logits(chunk, words), chunk, words)
        return rows.values(self._chunks)

    def _differentiate(self, upstreams: Sequence[Array], *, adds: bool) -> None:
        """Walk the chunks once for each part of the weight. The first walk does all the rest."""
        head, tokens, blocks = self.head, self.tokens, self.blocks
        if not tokens.count:
            return
        numbers = [i for i, layer in enumerate(self._layers) if layer.learns]
        to_hidden = [i for i in numbers if self._layers[i].sizes.wants_hidden]
        may_mask = bool(upstreams) or tokens.weights is not None
        upstreams = [tokens.take_upstream(x) for x in upstreams]
        if head.is_scaled:
            upstreams, self._unit = self._in_range(upstreams, numbers)
        for layer in self._layers:
            layer.scale = self._unit
        self._rows.prepare(upstreams, numbers)

        for own in cuts(head.words, blocks.summed_words) or [slice(0, 0)]:
            for chunk in self._chunks:
                for words in self._slices:
                    if not to_hidden and (words.stop <= own.start or own.stop <= words.start):
                        continue
                    logits = self._logits(chunk, words)
                    self._rows.differentiate(logits, chunk, words, adds=adds)
                    self._has_logits = False
                    for i in to_hidden:
                        self._layers[i].pass_to_hidden(logits[i], chunk, words)
                        if not (blocks.is_sliced or blocks.is_early):
                            # This frees the chunk's sums before the finite copy is made.
                            self._layers[i].round_hidden(chunk)
                    for i in numbers:
                        layer = self._layers[i]
                        layer.pass_to_weight(logits[i], chunk, words, own, may_mask=may_mask)
                for i in to_hidden if blocks.is_sliced else ():
                    self._layers[i].round_hidden(chunk)
            to_hidden, adds = [], False
        for layer in () if blocks.is_early else self._layers:
            layer.round_the_rest()

    def _in_range(
        self, upstreams: Sequence[Array], learners: Sequence[int]
    ) -> tuple[list[Array], Array]:
        """Restate the upstream gradients in a unit that makes the logits' gradient fill float16.

        A probability divided by the number of tokens is mostly a denormal float16. It would keep
        few digits, and the matrix units of some cards would take it for 0.
        """
        head, library, tokens, xp = self.head, self.library, self.tokens, self.library.xp
        bound: Array = head.objective.steepness
        top = _FLOAT16_TOP * head.options["temperature"]
        growth = float(max(head.objective.growth[i] for i in learners))
        is_uniform = head.is_reduced and tokens.weights is None and "weight" not in self.arrays
        if is_uniform and not growth and isinstance(tokens.divisor, int | float | None):
            # The common call, whose unit needs no search through the tokens.
            ratio = top * abs(tokens.divisor or 1) / bound
            if not upstreams:
                return [library.full((), ratio, head.real)], 1 / ratio
            return [xp.sign(upstreams[0]) * ratio], abs(upstreams[0]) / ratio
        if "weight" in self.arrays:
            bound = bound * abs(library.cast(self.arrays["weight"], head.real)).max()
        upstreams = upstreams or [library.full((), 1, head.real)] * len(head.spec.values)
        size = sum(map(abs, upstreams))
        largest = abs(tokens.weigh(size)) * (bound + bool(growth))
        if growth:
            losses = xp.concatenate(self._measure(self._new_rows(reduces=False))[0])
            largest = largest + growth * size * abs(losses)
        library.copy_finite(finite := xp.empty_like(largest), largest)
        unit = finite.max() / top
        unit = xp.where(unit > 0, unit, 1)
        return [upstream / unit for upstream in upstreams], unit

    def _scale_early_sums(self, upstream: Array, unit: Array) -> None:
        if not self.tokens.count:
            return
        for layer in self._layers:
            layer.scale = upstream if unit is None else upstream * unit
            for chunk in self._chunks if layer.sizes.wants_hidden else ():
                layer.round_hidden(chunk)
            layer.round_the_rest()
        # The sums may hold NaN, which an upstream gradient of 0 masks.
        is_masked = upstream == 0
        for result in self.results.values():
            self.library.clear_where(result, is_masked)

    def _logits(self, chunk: slice, words: slice) -> list[Array]:
        blocks = [layer.block(chunk, words) for layer in self._layers]
        for layer, block in () if self._has_logits else zip(self._layers, blocks, strict=True):
            layer.make_logits(block, chunk, words)
        self._has_logits = len(self._chunks) == len(self._slices) == 1
        return blocks

    def _allocate_results(self) -> None:
        library, tokens = self.library, self.tokens
        for name in self.wrt:
            array, dtype = self.arrays[name], self.head.gradient_dtype(name)
            if name not in self.results:
                is_turned = (
                    name.endswith("weight") and library.strides(array)[0] == 1 < array.shape[1]
                )
                result = library.empty(array.shape[::-1] if is_turned else array.shape, dtype)
                self.results[name] = result.T if is_turned else result
            if not tokens.count or (name.endswith("hidden") and tokens.rows is not None):
                self.results[name][...] = 0
