"""Cupyloss beside its peers.

Peers take far longer to compile than to time. So a pool of processes first compiles and checks
every job, side by side; then each process in turn times the jobs that it holds, while the others
are idle.
"""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from asv_bench.agreement import Samples, difference, sample_results
from asv_bench.cases import Case
from asv_bench.devices import Gpu, get_device
from asv_bench.measure import Job, kernel_timer, time_jobs
from asv_bench.peers import PEERS, get_peer, is_installed, library
from asv_bench.results import OURS, Row, csv_writer
from asv_bench.timing import THOROUGH, Effort
from asv_bench.workers import Worker, WorkerError, close_all, default_jobs, share_out

_ENVIRONMENT = {
    # The pool is parallel already, and shares one card.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_COMPILATION_CACHE_DIR": str(Path.home() / ".cache" / "cupyloss-bench" / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
_COMPILE_TIMEOUT = 90


class Prepared(NamedTuple):
    job: Job
    worker: Worker
    samples: Samples
    error: str = ""


def compare(
    cases: Sequence[Case],
    libraries: Iterable[str],
    *,
    run: str = "compare",
    csv: str | Path | None = None,
    kind: str = "gpu",
    effort: Effort = THOROUGH,
    processes: int | None = None,
    compile_seconds: float = math.inf,
) -> list[Row]:
    """Time cupyloss and those of `libraries` that are installed.

    A job that fails, or has not started compiling after `compile_seconds`, gets an error.
    """
    wanted = {OURS, *libraries}
    peers = [peer for peer in PEERS if library(peer) in wanted and is_installed(peer)]
    jobs = [(case, peer) for peer in peers for case in cases if PEERS[peer].supports(case)]
    pools = _start_pools(jobs, processes or default_jobs())
    rows = []
    try:
        prepared = _prepare(pools, kind, time.monotonic() + compile_seconds)
        samples = {(str(p.job[0]), p.job[1]): p.samples for p in prepared if not p.error}
        with csv_writer(csv) as write:
            for row in _progress(_time(prepared, kind, effort), "timing", len(jobs)):
                row.run = run
                if row.peer != OURS and not row.error and (row.case, OURS) in samples:
                    row.difference = difference(
                        samples[row.case, row.peer], samples[row.case, OURS]
                    )
                write(row)
                rows.append(row)
    finally:
        close_all([worker for workers, _ in pools for worker in workers])
    return rows


def _start_pools(jobs: list[Job], processes: int) -> list[tuple[list[Worker], list[Job]]]:
    """JAX and Liger are slow to import, so only a few processes do it."""
    groups = defaultdict(list)
    for job in jobs:
        groups[library(job[1]) if library(job[1]) in ("jax", "liger") else "rest"].append(job)
    sizes = {"jax": max(1, processes // 4), "liger": 1}
    sizes["rest"] = max(1, processes - sum(sizes.get(name, 0) for name in groups))
    environment = {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
    return [
        ([Worker(environment) for _ in range(min(sizes[name], len(group)))], group)
        for name, group in groups.items()
    ]


def _prepare(
    pools: list[tuple[list[Worker], list[Job]]], kind: str, deadline: float
) -> list[Prepared]:
    def attempt(worker: Worker, job: Job) -> Prepared:
        if time.monotonic() > deadline:
            return Prepared(job, worker, [], "skipped: out of time for compiling")
        try:
            return Prepared(job, worker, worker.call(_compile, job, kind, timeout=_COMPILE_TIMEOUT))
        except WorkerError as error:
            return Prepared(job, worker, [], str(error))

    started = [share_out(workers, attempt, jobs) for workers, jobs in pools]
    total = sum(len(jobs) for _, jobs in pools)
    return list(_progress((item for pool in started for item in pool), "compiling", total))


def _compile(job: Job, kind: str) -> Samples:
    if isinstance(device := get_device(kind), Gpu):
        kernel_timer(device)
    return sample_results(*job, kind)


def _time(prepared: list[Prepared], kind: str, effort: Effort) -> Iterator[Row]:
    if not prepared:
        return
    held = defaultdict(list)
    own_worker = next(each.worker for each in prepared if each.job[1] == OURS)
    for (case, peer), worker, _, error in prepared:
        if error:
            yield Row(str(case), peer, error=error)
        else:
            # Processes differ in speed, and cupyloss's cases are compared with `cupy.add`.
            held[own_worker if peer == OURS else worker].append((case, peer))
    if not held:
        return
    # One figure for the whole run, so that all rows of a case have the same floor.
    bandwidth = next(iter(held)).call(_bandwidth, kind)
    for worker, jobs in held.items():
        # Cases that are compared run moments apart where they can, in case the speed drifts.
        jobs.sort(key=lambda job: (job[1] != OURS, job[0].input_bytes, str(job[0])))
        # In portions, so that a crash costs little and the progress bar moves.
        portion = max(32, len(prepared) // 24)
        for start in range(0, len(jobs), portion):
            batch = jobs[start : start + portion]
            try:
                yield from worker.call(_time_jobs, batch, kind, effort, bandwidth)
            except WorkerError as error:
                yield from (Row(str(case), peer, error=str(error)) for case, peer in batch)


def _bandwidth(kind: str) -> float:
    return get_device(kind).bandwidth


def _time_jobs(jobs: list[Job], kind: str, effort: Effort, bandwidth: float) -> list[Row]:
    get_device(kind).bandwidth = bandwidth
    rows = list(time_jobs(jobs, kind, effort))
    for peer in {peer for _, peer in jobs}:
        get_peer(peer, kind).release()
    return rows


def _progress(items: Iterable, label: str, total: int) -> Iterable:
    # A log gets a line now and then, in place of a moving bar.
    interval = 0.1 if os.isatty(2) else 10
    return tqdm(items, label, total, mininterval=interval, maxinterval=interval, miniters=1)
