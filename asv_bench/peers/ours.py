"""Cupyloss, through its public interface and with its defaults."""

from __future__ import annotations

from functools import partial
from typing import Any

import cupyloss
from asv_bench.cases import YARDSTICK, Case
from asv_bench.inputs import Inputs
from asv_bench.peers.base import Peer, split
from asv_bench.timing import Call


class Cupyloss(Peer):
    def bind(self, case: Case, inputs: Inputs) -> Call:
        if case.op == YARDSTICK:
            return partial(self.device.xp.add, *inputs.values())
        return bind(case, inputs)


def bind(case: Case, inputs: Inputs) -> Call:
    positional, arrays, grad_output = split(case, inputs)
    operator = getattr(cupyloss, case.function)
    keywords = {**case.keywords, **arrays}
    if case.op == "getitem":
        rows, start = positional[0], case.option("start")
        index: Any = positional[1] if start is None else slice(start, start + int(case.reduction))
        if axis := case.option("along", 0):
            index = (*[slice(None)] * axis, index)
        return partial(operator, rows, case.shape, index, **keywords)
    if case.pass_ == "bwd":
        upstream = 1.0 if grad_output is None else grad_output
        return partial(operator.backward, upstream, *positional, **keywords)
    method = operator if case.pass_ == "fwd" else operator.value_and_grad
    return partial(method, *positional, **keywords)
