"""The transducer's losses beside torchaudio's. Without it and a GPU, every row is skipped."""

from __future__ import annotations

from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from asv_bench.benchmarks.pytorch import Measured, _can_run, _Looked


class Transducer(_Looked):
    params = (("rnnt_loss", "linear_rnnt_loss"),)
    param_names = ("loss",)

    def setup_cache(self) -> Measured:
        if not (_can_run() and find_spec("torchaudio") and find_spec("cupyloss.torch.audio")):
            return {}
        from asv_bench import speech

        return {
            (loss,): [(x.speedup, x.ours.megabytes / x.theirs.megabytes) for x in results]
            for loss in speech.JOBS
            for results in [speech.measure(loss)]
        }

    setup_cache.timeout = 900  # type: ignore[attr-defined]

    def track_speedup_over_torchaudio(self, *_: Any) -> float:
        return geometric_mean(speedup for speedup, _ in self.figure)

    track_speedup_over_torchaudio.unit = "times"  # type: ignore[attr-defined]

    def track_largest_share_of_its_memory(self, *_: Any) -> float:
        return max(share for _, share in self.figure)

    track_largest_share_of_its_memory.unit = "share"  # type: ignore[attr-defined]
