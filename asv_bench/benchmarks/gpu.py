"""Cupyloss on CuPy arrays. Without a GPU, every row is skipped."""

from __future__ import annotations

import itertools
from typing import Any

from asv_bench import floor, operators, suites
from asv_bench.cases import Case
from asv_bench.devices import has_gpu
from asv_bench.results import Row
from asv_bench.series import unit
from asv_bench.timing import THOROUGH

_DTYPES = ("bf16", "f32")
_PASSES = ("fwd", "bwd", "both")


class _Operator:
    """All its subclasses share one cache."""

    op: str
    params: tuple[tuple[str, ...], ...]
    param_names = ("shape", "dtype", "layout", "pass")
    timeout = 900

    @classmethod
    def case(cls, shape: str, dtype: str, layout: str, pass_: str) -> Case | None:
        return Case.parse(f"{cls.op} {shape} {dtype} {layout} mean {pass_}")

    def setup_cache(self) -> dict[str, Row]:
        if not has_gpu():
            return {}
        exported = operators.exported()
        cases = [case for case in all_cases() if case.function in exported]
        rows = floor.measure(cases, failed=floor.warm(cases), effort=THOROUGH, quiet=True)
        return {row.case: row for row in rows}

    def setup(self, measured: dict[str, Row], *values: str) -> None:
        if (name := str(self.case(*values))) not in measured:
            raise NotImplementedError("no GPU, or no such call at this commit")
        self.row = measured[name]
        if self.row.error:
            raise RuntimeError(self.row.error)


class _GpuTime(_Operator):
    @unit("seconds")
    def track_gpu_time(self, *_: Any) -> float:
        return self.row.gpu_us / 1e6


class _CallTime(_Operator):
    @unit("seconds")
    def track_call_time(self, *_: Any) -> float:
        return self.row.call_us / 1e6


def all_cases() -> list[Case]:
    suite = {*_GpuTime.__subclasses__(), *_CallTime.__subclasses__()}
    cases = (x.case(*values) for x in suite for values in itertools.product(*x.params))
    return sorted(set(filter(None, cases)), key=str)


class SmallOperators(_CallTime):
    params = (tuple(operators.SHORT_NAMES), ("fwd", "both"))
    param_names = ("operator", "pass")

    @classmethod
    def case(cls, function: str, pass_: str) -> Case | None:
        return operators.case_of(function, "small", "f32", pass_)


class LargeOperators(_GpuTime):
    params = (tuple(operators.SHORT_NAMES), _DTYPES)
    param_names = ("operator", "dtype")

    @classmethod
    def case(cls, function: str, dtype: str) -> Case | None:
        return operators.case_of(function, "large", dtype, "both")

    @unit("times the floor")
    def track_time_over_floor(self, *_: Any) -> float:
        """1.25 is 80% of floor speed. A share would not do: asv takes any rise for a regression."""
        return self.row.gpu_us / self.row.floor_us

    @unit("bytes")
    def track_peak_extra_memory(self, *_: Any) -> float:
        return self.row.extra_bytes


class Focal(_GpuTime):
    op = "focal"
    params = (("25x300", "25x1000x1000"), _DTYPES, ("c", "m"), _PASSES)


class BinaryCrossEntropy(_GpuTime):
    op = "bce"
    params = (("25x1000x1000",), _DTYPES, ("c", "m"), _PASSES)


class CrossEntropy(_GpuTime):
    op = "ce"
    params = (("237x80", "4000000x10", "2048x50257", "256x262144"), _DTYPES, ("c", "t"), _PASSES)


class MultiMargin(_GpuTime):
    op = "margin"
    params = (("1974532x24", "65536x1000"), _DTYPES, ("c", "t"), _PASSES)


class Triplet(_GpuTime):
    op = "triplet"
    params = (("837x80", "65536x512"), _DTYPES, ("c", "m"), _PASSES)


class Jobs(_GpuTime, _CallTime):
    params = (tuple(map(str, suites.select(("jobs", "catalogue")))),)
    param_names = ("case",)

    @classmethod
    def case(cls, name: str, *_: str) -> Case:
        return Case.parse(name)


class Getitem(_GpuTime, _CallTime):
    params = (("149x128", "1000000x4", "1000000x64", "50257x768"), _DTYPES, ("c", "zipf", "t"))
    param_names = ("shape", "dtype", "layout")

    @classmethod
    def case(cls, shape: str, dtype: str, layout: str, pass_: str = "bwd") -> Case:
        indices = 2 * int(shape.partition("x")[0])
        return Case.parse(f"getitem {shape} {dtype} {layout} {indices} {pass_}")
