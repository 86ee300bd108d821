"""Put labels, targets and indices that are out of range into a problem of the table."""

from math import prod

import numpy as np

from tests.arrays import FLOATS, image
from tests.operators import BINARY, FOCAL
from tests.problems import GETITEM, OnHost, leaves, map_arrays


def copy(array):
    memory, start = image(array)
    return np.ndarray(array.shape, array.dtype, memory, start, array.strides)


def _can_spoil(array):
    """Arrays that stay on the host are left alone, since the host checks them."""
    return isinstance(array, np.ndarray) and array.size and array.dtype.kind in "iu"


def every_third(shape):
    return (np.arange(prod(shape)) % 3 == 0).reshape(shape)


def with_bad_labels(problem):
    """Return the problem with every third label out of range, and which those are; or None."""
    if not _can_spoil(labels := problem.inputs.get("labels")):
        return None
    info, classes = np.iinfo(labels.dtype), problem.first.shape[problem.options.get("axis", -1)]
    classes += problem.operator == "sparse_sigmoid_focal_loss"  # One more label means background.
    candidates = (classes, -1, info.max, info.min, 2**32 + 1)
    values = [v for v in candidates if info.min <= v <= info.max and not 0 <= v < classes]
    bad = every_third(labels.shape)
    labels = copy(labels)
    labels[bad] = np.resize(np.array(values, labels.dtype), bad.sum())
    return problem.but(labels=labels), bad


def with_bad_targets(problem):
    """Return the problem with some targets outside [0, 1], and the samples they reach; or None."""
    targets = problem.inputs.get("targets")
    if problem.operator not in (FOCAL.name, BINARY.name) or not problem.first.size:
        return None
    if not isinstance(targets, np.ndarray) or targets.dtype == bool:
        return None
    values = [255, 2] if targets.dtype.kind == "u" else [-1, 100, 2]
    values += [1.25, -0.25, np.inf] if targets.dtype in FLOATS else []
    # So few that most packs have none, and each place in a pack has its turn.
    bad = (np.arange(targets.size) % 19 == 0).reshape(targets.shape)
    spoiled = copy(targets)
    spoiled[bad] = np.resize(np.array(values, targets.dtype), bad.sum())
    return problem.but(targets=spoiled), np.broadcast_to(spoiled != targets, problem.first.shape)


def with_bad_indices(problem, share=1 / 3):
    """Return the problem with a `share` of one index array out of range, or None.

    With it comes a valid problem that has the same answer: those entries' gradients are 0.
    """
    if problem.operator != GETITEM or not (size := prod(problem.inputs["shape"])):
        return None
    index = problem.inputs["index"]
    wide = [x for x in leaves(index) if _can_spoil(x) and x.itemsize >= 4 and 0 not in x.strides]
    if not wide:
        return None
    array, info = wide[-1], np.iinfo(wide[-1].dtype)
    bad = np.random.default_rng(3).random(array.shape) < share

    def replaced(new):
        return map_arrays(lambda x: new if x is array else x, index, on_host=OnHost)

    # An element belongs to a bad entry if it moves when those go from the first cell to the last.
    cells = np.arange(size).reshape(problem.inputs["shape"])
    ends = (replaced(np.where(bad, end, array.astype(np.int64))) for end in (0, -1))
    first, last = (cells[map_arrays(np.asarray, end)] for end in ends)
    if not (is_dropped := first != last).any():
        return None
    candidates = (size, -size - 1, info.max, info.min, 2**32 + 1, 1 - 2**32)
    values = [v for v in candidates if info.min <= v <= info.max and not -size <= v < size]
    spoiled = copy(array)
    spoiled[bad] = np.resize(np.array(values, array.dtype), bad.sum())
    gradient = np.where(is_dropped, 0, problem.first.astype(float))
    return problem.but(index=replaced(spoiled)), problem.but(grad_output=gradient)
