"""The graph of a formula, and the arithmetic that its derivatives are written in.

Equal expressions are one node, so what a value and its derivatives share is computed once.

A derivative is often 0 by construction, as on the side that a `where` does not take. Such a node
`may_vanish`, and in a product its 0 wins over an infinite or NaN factor.

A node may be a `split` sum: a large part, which is exact, and a small one. Sums and differences
keep the two apart, so that in ``1 - expit(x)`` the large parts cancel before anything is rounded.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from cupyloss._cpu import maths

Term: TypeAlias = "Node | float"
_BRANCHING_SIZE = 2048


class Scope(IntEnum):
    """What a node changes with. An elementwise loss counts each element as a column."""

    OPTIONS, ROW, COLUMN = range(3)


@dataclass(frozen=True, eq=False)
class Operation:
    hip: str
    """An expression, with ``{0}`` for the first argument."""
    numpy: Callable[..., Any]
    rule: Callable[..., Node] | None = None
    """Takes the result, the arguments and their derivatives. Without one, the derivative is 0."""
    type: str = "Real"
    """Or "bool", or "auto" for a struct that holds what several operations need."""
    vanishes: Callable[[Iterable[bool]], bool] | None = None
    """Whether the result may vanish, given whether each argument may."""
    nan_from: slice | None = None
    """The arguments whose NaN is sure to reach the result, if not all of them."""
    is_steep: bool = False
    """Whether its slope can be infinite where it is finite itself, as a root's is at 0."""
    sees_rows: bool = False
    """Whether `numpy` first takes the block's `Rows`."""
    size: int = 0
    """For one that accumulates along a row: how many numbers its struct holds."""

    def __call__(self, *terms: Term) -> Node:
        args = tuple(map(as_node, terms))
        if self.type != "auto" and not self.sees_rows and all(x.value is not None for x in args):
            with np.errstate(all="ignore"):
                return constant(self.numpy(*(np.array([x.value]) for x in args)).item())
        return _interned((self, args), lambda: Node(self, args))


class Node:
    """An operation on other nodes, a constant, or a leaf. Its operators simplify, as rules need."""

    def __init__(self, op: Operation | None, args: tuple[Node, ...] = ()) -> None:
        self.op, self.args = op, args
        self.type = op.type if op else "Real"
        self.value: float | None = None
        """That of a constant."""
        is_accumulator = bool(op and op.size)
        self.scope: Scope = max((x.scope for x in args), default=Scope.OPTIONS)
        self.scope = Scope.ROW if is_accumulator else self.scope
        self.sweeps: int = is_accumulator + max((x.sweeps for x in args), default=0)
        """How many times the row must be read before this node is known."""
        self.may_vanish: bool = bool(op and op.vanishes and op.vanishes(x.may_vanish for x in args))

    def __neg__(self) -> Node:
        if self.op is SPLIT:
            return split(-self.args[0], -self.args[1])
        return self if self is ZERO else self.args[0] if self.op is NEGATE else NEGATE(self)

    def __add__(self, term: Term) -> Node:
        other = as_node(term)
        if ZERO in (self, other):
            return other if self is ZERO else self
        if SPLIT in (self.op, other.op):
            (high, low), (other_high, other_low) = _parts(self), _parts(other)
            return split(high + other_high, low + other_low)
        if other.op is NEGATE:
            return SUBTRACT(self, other.args[0])
        return SUBTRACT(other, self.args[0]) if self.op is NEGATE else ADD(self, other)

    def __sub__(self, term: Term) -> Node:
        return self + -as_node(term)

    def __rsub__(self, term: Term) -> Node:
        return as_node(term) - self

    def __mul__(self, term: Term) -> Node:
        a, b = self, as_node(term)
        a, b = (a, b) if b.value is None else (b, a)
        if ZERO in (a, b):
            return ZERO
        if a.value in (1, -1):
            return b if a is ONE else -b
        if b.op is NEGATE:
            return -a * b.args[0] if a.value else -(a * b.args[0])
        if a.op is NEGATE:
            return -(a.args[0] * b)
        if a.value and math.isfinite(a.value):
            is_scaled = b.op is MULTIPLY and b.args[0].value
            return (a * b.args[0]) * b.args[1] if is_scaled else MULTIPLY(a, b)
        if a.may_vanish and b.may_vanish:
            return where(EQUAL(a, 0), 0, TIMES(b, a))
        return TIMES(a, b) if a.may_vanish else TIMES(b, a) if b.may_vanish else MULTIPLY(a, b)

    def __truediv__(self, term: Term) -> Node:
        other = as_node(term)
        if self is ZERO or other is ONE:
            return self
        if self.op is NEGATE:
            return -(self.args[0] / other)
        if other.value and abs(math.frexp(other.value)[0]) == 0.5:
            return self * (1 / other.value)
        return (SHARE if self.may_vanish else DIVIDE)(self, other)

    def __rtruediv__(self, term: Term) -> Node:
        return as_node(term) / self

    def __lt__(self, term: Term) -> Node:
        return LESS(self, term)

    def __le__(self, term: Term) -> Node:
        return AT_MOST(self, term)

    def __gt__(self, term: Term) -> Node:
        return LESS(term, self)

    def __ge__(self, term: Term) -> Node:
        return AT_MOST(term, self)

    __radd__, __rmul__ = __add__, __mul__


