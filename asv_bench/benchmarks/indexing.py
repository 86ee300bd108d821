"""The gradient of indexing beside its peers: sparse on a GPU, and `numpy.add.at` on the CPU."""

from __future__ import annotations

from functools import partial
from timeit import repeat
from typing import Any

import numpy as np

import cupyloss as cl
from asv_bench.benchmarks.pytorch import Measured, _can_run, _Looked


class Sparse(_Looked):
    params = (
        ("16,000 words of 1 M x 64", "100,000 words of 2 M x 128", "1 M items of 5 M x 64"),
        ("on arrays", "PyTorch's operators", "backward pass", "PyTorch's backward pass"),
    )
    param_names = ("job", "call")

    def setup_cache(self) -> Measured:
        if not _can_run():
            return {}
        from asv_bench import sparse

        return {(job, call): us for job, row in sparse.measure() for call, us in row.items()}

    def track_time(self, *_: Any) -> float:
        return self.figure / 1e6

    track_time.unit = "seconds"  # type: ignore[attr-defined]


def track_time_against_add_at(entries: int, cells: int) -> float:
    """Each call has indices of its own, whose cells are in no cache yet."""
    rng, table = np.random.default_rng(0), np.ones(cells, np.float32)
    values = rng.random(entries, np.float32)

    def least(add: Any) -> float:
        indices = iter(rng.integers(0, cells, (5, entries)))
        return min(repeat(lambda: add(next(indices)), number=1, repeat=5))

    ours = partial(cl.getitem_backward, values, cells, out=table, accumulate=True)
    return least(ours) / least(lambda index: np.add.at(table, index, values))


vars(track_time_against_add_at).update(
    params=((20_000, 2_000_000), (100_000, 10_000_000)),
    param_names=("entries", "cells"),
    unit="times NumPy's",
)
