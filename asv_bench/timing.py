"""The two clocks: wall time per call, and time spent in kernels."""

from __future__ import annotations

import importlib.util
import itertools
import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asv_bench.devices import Gpu

Call = Callable[[], Any]
Kernels = dict[str, float]
"""Microseconds a call, by kernel name, in order of launch."""

MARK = "bench_mark"
EVENTS = "(events)"
"""Stands for the kernels' names when they were timed together, without a profiler."""


@dataclass(frozen=True)
class Effort:
    """How much wall time to spend on one case."""

    seconds: float = 0.003
    """The length of one round of back-to-back calls."""
    rounds: int = 3
    max_sets: int = 32
    max_traced: int = 15


QUICK = Effort(seconds=0.0003, max_sets=3, max_traced=3)
THOROUGH = Effort(seconds=0.005, rounds=9)


class Loop:
    """Makes one call after another, each on the next set of inputs."""

    def __init__(self, calls: Sequence[Call], wait: Callable[[Any], object]) -> None:
        self._calls = itertools.cycle(calls)
        self._wait = wait

    def enqueue(self, count: int) -> Any:
        # Dropping each result at once lets the next call reuse its memory.
        for call in itertools.islice(self._calls, count - 1):
            call()
        return next(self._calls)()

    def run(self, count: int) -> float:
        """Return the seconds that `count` calls take to finish."""
        start = time.perf_counter()
        self._wait(self.enqueue(count))
        return time.perf_counter() - start


def call_times(loops: Sequence[Loop], effort: Effort) -> list[float]:
    """Return the microseconds a call of each loop: the best of its rounds of back-to-back calls.

    Whatever else the host does only adds time, and it comes in bursts. So the loops take turns.
    """
    # A slow loop gets no rounds, so one stall of the host must not make a quick one seem slow.
    first = [loop.run(1) for loop in loops]
    best = [min(once, loop.run(1)) for once, loop in zip(first, loops, strict=True)]
    quick = [i for i, once in enumerate(best) if once <= effort.seconds * effort.rounds]
    counts = {i: math.ceil(effort.seconds / best[i]) for i in quick}
    for _ in range(effort.rounds):
        for i, count in counts.items():
            best[i] = min(best[i], loops[i].run(count) / count)
    return [seconds * 1e6 for seconds in best]


def clocked(call: Call, wait: Callable[[], object]) -> float:
    """Return the microseconds of one call, from an idle device to an idle device."""
    wait()
    return Loop([call], lambda _: wait()).run(1) * 1e6


def traced_calls(call_us: float, effort: Effort) -> int:
    fitting = int(effort.seconds * 1e6 / call_us)
    return min(max(fitting, 3), effort.max_traced)


class KernelTimer:
    """Times kernels and memsets: exactly where PyTorch's profiler works, and else by events."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        # Having profiled once slows later launches a little, so it is done before any timing.
        self._profiles = importlib.util.find_spec("torch") is not None and self._can_profile()

    def __call__(self, work: Sequence[tuple[Loop, int, float]]) -> list[Kernels]:
        """Time each (loop, number of calls, call time in microseconds)."""
        if self._profiles:
            # The profiler drops what seems to fall outside its window, and the GPU's clock can
            # be milliseconds away from the host's.
            for margin in (0.005, 0.2):
                spans = split_at_marks(self._trace(work, margin))
                if len(spans) == len(work) and all(spans):
                    return [
                        per_call(s, count) for s, (_, count, _) in zip(spans, work, strict=True)
                    ]
        return [{EVENTS: self._between_events(*item)} for item in work]

    def _can_profile(self) -> bool:
        try:
            return bool(self._trace([], 0.02) or self._trace([], 0.2))
        except Exception as error:
            warnings.warn(f"timing by events, since the profiler failed: {error!r}", stacklevel=2)
            return False

    def _trace(
        self, work: Sequence[tuple[Loop, int, float]], margin: float
    ) -> list[tuple[str, float]]:
        """Return the name and microseconds of all that any library ran on the GPU, in order."""
        import torch

        # Starting a profile costs more than a case, so one profile holds many.
        profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
        with profile:
            time.sleep(margin)
            self._gpu.mark()
            for loop, count, _ in work:
                loop.run(count)
                self._gpu.mark()
            time.sleep(margin)
        on_gpu = torch.autograd.DeviceType.CUDA
        events = [e for e in profile.kineto_results.events() if e.device_type() == on_gpu]
        events.sort(key=lambda event: event.start_ns())
        return [(event.name(), event.duration_ns() / 1e3) for event in events]

    def _between_events(self, loop: Loop, count: int, call_us: float) -> float:
        """Time calls that were queued while the GPU was busy, so that it never waits for one."""
        cuda, nbytes = self._gpu.xp.cuda, 2**27
        start, end = cuda.Event(), cuda.Event()
        copy_us = 2 * nbytes / self._gpu.bandwidth * 1e6
        self._gpu.copy(nbytes, math.ceil(2 * count * call_us / copy_us))
        start.record()
        loop.enqueue(count)
        end.record()
        self._gpu.synchronize()
        return float(cuda.get_elapsed_time(start, end)) * 1e3 / count


def split_at_marks(events: Sequence[tuple[str, float]]) -> list[Sequence[tuple[str, float]]]:
    marks = [i for i, (name, _) in enumerate(events) if name.startswith(MARK)]
    return [events[first + 1 : last] for first, last in itertools.pairwise(marks)]


def per_call(events: Sequence[tuple[str, float]], count: int) -> Kernels:
    """Return each kernel's median time in one of `count` calls."""
    durations = defaultdict(list)
    for name, microseconds in events:
        durations[name].append(microseconds)
    kernels = {}
    for name, times in durations.items():
        launches, uneven = divmod(len(times), count)
        if uneven:
            kernels[name] = sum(times) / count
        else:
            starts = range(0, len(times), launches)
            kernels[name] = statistics.median(sum(times[i : i + launches]) for i in starts)
    return kernels