_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_interning = threading.Lock()


def _interned(key: Hashable, make: Callable[[], Node]) -> Node:
    with _interning:
        return _NODES.get(key) or _NODES.setdefault(key, make())


def constant(value: float) -> Node:
    node = Node(None)
    if isinstance(value, bool):
        node.value, node.type = value, "bool"
    else:
        node.value, node.may_vanish = float(value), value == 0
    return _interned(repr(node.value), lambda: node)


def leaf(scope: Scope) -> Node:
    """Return a new node for something that a call brings."""
    node = Node(None)
    node.scope = scope
    return node


def as_node(term: Term) -> Node:
    return term if isinstance(term, Node) else constant(term)


ZERO, ONE = constant(0), constant(1)


def split(high: Node, low: Node) -> Node:
    return high + low if ZERO in (high, low) else SPLIT(high, low)


def _parts(node: Node) -> tuple[Node, ...]:
    return node.args if node.op is SPLIT else (node, ZERO)


def where(condition: Node, if_true: Term, if_false: Term) -> Node:
    a, b = as_node(if_true), as_node(if_false)
    if a is b or condition.value is not None:
        return a if condition.value else b
    return AS_NUMBER(condition, 1) if (a, b) == (ONE, ZERO) else WHERE(condition, a, b)


def times(weight: Node, factor: Node) -> Node:
    """The product in which a `weight` of 0 wins, whether or not it is 0 by construction."""
    is_plain = weight.value is not None or factor.value is not None
    return weight * factor if is_plain else TIMES(weight, factor)


def share(part: Node, whole: Node) -> Node:
    """The same for a quotient."""
    return part / whole if part.value is not None else SHARE(part, whole)


def _share(part: Any, whole: Any) -> Any:
    quotient = part / whole
    return np.where(part == 0, 0, quotient) if _has_nan(quotient) else quotient


def _select(condition: Any, a: Any, b: Any) -> Any:
    """`np.where` branches on each element, and so takes several times as long on a large block."""
    if condition.size < _BRANCHING_SIZE:
        return np.where(condition, a, b)
    bits = f"i{a.itemsize}"
    chosen = condition * (a.view(bits) ^ b.view(bits))
    chosen ^= b.view(bits)
    return chosen.view(a.dtype)


def _as_number(condition: Any, one: Any) -> Any:
    return condition.astype(one.dtype)


def _unless_nan(source: Any, values: Any) -> Any:
    return maths.unless_nan(source, values) if _has_nan(source) else values


