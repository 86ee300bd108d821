"""What the first call in a new process costs, with an empty and with a filled disk cache."""

from __future__ import annotations

import compileall
import importlib.util
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asv_bench.cases import Case
from asv_bench.devices import get_device
from asv_bench.inputs import Inputs, make_inputs
from asv_bench.results import Row
from asv_bench.workers import Worker, WorkerError

CASES = [
    Case.parse(name)
    for name in (
        "focal 2000x1000 f32 c sum both",
        "ce 2000x1000 f16 c mean both",
        "ce 200000x10 f32 c mean both",
        "margin 100000x24 f32 c mean both",
        "triplet 4096x512 f32 c mean both",
        "getitem 3234x4 f32 c 16 bwd",
        "getitem 50000x32 f32 c 100000 bwd",
        "getitem 50000x33 bf16 c 100000 bwd",
    )
]


def cold_starts(cases: Sequence[Case], kind: str, processes: int) -> list[Row]:
    # As pip does when it installs: a checkout may have no bytecode, and compiling it would count.
    package = importlib.util.find_spec("cupyloss")
    if package and package.origin:
        compileall.compile_dir(Path(package.origin).parent, quiet=2)
    with ThreadPoolExecutor(processes) as threads:
        return list(threads.map(lambda case: cold_start(case, kind), cases))


def cold_start(case: Case, kind: str) -> Row:
    row = Row(str(case), run="coldstart")
    try:
        with tempfile.TemporaryDirectory() as cache:
            row.device, row.cold_s, _ = _in_new_process(case, kind, cache)
            _, row.cached_s, row.recompiles = _in_new_process(case, kind, cache)
    except WorkerError as error:
        row.error = str(error)
    return row


def _in_new_process(case: Case, kind: str, cache: str) -> tuple[str, float, int]:
    # NVIDIA's and AMD's compilers keep caches of their own, under CuPy's.
    vendors = {"CUDA_CACHE_DISABLE": "1", "AMD_COMGR_CACHE": "0"}
    worker = Worker({"CUPY_CACHE_DIR": cache, **vendors})
    try:
        return worker.call(_first_calls, case, kind, Path(cache))
    finally:
        worker.close()


def _first_calls(case: Case, kind: str, cache: Path) -> tuple[str, float, int]:
    """Return the device, the seconds to import and call, and the compiles that a new size adds."""
    # Not `get_device("gpu")`: its kernels would load the compiler before the clock starts.
    xp: Any = np
    if kind == "gpu":
        import cupy as xp

    def upload(case: Case) -> Inputs:
        return {k: xp.asarray(v) for k, v in make_inputs(case, get_device("cpu"))[0].items()}

    def call(case: Case, inputs: Inputs) -> None:
        from asv_bench.peers.ours import bind

        bind(case, inputs)()
        if kind == "gpu":
            xp.cuda.runtime.deviceSynchronize()

    inputs = upload(case)
    start = time.perf_counter()
    call(case, inputs)
    seconds = time.perf_counter() - start

    compiled = len(list(cache.iterdir()))
    resized = replace(case, shape=(case.shape[0] + 37, *case.shape[1:]))
    call(resized, upload(resized))
    recompiles = len(list(cache.iterdir())) - compiled
    return get_device(kind).name, seconds, recompiles
