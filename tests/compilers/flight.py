"""How many bytes a multiprocessor keeps in flight, against what its card's bandwidth needs.

By Little's law, memory runs at its bandwidth only while that times the latency is on its way.
``python -m tests.compilers.flight`` prints the table for the large headline cases.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from asv_bench import inputs, suites
from asv_bench.cases import DTYPES, Case
from asv_bench.peers.ours import bind
from cupyloss._core.layout import round_up
from cupyloss._plan.launches import Launch
from tests.compilers.binaries import AmdBinary, Code, read_amd
from tests.compilers.recorder import Recorder, record
from tests.compilers.targets import Target
from tests.compilers.toolchains import ROCM_7

LATENCY = 1e-6
"""Seconds, under load. AMD publishes none, so this is a round and cautious assumption."""

_LOAD = re.compile(r"global_load_(?:lds_)?([a-z0-9]+)")
_WAIT = re.compile(r"s_waitcnt.*vmcnt\((\d+)\)")
_BYTES = {
    "dwordx4": 16,
    "b128": 16,
    "dwordx3": 12,
    "b96": 12,
    "dwordx2": 8,
    "b64": 8,
    "dword": 4,
    "b32": 4,
}


class Card(NamedTuple):
    """AMD's published figures. A multiprocessor has four SIMDs."""

    target: Target
    bandwidth: float
    registers: int
    """Of a SIMD, for each lane."""
    register_unit: int
    waves: int
    """The most that a SIMD holds."""
    shared: int

    @property
    def needed(self) -> float:
        return self.bandwidth * LATENCY / self.target.device.multiprocessors


CARDS = (
    Card(Target(ROCM_7, "gfx942"), 5.3e12, 512, 8, 8, 64 * 1024),
    Card(Target(ROCM_7, "gfx1100"), 0.96e12, 1536, 24, 16, 128 * 1024),
)


class Flight(NamedTuple):
    case: Case
    registers: int
    threads: int
    """Those that a multiprocessor runs at once."""
    thread_bytes: int


def flights(card: Card) -> Iterator[Flight]:
    """Of the main kernel of each large loss, for its value alone and with its gradient."""
    cases = [x for x in suites.headline() if x.is_loss and x.input_bytes > 5e7 and x.pass_ != "bwd"]
    launches = [_main_launch(case, card) for case in cases]
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    binaries = dict(zip(kernels, read_amd(card.target.compile(*kernels)), strict=True))
    for case, launch in zip(cases, launches, strict=True):
        binary = binaries[launch.kernel]
        yield Flight(case, binary.registers, _resident(card, launch, binary), _deepest(binary.code))


def _main_launch(case: Case, card: Card) -> Launch:
    def run(backend: Recorder) -> None:
        arrays = {}
        for operand in case.operands:
            dtype, (_, strides, span) = DTYPES[operand.dtype], inputs._place(operand)
            memory = backend.runtime.cupy.alloc(span * dtype.itemsize)
            steps = [stride * dtype.itemsize for stride in strides]
            arrays[operand.name] = backend.array_type(operand.shape, dtype, memory, steps)
        bind(case, arrays)()

    launches = [each.launch for each in record(str(case), run, card.target.device)]
    return max(launches, key=lambda launch: launch.blocks)


def _resident(card: Card, launch: Launch, binary: AmdBinary) -> int:
    device, threads = card.target.device, launch.threads[0] * launch.threads[1]
    waves = 4 * min(card.registers // round_up(binary.registers, card.register_unit), card.waves)
    by_shared = card.shared // max(launch.shared + binary.static_shared, 1)
    return threads * min(
        waves * device.wave // threads, by_shared, launch.blocks // device.multiprocessors
    )


def _deepest(code: Code) -> int:
    """The most bytes that a thread has asked for and not yet waited for. Loads return in order."""
    pending, most = [], 0
    for instruction in code.instructions:
        if load := _LOAD.match(instruction):
            pending.append(_BYTES.get(load[1], 2))
            most = max(most, sum(pending))
        elif wait := _WAIT.match(instruction):
            pending = pending[len(pending) - min(int(wait[1]), len(pending)) :]
    return most


def main() -> None:
    for card in CARDS:
        print(f"\n{card.target.device.name} needs {card.needed / 1e3:.1f} kB a multiprocessor\n")
        print("| case | registers | threads | bytes a thread | kB |\n|---|--:|--:|--:|--:|")
        for case, registers, threads, nbytes in flights(card):
            print(f"| {case} | {registers} | {threads} | {nbytes} | {threads * nbytes / 1e3:.0f} |")


if __name__ == "__main__":
    main()
