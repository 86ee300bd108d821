"""Whether two implementations compute the same thing, judged on a sample of each result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from asv_bench.cases import Case
from asv_bench.devices import get_device
from asv_bench.inputs import make_inputs
from asv_bench.peers import get_peer

Samples = list[np.ndarray]

_SAMPLE_SIZE = 4096
# Loose enough for peers that round every step to the input's dtype, or land on the other side of
# a hinge. A wrong formula is off by far more.
TOLERANCE = {"f64": 1e-9, "f32": 1e-3, "f16": 5e-2, "bf16": 1e-1}


def sample_results(case: Case, peer: str, kind: str) -> Samples:
    """Run a job once, which compiles it, and return the same elements in every process."""
    device, implementation = get_device(kind), get_peer(peer, kind)
    try:
        result = implementation.bind(case, make_inputs(case, device)[0])()
        implementation.wait(result)
        arrays = map(implementation.export, _flatten(result))
        return [device.take(a, _positions(math.prod(a.shape))).astype(np.float64) for a in arrays]
    finally:
        result = arrays = None
        implementation.release()


def difference(theirs: Samples, ours: Samples) -> float:
    """Return the largest norm-wise difference of any result, or infinity in place of NaN."""
    if [a.shape for a in theirs] != [b.shape for b in ours]:
        return math.inf
    with np.errstate(all="ignore"):
        errors = [
            np.linalg.norm(a - b) / max(np.linalg.norm(b), np.finfo(float).tiny)
            for a, b in zip(theirs, ours, strict=True)
        ]
    return float(np.nan_to_num(np.max(errors), nan=math.inf, posinf=math.inf))


def _positions(size: int) -> np.ndarray:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=_SAMPLE_SIZE)


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, tuple):
        for item in result:
            yield from _flatten(item)
    else:
        yield result
