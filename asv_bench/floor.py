"""Cupyloss alone, against the memory floor. For tuning, call `warm` and `measure` directly::

changes = [{"block_threads": n} for n in (128, 256)]
warm(cases, changes)
for change in changes:
    retune(change)
    measure(cases)
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from asv_bench.cases import YARDSTICK, Case, as_case
from asv_bench.devices import Gpu, get_device
from asv_bench.measure import kernel_timer, run_once, time_jobs
from asv_bench.results import OURS, Row, csv_writer
from asv_bench.timing import EVENTS, Effort
from asv_bench.workers import Worker, WorkerError, close_all, default_jobs, share_out

_TIMEOUT = 40


def warm(
    cases: Iterable[Case | str],
    changes: Sequence[Mapping[str, object]] = ({},),
    *,
    jobs: int | None = None,
    kind: str = "gpu",
) -> dict[Case, str]:
    """Fill CuPy's disk cache from a pool of processes, and return the errors of failing cases.

    Each case runs once with each of the `changes` to the tuning table.
    """
    tasks = [(as_case(case), change) for case in cases for change in changes]
    # Neighbours tend to share kernels, and would all compile them at the same moment.
    random.Random(0).shuffle(tasks)

    def attempt(worker: Worker, task: tuple[Case, Mapping[str, object]]) -> str:
        try:
            worker.call(_run_retuned, *task, kind, timeout=_TIMEOUT)
        except WorkerError as error:
            return str(error)
        return ""

    # A process costs about as much to start as a few kernels do to compile.
    workers = [Worker() for _ in range(jobs or min(default_jobs(), len(tasks) // 3 + 1))]
    try:
        errors = share_out(workers, attempt, tasks)
        # Meanwhile, load the profiler here.
        if isinstance(device := get_device(kind), Gpu):
            kernel_timer(device)
        return {case: error for (case, _), error in zip(tasks, errors, strict=True) if error}
    finally:
        close_all(workers)


def retune(change: Mapping[str, object]) -> None:
    """Change some fields of this GPU's tuning table, and forget what was planned before."""
    if change:
        # Imported late, so that asv can time commits that are laid out otherwise.
        from cupyloss._call.cache import forget
        from cupyloss._gpu.runtime import require_gpu

        runtime = require_gpu()
        device = runtime.describe(runtime.current_device())
        runtime.devices[runtime.current_device()] = replace(
            device, tuning=replace(device.tuning, **change)
        )
        forget()


def _run_retuned(case: Case, change: Mapping[str, object], kind: str) -> None:
    retune(change)
    run_once(case, OURS, kind)


def measure(
    cases: Iterable[Case | str],
    *,
    csv: str | Path | None = None,
    failed: dict[Case, str] | None = None,
    effort: Effort | None = None,
    kind: str = "gpu",
    quiet: bool = False,
) -> list[Row]:
    """Time `cases` in this process, except those that `failed`, and print a line for each."""
    failed = failed or {}
    jobs = [(case, OURS) for case in map(as_case, cases) if case not in failed]
    rows = []
    with csv_writer(csv) as write:
        errors = [Row(str(case), error=error) for case, error in failed.items()]
        for source in (errors, time_jobs(jobs, kind, effort or Effort())):
            for row in source:
                row.run, row.device = "floor", get_device(kind).name
                rows.append(row)
                write(row)
                if not quiet:
                    print(line(row), flush=True)
    return rows


def line(row: Row) -> str:
    if row.error:
        return f"{row.case}: FAILED {row.error[:160]}"
    kernels = f" [{row.kernels}]" if ";" in row.kernels or EVENTS in row.kernels else ""
    return f"{row.case:<40} {row.gpu_us:7.1f} {row.share:4.0%} {row.call_us:6.1f}{kernels}"


def summary(rows: Sequence[Row], worst: int = 3) -> str:
    """Return the geometric mean and the worst of the large cases, and the small ones' call time."""
    timed = [row for row in rows if not row.error]
    lines = []
    large = [row for row in timed if row.is_large and not math.isnan(row.gpu_us)]
    groups = {"losses": [row for row in large if row.parsed.is_loss]}
    for row in large:
        groups.setdefault(row.parsed.op, []).append(row)
    for name, group in groups.items():
        if group:
            mean = statistics.geometric_mean(row.share for row in group)
            lowest = sorted(group, key=lambda row: row.share)[: 1 if name == "losses" else worst]
            listed = ", ".join(f"{row.share:.0%} {row.case}" for row in lowest)
            lines.append(f"{name}: {len(group)} large, {mean:.0%} of floor speed; worst {listed}")
    if small := [row for row in timed if not row.is_large and row.parsed.op != YARDSTICK]:
        mean = statistics.geometric_mean(row.call_us for row in small)
        lines.append(f"{len(small)} small, {mean:.1f} us a call")
    if len(timed) < len(rows):
        lines.append(f"{len(rows) - len(timed)} FAILED")
    return "\n".join(lines)
