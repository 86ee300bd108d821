"""What the suites of asv share.

asv starts a process for each figure, and a GPU context takes seconds to make. So `setup_cache`
measures all figures of a class once, and the benchmarks look theirs up. asv tells caches apart by
the place of that method in the source, so each class must have one of its own. A suite derives from
`series.Microseconds` without importing that name, or asv would take the base for a benchmark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any, TypeVar

from asv_bench.devices import has_gpu

Measured = dict[tuple[str, ...], Any]
F = TypeVar("F", bound=Callable[..., Any])


def unit(name: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        vars(function)["unit"] = name
        return function

    return decorate


def installed(*modules: str) -> bool:
    """An earlier commit of cupyloss may lack a module too."""
    try:
        return all(map(find_spec, modules))
    except ImportError:
        return False


def on_gpu(*modules: str) -> bool:
    return has_gpu() and installed(*modules)


def by_column(rows: Iterable[tuple[str, Mapping[str, Any]]]) -> Measured:
    return {(job, column): x for job, row in rows for column, x in row.items()}


class Looked:
    """Where nothing could be measured, each row is skipped. Otherwise a missing one fails."""

    timeout = 900

    def setup(self, measured: Measured, *key: str) -> None:
        if not measured:
            raise NotImplementedError("needs a GPU or a package that is missing")
        self.figure = measured[key]


class Microseconds(Looked):
    @unit("seconds")
    def track_time(self, *_: Any) -> float:
        return self.figure / 1e6


class TimeAndMemory(Looked):
    """A figure is a pair of milliseconds and megabytes."""

    @unit("seconds")
    def track_time(self, *_: Any) -> float:
        return self.figure[0] / 1e3

    @unit("bytes")
    def track_peak_memory(self, *_: Any) -> float:
        return self.figure[1] * 1e6
