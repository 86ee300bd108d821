"""Measure the error over the whole range of logits. As a script, print the table for the docs.

python -m tests.accuracy [numpy | emulator | gpu]
"""

import sys
from functools import cache
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np

from tests import oracles
from tests.arrays import F32, F64, FLOATS
from tests.backends import BACKENDS, GpuBackend
from tests.checks import half_ulp, norm
from tests.operators import BINARY, CROSS_ENTROPY, FOCAL, MULTI_MARGIN, TRIPLET
from tests.problems import FUSED, Problem

GAMMAS = (2.0, 0.0, 0.5, 5.0, None)
"""None stands for binary cross-entropy, which is the focal loss at gamma 0 by another kernel."""
ORDINARY = 20
ROW_LOSSES = (CROSS_ENTROPY, MULTI_MARGIN, TRIPLET)


class Error(NamedTuple):
    """Relative errors. For a 16-bit result, what is left after allowing for one rounding."""

    normwise: float
    """Over logits up to `ORDINARY` in size: the losses of larger ones would drown every error."""
    worst: float
    """Of any element whose true value is a normal number."""


def _error(actual, expected, ordinary=True):
    dtype = actual.dtype
    info = ml_dtypes.finfo(dtype)
    # A relative error near the ends of the range can cross them.
    inside = np.abs(expected) < 0.999 * float(info.max)
    actual, expected = actual[inside].astype(F64), expected[inside]
    ordinary = np.broadcast_to(ordinary, inside.shape)[inside]
    errors = np.abs(actual - expected)
    if dtype.itemsize == 2:
        errors = np.maximum(errors - half_ulp(expected, dtype), 0)
    normal = np.abs(expected) > 1.001 * float(info.smallest_normal)
    worst = np.max(errors[normal] / np.abs(expected[normal]))
    return Error(norm(errors[ordinary]) / norm(expected[ordinary]), worst)


def _logits(dtype):
    """Every 16-bit number; for wider types a grid, densest where the sigmoid is not yet flat."""
    if dtype.itemsize == 2:
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        return every[np.isfinite(every.astype(F32))]
    count, flat = (20_000, 110) if dtype == F32 else (40, 760)
    sizes = [
        np.linspace(0, 20, count),
        np.linspace(20, flat, count),
        np.geomspace(1e-30, 1e30, count),
    ]
    return np.concatenate([*sizes, *(-part for part in sizes)]).astype(dtype)


@cache
def _truth(dtype, gamma):
    """The loss and gradient for a target of 1."""
    logits = _logits(dtype)
    if dtype == F64:

        def formula(x):
            return mpmath.log1p(mpmath.exp(-x)) / (1 + mpmath.exp(x)) ** gamma

        return oracles.exact(formula, logits)
    # Past 300 all is 0 or a straight line, and autograd would meet 0 times infinity.
    near = np.clip(logits.astype(F64), -300, 300)
    inputs = {"logits": near, "targets": np.ones_like(near)}
    truth = oracles.loss_reference(Problem(FOCAL.name, inputs, {"alpha": None, "gamma": gamma}))
    return np.where(near == -300, -logits.astype(F64), truth["value"]), truth["logits"]


def elementwise_errors(backend, dtype, gamma, target_dtype=None):
    """Return the errors of the loss and of the gradient, with targets of 0 and 1."""
    logits = _logits(dtype)
    value, gradient = _truth(dtype, gamma or 0.0)
    # The loss of -x for a target of 0 is that of x for a target of 1.
    targets = np.repeat([1, 0], logits.size).astype(target_dtype or dtype)
    inputs = {"logits": np.concatenate([logits, -logits]), "targets": targets}
    if gamma is None:
        problem = Problem(BINARY.name, inputs, {"reduction": "none"})
    else:
        problem = Problem(FOCAL.name, inputs, {"alpha": None, "gamma": gamma})
    results = problem.results(backend, FUSED)
    expected = np.tile(value, 2), np.concatenate([gradient, -gradient])
    ordinary = np.abs(inputs["logits"].astype(F64)) <= ORDINARY
    return tuple(_error(*pair, ordinary) for pair in zip(results, expected, strict=True))


def row_errors(backend, dtype, loss):
    """Return the largest norm-wise errors of the loss and of the gradient, over input scales."""
    errors = []
    for length in (24, 2048):
        for scale in (0.01, 0.3, 3, 30):
            problem = loss.draw((64, length), F64, reduction="none")
            scaled = {name: (scale * problem.inputs[name]).astype(dtype) for name in loss.gradients}
            problem = problem.but(**scaled)
            truth = oracles.loss_reference(problem)
            results = problem.results(backend, FUSED)[:2]
            errors.append(
                [_error(*pair).normwise for pair in zip(results, truth.values(), strict=False)]
            )
    return tuple(np.max(errors, axis=0))


def table(backend):
    yield "| loss | dtype | value | gradient | worst value | worst gradient |"
    yield "|---|---|---|---|---|---|"
    for gamma in GAMMAS:
        name = "binary cross-entropy" if gamma is None else f"focal, gamma {gamma:g}"
        for dtype in FLOATS:
            value, gradient = elementwise_errors(backend, dtype, gamma)
            yield _row(name, dtype, value.normwise, gradient.normwise, value.worst, gradient.worst)
    for name, loss in zip(("cross-entropy", "multi-margin", "triplet"), ROW_LOSSES, strict=True):
        for dtype in FLOATS:
            yield _row(name, dtype, *row_errors(backend, dtype, loss)) + " | |"


def _row(name, dtype, *errors):
    return f"| {name} | {dtype} | {' | '.join(f'{e:.1e}' if e else '0' for e in errors)} |"


def main(name="gpu"):
    backend = GpuBackend() if name == "gpu" else BACKENDS[name]()
    runtime = getattr(backend, "runtime", None)
    where = runtime.device(runtime.current_device()).name if runtime else "NumPy"
    print(
        f"Relative errors on {where}: norm-wise (elementwise losses: for logits within "
        f"{ORDINARY} of 0),\nthen of the worst element that is a normal number, over all logits. "
        f"For 16-bit results\nthey are what is left after allowing for one rounding.\n"
    )
    for line in table(backend):
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