def _has_nan(values: Any) -> bool:
    return math.isnan(np.maximum.reduce(values, None, initial=0))


def truth(hip: str, numpy: Callable[..., Any]) -> Operation:
    return Operation(hip, numpy, type="bool", nan_from=slice(0))


_FIRST = slice(1)

# No product is fused with a sum. So `x * scale - (x * scale).max()` is 0 in the top column, and an
# expression has the same bits in every kernel that computes it.
# fmt: off
NEGATE = Operation("-{0}", np.negative, lambda y, a, da: -da, vanishes=any)
ADD = Operation("{0} + {1}", np.add, lambda y, a, b, da, db: da + db, vanishes=all)
SUBTRACT = Operation("{0} - {1}", np.subtract, lambda y, a, b, da, db: da - db, vanishes=all)
SPLIT = Operation("{0} + {1}", np.add, lambda y, a, b, da, db: split(da, db), vanishes=all)
MULTIPLY = Operation("rounded_product({0}, {1})", np.multiply,
                     lambda y, a, b, da, db: da * b + db * a, vanishes=any)
TIMES = Operation("select({0} == 0, Real(0), rounded_product({0}, {1}))", maths.times,
                  lambda y, a, b, da, db: times(da, b) + times(a, db),
                  vanishes=any, nan_from=_FIRST)
DIVIDE = Operation("quotient({0}, {1})", np.divide,
                   lambda y, a, b, da, db: (da - db * y) / b, vanishes=any)
SHARE = Operation("select({0} == 0, Real(0), quotient({0}, {1}))", _share,
                  lambda y, a, b, da, db: share(da - times(y, db), b),
                  vanishes=any, nan_from=_FIRST)
WHERE = Operation("select({0}, {1}, {2})", _select,
                  lambda y, c, a, b, dc, da, db: where(c, da, db), vanishes=any, nan_from=slice(0))
UNLESS_NAN = Operation("unless_nan({0}, {1})", _unless_nan, lambda y, a, b, da, db: db)
# fmt: on
# The second argument is 1, and gives NumPy the dtype.
AS_NUMBER = Operation("Real({0})", _as_number, vanishes=lambda _: True, nan_from=slice(0))
LESS = truth("{0} < {1}", np.less)
AT_MOST = truth("{0} <= {1}", np.less_equal)
EQUAL = truth("{0} == {1}", np.equal)


def ancestry(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The `roots` and all that they need, each after its arguments. A `known` node needs none."""
    done: dict[Node, None] = {}
    # A long series would be too deep for recursion.
    pending = [*roots][::-1]
    while pending:
        node = pending[-1]
        if missing := [x for x in node.args if x not in done and node not in known]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def frontier(roots: Iterable[Node], scope: Scope, known: Container[Node] = ()) -> list[Node]:
    """The nodes of this `scope` that are `roots`, or that their narrower part takes directly."""
    roots = list(roots)
    taken = [
        x
        for node in ancestry(roots, known)
        if node.scope > scope and node not in known
        for x in node.args
    ]
    return [x for x in dict.fromkeys(taken + roots) if x.scope == scope and x.value is None]


def substituted(root: Node, columns: Mapping[Node, Node]) -> Node:
    """Return `root` with other nodes for the leaves of its column. Sums along the row stay."""
    new = dict(columns)
    for node in ancestry([root]):
        if node.op and node.scope is Scope.COLUMN:
            new[node] = node.op(*(new.get(x, x) for x in node.args))
    return new.get(root, root)


def derivative(root: Node, by: Node) -> Node:
    """The partial derivative: `by` may be any node, and the sums along a row are held still."""
    known = {by: ONE}
    for node in ancestry([root], known):
        if node.op and node.op.rule and node is not by:
            slopes = [known.get(x, ZERO) for x in node.args]
            if any(slope is not ZERO for slope in slopes):
                known[node] = node.op.rule(node, *node.args, *slopes)
    return known.get(root, ZERO)
