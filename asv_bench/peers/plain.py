"""What a user of NumPy or CuPy writes without a library."""

from __future__ import annotations

from functools import partial

from asv_bench.cases import Case
from asv_bench.devices import Array
from asv_bench.inputs import Inputs
from asv_bench.peers.base import Peer
from asv_bench.peers.formulas import Formulas
from asv_bench.timing import Call


class Plain(Peer):
    def bind(self, case: Case, inputs: Inputs) -> Call:
        if case.op == "getitem":
            return partial(self._add_at, case.shape, *inputs.values())
        return partial(Formulas(self.device.xp).loss, case.op, case.reduction, *inputs.values())

    def _add_at(self, shape: tuple[int, ...], rows: Array, index: Array) -> Array:
        out = self.device.xp.zeros(shape, rows.dtype)
        self.device.xp.add.at(out, index, rows)
        return out
