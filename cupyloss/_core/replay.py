"""Turn the tape of a recording into straight-line Python, which fills in any size of its class."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf, prod
from typing import Any

from cupyloss._core.symbols import Polynomial, Symbol, Tape

_INFIX = {
    operator.add: "+",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.truediv: "/",
    operator.mod: "%",
    operator.lshift: "<<",
    operator.and_: "&",
    operator.or_: "|",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


class Sized:
    """An object that is built for given sizes. A replay makes a copy with the new ones."""


def compiled(tape: Tape, inputs: tuple[Any, ...], result: Any) -> Callable[[Any], Any]:
    """Return a function of sizes that are nested as the symbols `inputs` are.

    It returns what `result` would have been. For sizes of another class it returns the number of
    the test that they fail.
    """
    tape.is_closed = True
    source = _Source(tape)
    source.lines.append(f"{source.value(inputs) or '_'} = sizes")
    # The inputs' own ranges cost least to test, and tell most classes apart.
    inputs_first = sorted(tape.ranges.items(), key=lambda item: not _is_input(tape, item[0]))
    for number, (terms, (low, high)) in enumerate(inputs_first):
        if _is_input(tape, terms) or high < inf or low > _least(tape, terms):
            x = source.polynomial(terms)
            tests = [f"{x} != {low}"] if low == high else [f"{x} < {low}", f"{x} > {high}"]
            failing = " or ".join(test for test in tests if not test.endswith("inf"))
            source.lines.append(f"if {failing}: return {number}")
    source.lines.append(f"return {source.value(result) or source.constant(result)}")
    exec("\n    ".join(["def replay(sizes):", *source.lines]), source.constants)
    return source.constants.pop("replay")


def _is_input(tape: Tape, terms: Polynomial) -> bool:
    (product, _), *others = terms
    return not (others or product[1:] or tape.atoms[product[0]].function)


def _least(tape: Tape, terms: Polynomial) -> float:
    """What the ranges of the inputs tell of a sum of their products, such as a size."""
    lows = {atom: -inf for product, _ in terms for atom in product}
    for atom in lows:
        if _is_input(tape, alone := (((atom,), 1),)) and alone in tape.ranges:
            lows[atom] = tape.ranges[alone][0]
    if min(*lows.values(), *(k for _, k in terms)) < 0:
        return -inf
    return sum(k * prod(lows[atom] for atom in product) for product, k in terms)


class _Source:
    """Each value gets a line where it is first needed, so what no one needs costs nothing."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"new_tuple": tuple.__new__, "new": object.__new__}
        self._names: dict[str, str] = {}
        self._atoms: dict[int, str] = {}

    def constant(self, x: Any) -> str:
        if x is None or type(x) in (int, bool):
            return repr(x)
        self.constants[name := f"c{len(self.constants)}"] = x
        return name

    def polynomial(self, terms: Polynomial) -> str:
        products = (
            " * ".join([*[str(k)] * (k != 1 or not product), *map(self._atom, product)])
            for product, k in terms
        )
        return self._named(" + ".join(products))

    def value(self, x: Any) -> str | None:
        """Return None if `x` holds no symbol."""
        if type(x) is Symbol:
            return self.polynomial(x.terms)
        members = vars(x) if isinstance(x, Sized) else x
        if not isinstance(members, tuple | list | dict):
            return None
        parts = list(members.values() if isinstance(members, dict) else members)
        spelled = list(map(self.value, parts))
        if not any(spelled):
            return None
        items = [text or self.constant(part) for text, part in zip(spelled, parts, strict=True)]
        if isinstance(members, dict):
            items = list(map("{}: {}".format, map(self.constant, members), items))
        listed = ", ".join(items)
        if isinstance(x, Sized):
            copy = f"o{len(self.lines)}"
            self.lines.append(f"{copy} = new({self.constant(type(x))})")
            self.lines.append(f"{copy}.__dict__ = {{{listed}}}")
            return copy
        plain: dict[type, str] = {tuple: f"({listed},)", list: f"[{listed}]", dict: f"{{{listed}}}"}
        return plain.get(type(x)) or f"new_tuple({self.constant(type(x))}, ({listed},))"

    def _atom(self, number: int) -> str:
        function, operands = self.tape.atoms[number]
        if function is None:
            return f"n{number}"
        if number not in self._atoms:
            texts = [self.value(x) or self.constant(x) for x in operands]
            self._atoms[number] = self._named(
                f" {_INFIX[function]} ".join(texts)
                if function in _INFIX
                else f"{self.constant(function)}({', '.join(texts)})"
            )
        return self._atoms[number]

    def _named(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = f"x{len(self._names)}"
            self.lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]
