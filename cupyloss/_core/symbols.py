"""Lengths that note what is done with them, so that a plan made for one size serves a class.

A `Symbol` acts as the integer that it stands for, so checks and planners are plain code. Its
arithmetic is kept as a polynomial, and each comparison narrows the range that some polynomial may
take. Any sizes within all those ranges lead through the same branches to the same formulas.

Whatever needs the very number, such as `range`, a hash or a string, narrows the range to that
number. The result stays right, but its class may then hold a single size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from math import gcd, inf
from typing import Any, NamedTuple, TypeAlias

Product: TypeAlias = tuple[int, ...]
"""The numbers of some atoms, in order. The empty product is 1."""
Polynomial: TypeAlias = tuple[tuple[Product, int], ...]
"""Products in order, each with its coefficient."""


class Atom(NamedTuple):
    """What is no polynomial: an input, or the result of a quotient, a shift or a call."""

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]


class Tape:
    """All that has been done with the symbols of one recording."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.ranges: dict[Polynomial, tuple[float, float]] = {}
        """Closed, and in the order of their first test: an earlier one may protect a division."""
        self.is_closed = False
        self._known: dict[Hashable, Symbol] = {}

    def input(self, value: int) -> Symbol:
        return self._atom(Atom(None, ()), value)

    def result(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Symbol:
        key = (function, *(x.terms if type(x) is Symbol else repr(x) for x in operands))
        if key not in self._known:
            value = function(*map(value_of, operands))
            self._known[key] = self._atom(Atom(function, operands), value)
        return self._known[key]

    def narrow(self, terms: Polynomial, low: float, high: float) -> None:
        """Note that a polynomial lies in [low, high]."""
        if self.is_closed:
            raise RuntimeError("a symbolic length has outlived its recording")
        # ``4 * n + 3 <= 100`` and ``n > 1`` are both about n, and so become one test.
        if not terms[0][0]:
            low, high, terms = low - terms[0][1], high - terms[0][1], terms[1:]
        factor = gcd(*(coefficient for _, coefficient in terms))
        sign = 1 if terms[0][1] > 0 else -1
        terms = tuple((product, k // factor * sign) for product, k in terms)
        low, high = (low, high) if sign > 0 else (-high, -low)
        low = low if low == -inf else -(-low // factor)
        high = high if high == inf else high // factor
        (product, _), *others = terms
        function, operands = self.atoms[product[0]]
        is_quotient = function is operator.floordiv and not (others or product[1:])
        if is_quotient and type(divisor := operands[1]) is int and divisor > 0:
            self.narrow(operands[0].terms, low * divisor, (high + 1) * divisor - 1)
        else:
            least, most = self.ranges.get(terms, (-inf, inf))
            self.ranges[terms] = (max(low, least), min(high, most))

    def _atom(self, atom: Atom, value: Any) -> Symbol:
        self.atoms.append(atom)
        return Symbol(self, (((len(self.atoms) - 1,), 1),), value)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Return ``function(*operands)``, without fixing the symbols among them."""
    symbol = next((x for x in operands if type(x) is Symbol), None)
    return function(*operands) if symbol is None else symbol.tape.result(function, operands)


def value_of(x: Any) -> Any:
    """What `x` is at the recorded size. Only its type holds for the whole class."""
    return x.value if type(x) is Symbol else x


def _terms(x: Any) -> Polynomial:
    return x.terms if type(x) is Symbol else (((), x),)


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (lambda a, b: apply(function, a, b)), (lambda a, b: apply(function, b, a))


def _comparison(function: Callable[[Any, Any], bool], first_above: int | None = None) -> Any:
    """An order changes its answer at a difference of `first_above`. Equality has no such place."""

    def compare(self: Symbol, other: Any) -> Any:
        if not isinstance(value_of(other), int | float):
            return NotImplemented
        if not self.is_exact_with(other):
            return bool(apply(function, self, other))
        if type(difference := self - other) is Symbol:
            # A length that differs from another is taken to stay on its side of the other.
            below, above = (-1, 1) if first_above is None else (first_above - 1, first_above)
            sides = ((-inf, below), (above, inf), (0, 0))
            low, high = next(side for side in sides if side[0] <= difference.value <= side[1])
            self.tape.narrow(difference.terms, low, high)
        return function(self.value, value_of(other))

    return compare


class Symbol:
    """A value that depends on the sizes of a call. Any but an integer is a single atom."""

    __slots__ = ("tape", "terms", "value")

    def __init__(self, tape: Tape, terms: Polynomial, value: Any) -> None:
        self.tape, self.terms, self.value = tape, terms, value

    def is_exact_with(self, other: Any) -> bool:
        """Floats round, so their sums and products must not be rearranged."""
        return isinstance(self.value, int) and isinstance(value_of(other), int)

    def _collected(self, terms: Any, value: int) -> Any:
        sums: dict[Product, int] = {}
        for product, coefficient in terms:
            sums[product] = sums.get(product, 0) + coefficient
        kept = tuple(sorted(term for term in sums.items() if term[1]))
        return Symbol(self.tape, kept, value) if kept and kept[-1][0] else value

    def __add__(self, other: Any) -> Any:
        if not self.is_exact_with(other):
            return apply(operator.add, self, other)
        return self._collected(self.terms + _terms(other), self.value + value_of(other))

    def __radd__(self, other: Any) -> Any:
        return self + other if self.is_exact_with(other) else apply(operator.add, other, self)

    def __mul__(self, other: Any) -> Any:
        if not self.is_exact_with(other):
            return apply(operator.mul, self, other)
        terms = ((tuple(sorted(p + q)), j * k) for p, j in self.terms for q, k in _terms(other))
        return self._collected(terms, self.value * value_of(other))

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def _is_divided_by(self, other: Any) -> bool:
        """Whether all terms but the constant are multiples of a constant."""
        is_constant = type(other) is int and self.is_exact_with(other)
        return is_constant and not any(k % other for product, k in self.terms if product)

    def __floordiv__(self, other: Any) -> Any:
        if not self._is_divided_by(other):
            return apply(operator.floordiv, self, other)
        return self._collected(((p, k // other) for p, k in self.terms), self.value // other)

    def __mod__(self, other: Any) -> Any:
        return (
            self.value % other if self._is_divided_by(other) else apply(operator.mod, self, other)
        )

    def __lshift__(self, other: Any) -> Any:
        return self * (1 << other)

    def __rshift__(self, other: Any) -> Any:
        return self // (1 << other)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __rfloordiv__ = _both_ways(operator.floordiv)[1]
    __rmod__ = _both_ways(operator.mod)[1]
    __rlshift__ = _both_ways(operator.lshift)[1]
    __rrshift__ = _both_ways(operator.rshift)[1]
    __pow__, __rpow__ = _both_ways(operator.pow)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)

    __lt__, __ge__ = _comparison(operator.lt, 0), _comparison(operator.ge, 0)
    __gt__, __le__ = _comparison(operator.gt, 1), _comparison(operator.le, 1)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def bit_count(self) -> Any:
        return apply(int.bit_count, self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        value = operator.index(self.value)
        self.tape.narrow(self.terms, value, value)
        return value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.__index__())
