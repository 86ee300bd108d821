"""`cupyloss.jax` under ``jit``, on a GPU."""

from __future__ import annotations

from asv_bench import series
from asv_bench.series import Measured, on_gpu


class Jit(series.Microseconds):
    params = (
        (
            "cross-entropy, 4096 x 128256, bfloat16",
            "KL, 4096 x 128256, bfloat16",
            "Dice, 16 x 512 x 512 x 8",
            "CTC, 32 x 500 x 1024, 100 labels",
            "head, 8192 x 2048 x 128256, bfloat16",
            "cross-entropy, 256 x 1000",
        ),
    )
    param_names = ("job",)

    def setup_cache(self) -> Measured:
        if not on_gpu("jax", "optax", "cupyloss.jax"):
            return {}
        import jax

        from asv_bench import xla

        if jax.default_backend() == "cpu":
            return {}
        jobs = {name: xla.JOBS[name] for name in self.params[0]}
        return {(name,): ours.microseconds for name, (ours, _) in xla.measure(jobs)}
