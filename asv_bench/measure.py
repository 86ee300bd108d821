"""Times implementations on cases, in this process."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable, Iterator, Sequence

from asv_bench.cases import Case
from asv_bench.devices import Device, Gpu, get_device
from asv_bench.inputs import ROTATION_BYTES, make_inputs
from asv_bench.peers import get_peer
from asv_bench.results import OURS, Row, describe
from asv_bench.timing import Effort, KernelTimer, Loop, call_times, traced_calls

Job = tuple[Case, str]
"""A case, and the name of the peer that runs it."""

# The jobs of one profile keep their inputs until it ends.
_BATCH_BYTES = 3 * 2**30
_BATCH_JOBS = 128
# The others have allocators of their own.
_SEEN_ALLOCATING = (OURS, "numpy", "cupy")


@functools.cache
def kernel_timer(gpu: Gpu) -> KernelTimer:
    return KernelTimer(gpu)


def device_times(loops: Sequence[Loop], device: Device, effort: Effort) -> list[float]:
    """Return the microseconds a call of each loop: in kernels on a GPU, and else by the clock."""
    times = call_times(loops, effort)
    if not isinstance(device, Gpu):
        return times
    work = [(loop, traced_calls(us, effort), us) for loop, us in zip(loops, times, strict=True)]
    return [sum(kernels.values()) for kernels in kernel_timer(device)(work)]


def run_once(case: Case, peer: str, kind: str) -> None:
    """Compile all that a job needs, and see that it works."""
    device = get_device(kind)
    _loop(case, peer, device, 1).run(1)
    get_peer(peer, kind).release()


def time_jobs(jobs: Iterable[Job], kind: str, effort: Effort) -> Iterator[Row]:
    """Yield a row for each job, in order. One that fails gets an error in place of its times."""
    device = get_device(kind)
    timer = kernel_timer(device) if isinstance(device, Gpu) else None
    for batch in _batches(jobs, effort):
        # With PyTorch or JAX loaded, a full collection takes longer than a whole case.
        gc.disable()
        try:
            rows = _time_batch(batch, device, timer, effort)
        finally:
            gc.enable()
        yield from rows


def _time_batch(
    batch: list[Job], device: Device, timer: KernelTimer | None, effort: Effort
) -> list[Row]:
    rows = [Row(str(case), peer, device=device.name) for case, peer in batch]
    timed, loops = [], []
    for (case, peer), row in zip(batch, rows, strict=True):
        try:
            row.floor_us = case.floor_us(device.bandwidth)
            loop = _loop(case, peer, device, effort.max_sets)
            loop.run(1)
            if peer in _SEEN_ALLOCATING:
                peak = device.peak_bytes(functools.partial(loop.run, 1))
                row.extra_bytes = max(peak - case.output_bytes, 0)
        except Exception as error:
            row.error = describe(error)
        else:
            timed.append(row)
            loops.append(loop)
    try:
        work = []
        for row, loop, call_us in zip(timed, loops, call_times(loops, effort), strict=True):
            row.call_us = call_us
            work.append((loop, traced_calls(call_us, effort), call_us))
        if timer and work:
            for row, kernels in zip(timed, timer(work), strict=True):
                row.gpu_us = sum(kernels.values())
                row.kernels = "; ".join(f"{name[:48]} {us:.1f}" for name, us in kernels.items())
    except Exception as error:
        for row in timed:
            row.error = describe(error)
    return rows


def _loop(case: Case, peer: str, device: Device, max_sets: int) -> Loop:
    implementation = get_peer(peer, device.kind)
    calls = [implementation.bind(case, inputs) for inputs in make_inputs(case, device, max_sets)]
    device.synchronize()
    return Loop(calls, implementation.wait)


def _batches(jobs: Iterable[Job], effort: Effort) -> Iterator[list[Job]]:
    batch: list[Job] = []
    held = 0
    for job in jobs:
        batch.append(job)
        nbytes = job[0].input_bytes
        held += min(nbytes * effort.max_sets, max(nbytes, ROTATION_BYTES))
        if held >= _BATCH_BYTES or len(batch) == _BATCH_JOBS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
