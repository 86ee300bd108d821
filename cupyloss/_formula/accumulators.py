"""The sums along a row: how each is accumulated, and how a derivative passes through it.

An accumulator is a struct of ``formula/rows.hip``, and a formula sees only its members.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from cupyloss._cpu.maths import times
from cupyloss._cpu.rows import Rows
from cupyloss._formula.functions import MAXIMUM
from cupyloss._formula.graph import (
    EQUAL,
    ZERO,
    Node,
    Operation,
    Scope,
    ancestry,
    share,
    split,
    where,
)


def _top(rows: Rows, terms: Any) -> Any:
    """It is finite, so that a masked -inf minus it is not NaN."""
    return np.maximum(rows.max(terms), np.finfo(terms.dtype).min)


def _peak(rows: Rows, terms: Any, weights: Any) -> tuple[Any, Any]:
    top = rows.max(terms)
    return top, rows.sum(np.where(terms == top, weights, 0))


def _log_sum(rows: Rows, terms: Any) -> tuple[Any, Any, Any]:
    top = _top(rows, terms)
    shifted = terms - top
    ties = (shifted == 0).astype(terms.dtype)
    rest = rows.sum(np.exp(shifted) - ties) + (rows.sum(ties) - 1)
    return top, rest, np.log1p(rest)


def _soft_sum(rows: Rows, terms: Any, weights: Any) -> tuple[Any]:
    return (rows.sum(times(np.exp(terms - _top(rows, terms)), weights)),)


def _with_label(rows: Rows, own: Any, others: Any, column: Any) -> Any:
    result = others.copy()
    rows.set_at_label(result, own[..., :1])
    return result


def _accumulator(struct: str, numpy: Callable[..., Any], size: int) -> Operation:
    return Operation(f"{struct}<Real>", numpy, type="auto", vanishes=any, sees_rows=True, size=size)


def _member(name: str, place: int) -> Operation:
    return Operation(f"{{0}}.{name}", itemgetter(place), vanishes=any if name == "sum" else None)


_TOTAL = _accumulator("Total", lambda rows, terms: (rows.sum(terms),), 1)
_PEAK = _accumulator("Peak", _peak, 2)
_LOG_SUM = _accumulator("LogSum", _log_sum, 3)
_SOFT_SUM = _accumulator("SoftSum", _soft_sum, 2)
_SUM = _member("sum", 0)
_MAX, _AT_MAX = _member("top", 0), _member("sum", 1)
_TOP, _REST, _TAIL = _member("top", 0), _member("rest()", 1), _member("log_total()", 2)
_FADED = Operation("rounded(exponential({0}))", np.exp)
# Unlike a `where`, it leaves the derivative alone, so an infinite row does not pass for a flat one.
_ZERO_IF = Operation(
    "select({0}, Real(0), {1})", lambda test, x: np.where(test, 0, x), lambda y, test, x, _, d: d
)
WITH_LABEL = Operation("column.is_label ? {0} : {1}", _with_label, sees_rows=True)
"""Its first argument in the label's column, and its second elsewhere. The third is any input."""


def total(terms: Node) -> Node:
    return ZERO if terms is ZERO else _SUM(_TOTAL(terms))


def maximum(terms: Node) -> Node:
    return _MAX(_PEAK(terms, 1))


def logsumexp(terms: Node) -> Node:
    """The top counts as a constant, and the tail has the whole derivative."""
    sums = _LOG_SUM(terms)
    # Under a top of +inf, the tail is NaN.
    return split(_TOP(sums), _ZERO_IF(EQUAL(_TOP(sums), math.inf), _TAIL(sums)))


def product(adjoint: Node, slope: Node) -> Node:
    """Where the `adjoint` is infinite, as that of a norm at 0, a `slope` of 0 still gives 0."""
    own = [x for x in ancestry([adjoint]) if x.scope is Scope.ROW]
    if adjoint is ZERO or not any(x.op and x.op.is_steep for x in own):
        return adjoint * slope
    return where(EQUAL(slope, 0), 0, adjoint * slope)


def _spread_maximum(sums: Node, adjoint: Node, slope: Node, has_company: bool) -> Node:
    return where(EQUAL(sums.args[0], _MAX(sums)), product(adjoint / _AT_MAX(sums), slope), 0)


def _spread_softmax(sums: Node, adjoint: Node, slope: Node, has_company: bool) -> Node:
    shifted, rest = sums.args[0] - _TOP(sums), _REST(sums)
    # The total is at least 1, unless all terms are -inf and none has a share.
    per_term = adjoint / MAXIMUM(1 + rest, 1)

    def part(term: Node) -> Node:
        """A term of -inf is left out, whatever its slope."""
        own = product(per_term * term, slope)
        return where(EQUAL(term, 0), 0, own) if slope.scope is Scope.COLUMN else own

    if not has_company:
        return part(_FADED(shifted))
    # In a confident row, the top column's 1 may cancel against another part of the gradient.
    is_top = EQUAL(shifted, 0)
    low = part(where(is_top, -rest, _FADED(shifted)))
    return split(where(is_top, product(adjoint, slope), 0), low)


class Flow(NamedTuple):
    """How the derivatives of an accumulator's terms, their slopes, reach one of its members."""

    spread: Callable[[Node, Node, Node, bool], Node]
    """One column's part of a gradient. It takes the accumulator, the loss's derivative by the
    member (its adjoint), the slope, and whether the gradient has other parts."""
    gather: Callable[[Node, Node], Node]
    """The member's derivative by what all columns share. It takes the accumulator and the slope."""


FLOWS = {
    _SUM: Flow(
        lambda _, adjoint, slope, __: product(adjoint, slope), lambda _, slope: total(slope)
    ),
    _MAX: Flow(
        _spread_maximum, lambda sums, slope: _AT_MAX(_PEAK(sums.args[0], slope)) / _AT_MAX(sums)
    ),
    _TAIL: Flow(
        _spread_softmax,
        lambda sums, slope: share(_SUM(_SOFT_SUM(sums.args[0], slope)), 1 + _REST(sums)),
    ),
}
