"""Put labels and indices that are out of range into a problem of the table."""

from math import prod

import numpy as np

from tests.arrays import image
from tests.problems import GETITEM, OnHost, leaves, map_arrays


def _copy(array):
    memory, start = image(array)
    return np.ndarray(array.shape, array.dtype, memory, start, array.strides)


def _can_spoil(array):
    """Arrays that stay on the host are left alone, since the host may check them."""
    return isinstance(array, np.ndarray) and array.size and array.dtype.kind in "iu"


def with_bad_labels(problem):
    """Return the problem with every third label out of range, and which those are; or None."""
    if not _can_spoil(labels := problem.inputs.get("labels")):
        return None
    info, classes = np.iinfo(labels.dtype), problem.first.shape[problem.options.get("axis", -1)]
    candidates = (classes, -1, info.max, info.min, 2**32 + 1)
    values = [v for v in candidates if info.min <= v <= info.max and not 0 <= v < classes]
    bad = (np.arange(labels.size) % 3 == 0).reshape(labels.shape)
    labels = _copy(labels)
    labels[bad] = np.resize(np.array(values, labels.dtype), bad.sum())
    return problem.but(labels=labels), bad


def with_bad_indices(problem):
    """Return the problem with its indices whole turns of their axes away, or None."""
    if problem.operator != GETITEM or not (turn := prod(problem.inputs["shape"])):
        return None

    def is_wide(array):
        return _can_spoil(array) and array.itemsize >= 4

    def spoil(array):
        if not is_wide(array):
            return array
        far = np.iinfo(array.dtype).max // 2 // turn * turn
        steps = [2 * turn, far] + [-2 * turn, -far] * (array.dtype.kind == "i")
        array = _copy(array)
        array += np.resize(np.array(steps, array.dtype), array.shape)
        return array

    index = problem.inputs["index"]
    if not any(map(is_wide, leaves(index))):
        return None
    return problem.but(index=map_arrays(spoil, index, on_host=OnHost))
