"""Find out what calls would launch on a device, without running them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

from cupyloss._call import classes
from cupyloss._core.layout import round_up
from cupyloss._gpu.launcher import Program
from cupyloss._gpu.runtime import RUNTIMES, Runtime
from cupyloss._plan.device import Device
from cupyloss._plan.launches import Launch, Plan
from tests.cases import CASES, Case
from tests.compilers.workloads import WORKLOADS
from tests.emulator import EmulatedRuntime, Emulator, require
from tests.emulator.driver import Driver
from tests.emulator.memory import Allocation, MemoryPointer

_LARGEST_BACKED = 2**24


class Record(NamedTuple):
    call: str
    device: Device
    launch: Launch
    argument_bytes: int
    """How many the host packed."""


class _Driver(Driver):
    """Gives a large array an address and no memory, so that any size can be planned for."""

    _unbacked = 2**50

    def alloc(self, nbytes: int, phase: int = 0) -> MemoryPointer:
        if nbytes <= _LARGEST_BACKED:
            return super().alloc(nbytes, phase)
        start = self._unbacked + phase
        self._unbacked = round_up(start + nbytes, 512)
        return MemoryPointer(Allocation(start, nbytes, 0), start)


class _Runtime(EmulatedRuntime):
    def __init__(self, device: Device) -> None:
        super().__init__(_Driver(device, reverse=False))
        self.launched: list[tuple[Launch, int]] = []
        self.plans: list[Plan] = []

    def load(self, plan: Plan) -> Program:
        self.plans.append(plan)

        def program(packed: bytes, handle: int | None = None) -> object:
            self.launched += [(launch, len(packed)) for launch in plan.launches]
            # What is planned next depends on the count of a mask, so that alone is really run.
            if plan.strategy == "mask":
                require()
                Runtime.load(self, plan)(packed)
            return self.current_stream()

        return program


class Recorder(Emulator):
    """A backend for `Case.run`, whose results hold garbage."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.runtime = _Runtime(device)
        self.array_type = self.runtime.array_type

    @contextmanager
    def registered(self) -> Iterator[None]:
        RUNTIMES[self.array_type] = self.runtime
        try:
            # A plan that is replayed for a class of sizes would not pass through `load`.
            with patch.object(classes, "DIRECT_SIZES", math.inf):
                yield
        finally:
            del RUNTIMES[self.array_type]


def record(name: str, run: Callable[[Recorder], object], device: Device) -> list[Record]:
    # A new runtime has nothing in the cache of plans.
    recorder = Recorder(device)
    with recorder.registered():
        run(recorder)
    return [Record(name, device, *launched) for launched in recorder.runtime.launched]


def record_case(case: Case, device: Device) -> list[Record]:
    shrunk = {name: min(value, getattr(device, name)) for name, value in case.device.items()}
    return record(case.id, case.run, replace(device, **shrunk))


def plans_of(case: Case) -> list[Plan]:
    """Those that the emulator would run."""
    recorder = Recorder(replace(Emulator(case.wave).device, **case.device))
    with recorder.registered():
        case.run(recorder)
    return recorder.runtime.plans


def record_everything(device: Device) -> Iterator[Record]:
    """Run the workloads and the cases on `device`, and the cases again as they shrink it."""
    for name, run in WORKLOADS.items():
        yield from record(name, run, device)
    for case in CASES:
        yield from record(case.id, case.run, device)
        if case.device:
            yield from record_case(case, device)
