"""What the harness asks of an implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from asv_bench.cases import Case
from asv_bench.devices import Array, Device
from asv_bench.inputs import Inputs
from asv_bench.timing import Call


class Peer(ABC):
    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def bind(self, case: Case, inputs: Inputs) -> Call:
        """Return the call to time. It gives the loss, the gradients, or the loss and then those."""

    def wait(self, result: Any) -> None:
        self.device.synchronize()

    def export(self, array: Any) -> Array:
        """Return one result in a form that the device's `take` accepts."""
        return array

    def release(self) -> None:
        self.device.release()


def split(case: Case, inputs: Inputs) -> tuple[list[Array], Inputs, Array | None]:
    """Return the positional arrays, the keyword arrays, and the upstream gradient if any."""
    keywords = dict(inputs)
    positional = [keywords.pop(operand.name) for operand in case.positional]
    return positional, keywords, keywords.pop("grad_output", None)
