"""The first call of a new process on the GPU. Without one, every row is skipped."""

from __future__ import annotations

from asv_bench import coldstart
from asv_bench.devices import has_gpu
from asv_bench.workers import default_jobs

Measured = dict[str, dict[str, float]]


class ColdStart:
    params = (tuple(map(str, coldstart.CASES)), ("empty", "filled"))
    param_names = ("case", "disk cache")
    unit = "seconds"
    timeout = 600

    def setup_cache(self) -> Measured:
        rows = coldstart.cold_starts(coldstart.CASES, "gpu", default_jobs()) if has_gpu() else []
        if errors := [row.error for row in rows if row.error]:
            raise RuntimeError(errors[0])
        return {row.case: {"empty": row.cold_s, "filled": row.cached_s} for row in rows}

    def setup(self, measured: Measured, case: str, cache: str) -> None:
        if not measured:
            raise NotImplementedError("no GPU")

    def track_first_call(self, measured: Measured, case: str, cache: str) -> float:
        return measured[case][cache]
