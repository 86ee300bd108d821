"""Cupyloss on the GPU. Without one, every row is skipped.

asv starts a process for each figure, and a GPU context takes seconds to make. So `setup_cache`
measures every case once, and the benchmarks look their figures up.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import asdict
from typing import Any

from asv_bench import floor, suites
from asv_bench.cases import Case
from asv_bench.devices import has_gpu
from asv_bench.timing import THOROUGH

Measured = dict[str, dict[str, Any]]

_DTYPES = ("bf16", "f32")
_PASSES = ("fwd", "bwd", "both")


def _unit(name: str) -> Any:
    def decorate(method: Any) -> Any:
        method.unit = name
        return method

    return decorate


class _Operator:
    op: str
    params: tuple[tuple[str, ...], ...]
    param_names = ("shape", "dtype", "layout", "pass")

    @classmethod
    def case(cls, shape: str, dtype: str, layout: str, pass_: str) -> Case:
        return Case.parse(f"{cls.op} {shape} {dtype} {layout} mean {pass_}")

    def setup_cache(self) -> Measured:
        if not has_gpu():
            return {}
        cases = [
            operator.case(*values)
            for operator in _Operator.__subclasses__()
            for values in itertools.product(*operator.params)
        ]
        rows = floor.measure(cases, failed=floor.warm(cases), effort=THOROUGH, quiet=True)
        return {row.case: asdict(row) for row in rows}

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def setup(self, measured: Measured, *values: str) -> None:
        if not measured:
            raise NotImplementedError("no GPU")
        self.row = measured[str(self.case(*values))]
        if self.row["error"]:
            raise RuntimeError(self.row["error"])

    @_unit("seconds")
    def track_gpu_time(self, *_: Any) -> float:
        return self.row["gpu_us"] / 1e6

    @_unit("seconds")
    def track_call_time(self, *_: Any) -> float:
        return self.row["call_us"] / 1e6

    @_unit("times the floor")
    def track_inverse_share_of_floor_speed(self, *_: Any) -> float:
        """Inverted, because asv takes any rise for a regression: 1.25 is 80% of floor speed."""
        return self.row["gpu_us"] / self.row["floor_us"] if self.row["floor_us"] > 1 else math.nan

    @_unit("bytes")
    def track_peak_extra_memory(self, *_: Any) -> float:
        return self.row["extra_bytes"]


class Focal(_Operator):
    op = "focal"
    params = (("25x300", "25x1000x1000"), _DTYPES, ("c", "m"), _PASSES)


class BinaryCrossEntropy(_Operator):
    op = "bce"
    params = (("25x1000x1000",), _DTYPES, ("c", "m"), _PASSES)


class CrossEntropy(_Operator):
    op = "ce"
    params = (("237x80", "4000000x10", "2048x50257", "256x262144"), _DTYPES, ("c", "t"), _PASSES)


class MultiMargin(_Operator):
    op = "margin"
    params = (("1974532x24", "65536x1000"), _DTYPES, ("c", "t"), _PASSES)


class Triplet(_Operator):
    op = "triplet"
    params = (("837x80", "65536x512"), _DTYPES, ("c", "m"), _PASSES)


class Jobs(_Operator):
    params = (tuple(map(str, suites.select(("jobs", "elementwise", "catalogue")))),)
    param_names = ("case",)

    @classmethod
    def case(cls, name: str, *_: str) -> Case:
        return Case.parse(name)


class Getitem(_Operator):
    params = (("149x128", "1000000x4", "1000000x64", "50257x768"), _DTYPES, ("c", "zipf", "t"))
    param_names = ("shape", "dtype", "layout")

    @classmethod
    def case(cls, shape: str, dtype: str, layout: str, pass_: str = "bwd") -> Case:
        indices = 2 * int(shape.partition("x")[0])
        return Case.parse(f"getitem {shape} {dtype} {layout} {indices} {pass_}")
