"""Write a program out as functors for the skeletons of elements and of rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cupyloss._core.functor import Sweep
from cupyloss._formula.graph import NEGATE, Node, Scope, ancestry, frontier
from cupyloss._formula.program import Program, is_accumulator

STRUCT, _FIRST_STRUCT = "Formula", "FirstSweep"
_CHEAP_SUMS = 4
"""A team merges so many numbers of a row as quickly as those of a cross-entropy."""


class Source(NamedTuple):
    """The text, and the members of `Functor` that describe it."""

    text: str
    sums: int = 0
    slopes: int = 0
    first_sweep: Sweep | None = None
    has_costly_merge: bool = False


def source_of(program: Program) -> Source:
    writer = _Writer(program)
    return writer.rows() if program.leaves.has_rows else writer.elements()


class _Body:
    """The statements of one function. It is told what the `known` nodes are called there."""

    def __init__(self, known: Mapping[Node, str]) -> None:
        self.names, self.lines = dict(known), list[str]()

    def __call__(self, *roots: Node) -> str:
        """Compute the `roots`, and return their names."""
        for node in ancestry(roots, self.names):
            if node.value is not None:
                self.names[node] = _literal(node.value)
            elif node not in self.names and node.op is NEGATE:
                self.names[node] = NEGATE.hip.format(self.names[node.args[0]])
            elif node not in self.names and node.op:
                expression = node.op.hip.format(*map(self.names.get, node.args))
                self.names[node] = name = f"v{len(self.lines)}"
                self.lines.append(f"const {node.type} {name} = {expression};")
        return ", ".join(self.names[root] for root in roots)


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.leaves = program, program.leaves
        self.numbers = _stored(program.numbers, "numbers")
        self.terms = f"Terms<Real, {len(self.leaves.inputs)}>"

    def elements(self) -> Source:
        program, inputs = self.program, self.leaves.inputs
        body = _Body(self.numbers | _stored(inputs, "inputs"))
        results = f"{body(program.value)}, {{{body(*program.gradients)}}}, {body(program.hessian)}"
        head = f"DEVICE {self.terms} operator()(const Real (&inputs)[{len(inputs)}]) const"
        return Source(self._struct(STRUCT, _block(head, [*body.lines, f"return {{{results}}};"])))

    def rows(self) -> Source:
        """The sums that others depend on take a sweep of their own, and hand on its priors."""
        program = self.program
        every = [x for x in ancestry(program.results) if is_accumulator(x)]
        terms = [x for each in every for x in each.args]
        first = [x for x in ancestry(terms) if is_accumulator(x)]
        main = [x for x in every if x not in first]
        priors = [x for x in frontier(terms, Scope.ROW, first) if x.sweeps]
        slopes = frontier(program.gradients, Scope.ROW, every)
        finish = ancestry([program.value, *slopes], {*priors, *main})
        priors += [x for x in finish if x.op and x not in priors and set(x.args) & set(first)]

        known = _stored(priors, "sample.prior.of")
        text = self._sweep(STRUCT, main, known, slopes, program.value, program.gradients)
        sweep = None
        if first:
            text = self._sweep(_FIRST_STRUCT, first, {}, priors, None, []) + "\n" + text
            sweep = Sweep(_FIRST_STRUCT, _size(first), len(priors))
        return Source(text, _size(main), max(len(slopes), 1), sweep, _size(every) > _CHEAP_SUMS)

    def _sweep(
        self,
        struct: str,
        accumulators: Sequence[Node],
        priors: Mapping[Node, str],
        slopes: Sequence[Node],
        value: Node | None,
        gradients: Sequence[Node],
    ) -> str:
        leaves, names = self.leaves, {each: f"sum{i}" for i, each in enumerate(accumulators)}
        of_row = self.numbers | _stored(leaves.at_label.values(), "sample.at_label") | dict(priors)
        of_row |= {leaves.per_class: "sample.per_class", leaves.upstream: "upstream"}
        columns = _stored(leaves.inputs, "column.x")
        wanted = self._conditions(accumulators) if value else dict.fromkeys(accumulators, "")

        adding, declared, stores, adds = _Body(of_row | columns), [], [], []
        for each, name in names.items():
            arrays = [f"{name}_{part}" for part, _ in zip(("terms", "weights"), each.args)]  # noqa: B905
            declared += [f"Real {array}[N];" for array in arrays]
            stores += [f"{a}[i] = {adding(x)};" for a, x in zip(arrays, each.args, strict=True)]
            adds.append(f"{wanted[each]}sums.{name}.add({', '.join(arrays)});")
        loop = ["[[maybe_unused]] const Column<P>& column = columns[i];", *adding.lines, *stores]

        finishing = _Body(of_row | {each: f"sums.{name}" for each, name in names.items()})
        kept = [f"slopes.of[{i}] = {finishing(x)};" for i, x in enumerate(slopes)]
        kept.append(f"return {finishing(value) if value else 0};")

        differentiating = _Body(self.numbers | columns | _stored(slopes, "slopes.of"))
        terms = f"return {{0, {{{differentiating(*gradients)}}}}};"

        members = [f"{each.op.hip} {name};" for each, name in names.items() if each.op]
        merges = [f"{wanted[x]}sums.{n} = a.{n}.merged(b.{n});" for x, n in names.items()]
        return self._struct(
            struct,
            _block("struct Sums", members or ["Real nothing = 0;"], "};"),
            [f"using Slopes = Several<Real, {max(len(slopes), 1)}>;"],
            _block(
                "template <int N>\n  DEVICE void add(Sums& sums, const Sample<P>& sample, "
                "const Column<P> (&columns)[N]) const",
                [*declared, *_block("UNROLL for (int i = 0; i < N; ++i)", loop), *adds],
            ),
            _block(
                "DEVICE Sums merge(const Sums& a, const Sums& b) const",
                ["Sums sums;", *merges, "return sums;"],
            ),
            _block(
                "DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream, "
                "Slopes& slopes) const",
                [*finishing.lines, *kept],
            ),
            _block(
                f"DEVICE {self.terms} differentiate(const Slopes& slopes, "
                "const Column<P>& column) const",
                [*differentiating.lines, terms],
            ),
        )

    def _conditions(self, accumulators: Iterable[Node]) -> dict[Node, str]:
        """A compiler keeps a shuffle whose result is unused, so it is told which sums to skip."""
        for_value = set(ancestry([self.program.value]))
        for_first = set(ancestry(self.program.gradients[:1]))
        flags = {x: "kGradient" if x in for_first else "kTargetGradient" for x in accumulators}
        return {x: "" if x in for_value else f"if constexpr (P::{flags[x]}) " for x in flags}

    def _struct(self, name: str, *members: list[str]) -> str:
        lines = ["using Real = typename P::Real;"]
        if self.numbers:
            lines += ["", f"Real numbers[{len(self.numbers)}];"]
        lines += [line for member in members for line in ("", *member)]
        return "\n".join(_block(f"template <class P>\nstruct {name}", lines, "};")) + "\n"


def _block(head: str, lines: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{", *(f"  {line}".rstrip() for line in lines), end]


def _stored(nodes: Iterable[Node], array: str) -> dict[Node, str]:
    """A truth is stored as a number too."""
    return {
        node: f"bool({array}[{i}])" if node.type == "bool" else f"{array}[{i}]"
        for i, node in enumerate(nodes)
    }


def _size(accumulators: Iterable[Node]) -> int:
    return max(sum(each.op.size for each in accumulators if each.op), 1)


def _literal(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isfinite(value):
        return f"Real({value!r})"
    if math.isnan(value):
        return "not_a_number<Real>()"
    return "infinity<Real>()" if value > 0 else "(-infinity<Real>())"
