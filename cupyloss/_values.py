"""Check the labels and targets of a loss on the host, a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from cupyloss._cpu.blocks import NDArray, blocks, first_set, part
from cupyloss._dtypes import all_below
from cupyloss._layout import Shape
from cupyloss._problem import Problem
from cupyloss._spec import LABELS


def check_values(
    problem: Problem, slot: int, values: NDArray, sample_weight: Callable[[], NDArray | None]
) -> bool:
    """Raise for the first bad value that no weight of 0 masks. Return whether all are plain.

    The weights may have to come from the GPU, so they are asked for only if a value is bad.
    """
    name = problem.names[slot]
    if slot != LABELS:
        domain = problem.spec.domains[slot]
        if domain.is_plain(values):
            return True
        if (at := _first(problem, values, domain.is_outside, sample_weight)) is not None:
            raise ValueError(
                f"{name}{list(at) or ''} is {values[at]}, but {name} must be {domain.wanted}"
            )
        return False

    assert problem.axis is not None
    classes = problem.shape[problem.axis]
    if not values.size or all_below(values, classes):
        return True
    is_bad = partial(_is_bad_label, classes, problem.ignore_index)
    if (at := _first(problem, values, is_bad, sample_weight)) is not None:
        label = int(values[at])
        way = f"pass ignore_index={label}, or " if problem.spec.mean_by_weight else ""
        raise IndexError(
            f"{name}{list(at) or ''} is {label}, out of range for {classes} classes: it must be "
            f"in [0, {classes}). To leave such samples out, {way}give them a sample_weight of 0"
        )
    return False


def _is_bad_label(classes: int, ignore_index: int | None, labels: NDArray) -> NDArray:
    is_bad: NDArray = (labels < 0) | (labels >= classes)
    return is_bad if ignore_index is None else is_bad & (labels != ignore_index)


def _first(
    problem: Problem,
    values: NDArray,
    is_bad: Callable[[NDArray], NDArray],
    sample_weight: Callable[[], NDArray | None],
) -> Shape | None:
    """Return the position in `values` of the first bad one that belongs to a sample that counts."""
    shape, weights = problem.loss_shape, None
    spread = values[(None,) * (len(shape) - values.ndim) + (...,)]
    for block in () if problem.masks_all else blocks(shape):
        bad = is_bad(part(spread, block))
        if not bad.any():
            continue
        if weights is None:
            given = sample_weight()
            weights = np.broadcast_to(1 if given is None else given, shape)
        bad = bad & (part(weights, block) != 0)
        if bad.any():
            position = first_set(bad, block)[len(shape) - values.ndim :]
            return tuple(0 if n == 1 else i for i, n in zip(position, values.shape, strict=True))
    return None
