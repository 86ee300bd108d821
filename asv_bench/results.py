"""One measurement, and the CSV files that hold them."""

from __future__ import annotations

import contextlib
import csv
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from asv_bench.cases import LARGE_US, Case

OURS = "cupyloss"


@dataclass
class Row:
    """What one implementation did on one case. NaN stands for not measured."""

    case: str
    peer: str = OURS
    run: str = ""
    """The command that measured it. Times are compared only within one run."""
    device: str = ""
    floor_us: float = math.nan
    gpu_us: float = math.nan
    call_us: float = math.nan
    difference: float = math.nan
    """Norm-wise, from the results of cupyloss."""
    extra_bytes: float = math.nan
    """Peak memory beyond the inputs and the results."""
    cold_s: float = math.nan
    cached_s: float = math.nan
    recompiles: float = math.nan
    kernels: str = ""
    error: str = ""

    @property
    def parsed(self) -> Case:
        return Case.parse(self.case)

    @property
    def share(self) -> float:
        """The share of floor speed reached."""
        return self.floor_us / self.gpu_us

    @property
    def is_large(self) -> bool:
        return self.floor_us >= LARGE_US


@contextlib.contextmanager
def csv_writer(path: str | Path | None) -> Iterator[Callable[[Row], None]]:
    """Yield a function that writes a row at once, so that an interrupted run keeps its results."""
    if path is None:
        yield lambda row: None
        return
    with open(path, "w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in fields(Row))
        yield lambda row: writer.writerow(map(_cell, asdict(row).values()))


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:.5g}"


def read_rows(paths: Iterable[str | Path]) -> list[Row]:
    """Read CSV files. A later measurement replaces an earlier one of the same thing."""
    numeric = {field.name for field in fields(Row) if field.type == "float"}
    rows = {}
    for path in paths:
        with open(path, newline="") as file:
            for record in csv.DictReader(file):
                row = Row(
                    **{k: float(v or "nan") if k in numeric else v for k, v in record.items()}
                )
                rows[row.run, row.device, row.case, row.peer] = row
    return list(rows.values())


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
