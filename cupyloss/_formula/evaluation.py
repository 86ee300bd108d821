"""Run a program on NumPy: its options on the host, and its maths on the blocks of a CPU call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import DType, Shape
from cupyloss._cpu.rows import Rows
from cupyloss._formula.graph import Node, ancestry
from cupyloss._formula.program import Program


class _Step(NamedTuple):
    place: int
    run: Callable[..., Any]
    arguments: Callable[[list[Any]], Sequence[Any]]
    spent: list[int]
    """The places that nothing reads later. Freeing them keeps a block in the processor's cache."""


class Evaluator:
    """Computes `roots` from `given` nodes, in a list of values that begins with those.

    If there are `Rows`, they and the first input, which has the block's shape, begin the list.
    """

    def __init__(self, roots: Sequence[Node], given: Sequence[Node | None]) -> None:
        self._roots, self._given = roots, {x for x in given if x}
        self._made = [x for x in ancestry(roots, self._given) if x not in self._given]
        self._places = {node: place for place, node in enumerate([*given, *self._made])}
        self._blanks: dict[DType, list[Any]] = {}
        self._steps: dict[int, list[_Step]] = {}

    def blanks(self, dtype: DType) -> list[Any]:
        """What follows the given values: the constants, and None for what is yet to be computed."""
        if (blanks := self._blanks.get(dtype)) is None:
            blanks = self._blanks[dtype] = [
                None if x.value is None else np.array(x.value, bool if x.type == "bool" else dtype)
                for x in self._made
            ]
        return blanks

    def compute(self, root: int, values: list[Any]) -> Any:
        """Return the root of that number. What another root needs too stays among the `values`."""
        steps = self._steps.get(root) or self._steps.setdefault(root, self._plan(root))
        for place, run, arguments, spent in steps:
            if values[place] is None:
                values[place] = run(*arguments(values))
            for other in spent:
                values[other] = None
        return values[self._places[self._roots[root]]]

    def _plan(self, root: int) -> list[_Step]:
        others = [x for i, x in enumerate(self._roots) if i != root % len(self._roots)]
        needed = {*self._given, *ancestry(others, self._given)}
        steps = []
        for node in reversed(ancestry([self._roots[root]], self._given)):
            if node.op is None or node in self._given:
                continue
            run, places = node.op.numpy, [self._places[x] for x in node.args]
            if node.op.sees_rows:
                run, places = partial(_along_rows, run), [0, 1, *places]
            taken = (
                itemgetter(*places) if places[1:] else itemgetter(slice(places[0], places[0] + 1))
            )
            spent = [self._places[x] for x in node.args if x.op and x not in needed]
            needed.update(node.args)
            steps.append(_Step(self._places[node], run, taken, spent))
        return steps[::-1]


def _along_rows(run: Callable[..., Any], rows: Rows, first: NDArray, *args: NDArray) -> Any:
    return run(rows, *(_in_shape(x, first.shape) for x in args))


def _in_shape(values: NDArray, shape: Shape) -> NDArray:
    return values if values.shape == shape else np.broadcast_to(values, shape)


def of_options(roots: Sequence[Node], options: Sequence[Node]) -> Callable[..., tuple[Any, ...]]:
    """Return what takes the numbers of the `options`, and gives those of the `roots`."""
    if all(x in options for x in roots):
        places = [options.index(x) for x in roots]
        return lambda *numbers: tuple([numbers[place] for place in places])
    evaluator = Evaluator(roots, options)

    @np.errstate(all="ignore")
    def compute(*numbers: float) -> tuple[Any, ...]:
        values: list[Any] = [np.array([x], np.float64) for x in numbers]
        values += (x if x is None else x[None] for x in evaluator.blanks(np.dtype(np.float64)))
        return tuple([evaluator.compute(i, values).item() for i in range(len(roots))])

    return compute


class _Maths:
    """See `cupyloss._cpu.losses.Maths`. Each program has a subclass."""

    program: Program
    evaluator: Evaluator
    first: NDArray
    inputs: Sequence[NDArray]
    values: list[Any]

    def _numbers(self, numbers: Sequence[float]) -> list[NDArray]:
        return [
            np.array(number, bool if node.type == "bool" else self.first.dtype)
            for node, number in zip(self.program.numbers, numbers, strict=True)
        ]

    def gradient(self, index: int) -> NDArray:
        return _in_shape(self._result(1 + index), self.first.shape)

    def _result(self, root: int) -> NDArray:
        result = self.evaluator.compute(root, self.values)
        for x in self.inputs:
            # Another result may overwrite that input before this one is stored.
            result = x.copy() if result is x else result
        return result


class _Elements(_Maths):
    def __init__(self, *given: Any) -> None:
        count, self.first = len(self.program.gradients), given[0]
        self.inputs = given[:count]
        self.values = [*self.inputs, *self._numbers(given[count:])] if given[count:] else [*given]
        self.values += self.evaluator.blanks(self.first.dtype)

    def value(self) -> NDArray:
        return _in_shape(self._result(0), self.first.shape)

    def hessian(self, positive: bool) -> NDArray:
        hessian = self._result(-1)
        return np.maximum(hessian, 0) if positive else hessian


class _Rows(_Maths):
    def __init__(self, rows: Rows, *given: Any) -> None:
        count, self.first = len(self.program.gradients), given[0]
        self.inputs = inputs = given[:count]
        dtype = self.first.dtype
        labelled = inputs if self.program.leaves.at_label else ()
        self.values = [
            *(rows, *inputs, *self._numbers(given[count:])),
            *(rows.at_label(_in_shape(x, self.first.shape)) for x in labelled),
            *(np.array([x], dtype) for x in (1 / max(rows.length, 1), 1)),
            *self.evaluator.blanks(dtype),
        ]

    def value(self) -> NDArray:
        return _in_shape(self.evaluator.compute(0, self.values), (*self.first.shape[:-1], 1))


def maths_of(program: Program) -> type[_Maths]:
    leaves = program.leaves
    given: list[Node | None] = [*leaves.inputs, *program.numbers]
    if leaves.has_rows:
        given = [None, *given, *leaves.at_label.values(), leaves.per_class, leaves.upstream]
    members = {"program": program, "evaluator": Evaluator(program.results, given)}
    return type("Maths", (_Rows if leaves.has_rows else _Elements,), members)
