"""The NumPy path, which runs anywhere."""

from __future__ import annotations

from asv_bench.cases import Case
from asv_bench.devices import get_device
from asv_bench.inputs import make_inputs
from asv_bench.peers import get_peer
from asv_bench.results import OURS


class _NumPy:
    # The suite has many rows, and these keep each one under a second.
    repeat = (5, 10, 0.25)
    warmup_time = 0.02

    def prepare(self, name: str) -> None:
        self.case, self.device = Case.parse(name), get_device("cpu")
        self.call = get_peer(OURS, "cpu").bind(self.case, make_inputs(self.case, self.device)[0])

    def time_call(self, *_: str) -> None:
        self.call()

    def track_peak_extra_memory(self, *_: str) -> int:
        return max(self.device.peak_bytes(self.call) - self.case.output_bytes, 0)

    track_peak_extra_memory.unit = "bytes"  # type: ignore[attr-defined]


class Losses(_NumPy):
    params = (
        ("focal", "ce", "margin", "triplet"),
        ("32x10", "500x1000"),
        ("f16", "f32"),
        ("c", "t"),
        ("fwd", "both"),
    )
    param_names = ("operator", "shape", "dtype", "layout", "pass")

    def setup(self, op: str, shape: str, dtype: str, layout: str, pass_: str) -> None:
        self.prepare(f"{op} {shape} {dtype} {layout} mean {pass_}")


class Getitem(_NumPy):
    params = (("1000", "1000x4", "1000x128"), ("f16", "f32"), ("c", "zipf"))
    param_names = ("shape", "dtype", "layout")

    def setup(self, shape: str, dtype: str, layout: str) -> None:
        self.prepare(f"getitem {shape} {dtype} {layout} 4000 bwd")


def timeraw_import() -> tuple[str, str]:
    return "import cupyloss", "import numpy"


timeraw_import.repeat = 3  # type: ignore[attr-defined]
