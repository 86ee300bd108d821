"""What one launch of a row loss may leave in the workspace for the next."""

from __future__ import annotations

from math import prod

from cupyloss._core.layout import round_up
from cupyloss._core.operands import Direction
from cupyloss._core.problem import Problem
from cupyloss._core.slots import LABELS

MAX_RECORDS = 24576
"""Of the sums of split rows."""
MIN_PART_COLUMNS = 64
_INTERLEAVED = 32
"""As in ``kernels_src/rows/records.hip``."""


def most_parts(problem: Problem) -> int:
    """Into how many parts a row may be split."""
    by_records = MAX_RECORDS // max(prod(problem.loss_shape), 1)
    return max(min(by_records, problem.length // MIN_PART_COLUMNS), 1)


def sum_bytes(problem: Problem) -> int:
    first = problem.functor.first_sweep
    return max(problem.functor.sums, first.sums if first else 0) * problem.real.itemsize


def sums_bytes(problem: Problem, parts: int) -> int:
    return prod(problem.loss_shape) * parts * sum_bytes(problem)


def state_bytes(problem: Problem) -> int:
    """A row's slopes, the outputs in its label's column, and the label."""
    outputs = len(problem.spec.streams) + 1 if LABELS in problem.layouts else 0
    return round_up((problem.functor.slopes + outputs) * problem.real.itemsize, 8) + 8


def states_bytes(problem: Problem) -> int:
    return round_up(prod(problem.loss_shape), _INTERLEAVED) * state_bytes(problem)


def priors_bytes(problem: Problem) -> int:
    first, rows = problem.functor.first_sweep, round_up(prod(problem.loss_shape), _INTERLEAVED)
    return rows * first.slopes * problem.real.itemsize if first else 0


def has_room_for_states(problem: Problem) -> bool:
    """Whether rows are long enough for a state each to be of use, and few or slow in memory."""

    def is_slow(slot: int) -> bool:
        steps = [*map(abs, problem.strides(slot))]
        return any(0 < step < steps[problem.axis or 0] for step in steps)

    is_few = prod(problem.loss_shape) <= MAX_RECORDS
    is_long = problem.length >= 2 * MIN_PART_COLUMNS
    return is_long and (is_few or any(map(is_slow, problem.spec.slots_with(Direction.PREDICTION))))
