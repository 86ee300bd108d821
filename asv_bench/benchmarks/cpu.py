"""The NumPy path, which runs anywhere."""

from __future__ import annotations

from functools import partial
from timeit import repeat
from typing import Any

import numpy as np

import cupyloss as cl
from asv_bench import operators
from asv_bench.cases import Case
from asv_bench.devices import get_device
from asv_bench.inputs import make_inputs
from asv_bench.peers.ours import bind
from asv_bench.series import Looked, Measured, installed, unit
from asv_bench.timing import Call

_CPU = get_device("cpu")


def _warm_call(case: Case | None) -> Call:
    """The first call of a process plans, and primes the allocator with a block of 16 MB."""
    if case is None or case.function not in operators.exported():
        raise NotImplementedError("no such call at this commit")
    call = bind(case, make_inputs(case, _CPU)[0])
    call()
    return call


class _Timed:
    # The suite has many rows, and these keep each one under a second.
    repeat = (5, 10, 0.25)
    warmup_time = 0.02
    call: Call

    def time_call(self, *_: str) -> None:
        self.call()


class Operators(_Timed):
    params = (tuple(operators.SHORT_NAMES), ("small", "medium"), ("fwd", "both"))
    param_names = ("operator", "size", "pass")

    def setup(self, function: str, size: str, pass_: str) -> None:
        self.call = _warm_call(operators.case_of(function, size, "f32", pass_))


class Memory:
    params = (tuple(operators.SHORT_NAMES),)
    param_names = ("operator",)

    def setup(self, function: str) -> None:
        self.case = operators.case_of(function, "medium", "f32", "both")
        self.call = _warm_call(self.case)

    @unit("bytes")
    def track_peak_extra_memory(self, _: str) -> int:
        return _CPU.peak_bytes(self.call) - self.case.output_bytes


class Layouts(_Timed):
    params = (("focal", "ce", "margin", "triplet"), ("f16", "f32"), ("t", "s"))
    param_names = ("operator", "dtype", "layout")

    def setup(self, op: str, dtype: str, layout: str) -> None:
        self.call = _warm_call(Case.parse(f"{op} 500x1000 {dtype} {layout} mean both"))


class Getitem(_Timed):
    params = (("1000", "1000x4", "1000x128"), ("f16", "f32"), ("c", "zipf"))
    param_names = ("shape", "dtype", "layout")

    def setup(self, shape: str, dtype: str, layout: str) -> None:
        self.call = _warm_call(Case.parse(f"getitem {shape} {dtype} {layout} 4000 bwd"))


class AddAt:
    params = ((20_000, 2_000_000), (100_000, 10_000_000))
    param_names = ("entries", "cells")

    @unit("times NumPy's")
    def track_time_against_numpy(self, entries: int, cells: int) -> float:
        """Each call has indices of its own, whose cells are in no cache yet."""
        rng, table = np.random.default_rng(0), np.ones(cells, np.float32)
        values = rng.random(entries, np.float32)

        def least(add: Any) -> float:
            indices = iter(rng.integers(0, cells, (5, entries)))
            return min(repeat(lambda: add(next(indices)), number=1, repeat=5))

        ours = partial(cl.getitem_backward, values, cells, out=table, accumulate=True)
        return least(ours) / least(lambda index: np.add.at(table, index, values))


class Boosting(Looked):
    params = (("logistic", "softmax", "Huber"), ("XGB", "LGBM"))
    param_names = ("job", "library")

    def setup_cache(self) -> Measured:
        if not installed("xgboost", "lightgbm", "sklearn", "cupyloss.boosting"):
            return {}
        from asv_bench import boosting

        rounds = boosting.measure(self.params[0], rows=30_000, rounds=8, repeats=1)
        return {(job, library): ours / own for job, library, own, ours in rounds}

    @unit("times the library's")
    def track_round_against_built_in(self, *_: Any) -> float:
        return self.figure


def timeraw_import() -> tuple[str, str]:
    return "import cupyloss", "import numpy"


timeraw_import.repeat = 3  # type: ignore[attr-defined]
