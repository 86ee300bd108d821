"""A traced formula with its derivatives: all that a kernel or NumPy has to compute."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cupyloss._formula import accumulators
from cupyloss._formula.graph import (
    AT_MOST,
    EQUAL,
    LESS,
    UNLESS_NAN,
    WHERE,
    ZERO,
    Node,
    Scope,
    ancestry,
    derivative,
    frontier,
    leaf,
    substituted,
)


class Leaves:
    """What the call of a formula brings, besides its options."""

    def __init__(self, count: int, *, has_rows: bool, has_labels: bool) -> None:
        self.has_rows = has_rows
        self.inputs = [leaf(Scope.COLUMN) for _ in range(count)]
        self.at_label = {x: leaf(Scope.ROW) for x in self.inputs if has_labels}
        """Each input in the label's column."""
        self.per_class, self.upstream = leaf(Scope.ROW), leaf(Scope.ROW)


class Program:
    def __init__(self, value: Node, leaves: Leaves) -> None:
        self.value, self.leaves = value, leaves
        self.hessian = ZERO
        if leaves.has_rows:
            self.gradients = _row_gradients(value, leaves)
        else:
            gradients = [derivative(value, x) for x in leaves.inputs]
            hessian = derivative(gradients[0], leaves.inputs[0])
            self.gradients = [_with_nan(value, x, leaves.inputs) for x in gradients]
            self.hessian = _with_nan(value, hessian, leaves.inputs)
        self.results = [value, *self.gradients, self.hessian]
        terms = [x for node in ancestry(self.results) if is_accumulator(node) for x in node.args]
        self.numbers = frontier([*self.results, *terms], Scope.OPTIONS)
        """What depends on the options alone. The host works it out, in float64."""


def is_accumulator(node: Node) -> bool:
    return bool(node.op and node.op.size)


def _with_nan(value: Node, result: Node, inputs: Sequence[Node]) -> Node:
    """A NaN that an input brings into the loss must show in its derivatives too."""
    nodes = ancestry([value])
    used = [x for x in inputs if x in nodes]
    if all(result in _spoilt(result, x) for x in used):
        return result
    # A residual tells of a NaN as well as the loss does, and spares the rest of the loss.
    reached = [_spoilt(value, x) for x in used]
    witness = next((x for x in nodes if all(x in own for own in reached)), value)
    return UNLESS_NAN(witness if value in _spoilt(value, witness) else value, result)


def _spoilt(root: Node, source: Node) -> set[Node]:
    """The nodes up to `root` that are sure to be NaN where `source` is."""
    spoilt = {source}
    for node in ancestry([root]):
        if node.op is WHERE:
            test, if_true, if_false = node.args
            is_false = test.op in (LESS, AT_MOST, EQUAL) and not spoilt.isdisjoint(test.args)
            is_nan = if_false in spoilt and (is_false or if_true in spoilt)
        else:
            strict = node.args[node.op.nan_from] if node.op and node.op.nan_from else node.args
            is_nan = not spoilt.isdisjoint(strict)
        if is_nan:
            spoilt.add(node)
    return spoilt


def _row_gradients(value: Node, leaves: Leaves) -> list[Node]:
    """Go back from the loss through the sums, the latest first, and then out to the columns."""
    members = [x for x in reversed(ancestry([value])) if x.op in accumulators.FLOWS]
    upstream = UNLESS_NAN(value, leaves.upstream)
    adjoints: dict[Node, Node] = {}
    for shared in (*members, *leaves.at_label.values()):
        adjoint = derivative(value, shared)
        for later, flow, sums in map(_taken_apart, members):
            slope = derivative(sums.args[0], shared) if later in adjoints else ZERO
            if slope is not ZERO:
                adjoint += accumulators.product(adjoints[later], flow.gather(sums, slope))
        adjoints[shared] = adjoint
    adjoints = {shared: adjoint * upstream for shared, adjoint in adjoints.items()}

    def gradient(x: Node, own: Node) -> Node:
        parts = [
            partial(flow.spread, sums, adjoints[member], slope)
            for member, flow, sums in map(_taken_apart, members)
            if (slope := derivative(sums.args[0], x)) is not ZERO and adjoints[member] is not ZERO
        ]
        has_company = len(parts) + (own is not ZERO) > 1
        result = sum((part(has_company) for part in parts), own)
        return result if result in _spoilt(result, upstream) else UNLESS_NAN(upstream, result)

    gradients = []
    for x in leaves.inputs:
        own = adjoints[leaves.at_label[x]] if leaves.at_label else ZERO
        result = gradient(x, ZERO)
        if own is not ZERO:
            at_label = substituted(gradient(x, own), leaves.at_label)
            result = accumulators.WITH_LABEL(at_label, result, x)
        gradients.append(result)
    return gradients


def _taken_apart(member: Node) -> tuple[Node, accumulators.Flow, Node]:
    assert member.op
    return member, accumulators.FLOWS[member.op], member.args[0]
