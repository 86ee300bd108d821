"""The stand-in for the ``cupy`` module: what `Runtime` uses of it, posing as the ROCm build."""

import ctypes
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

from cupyloss._plan.device import Device
from tests.emulator.array import Array
from tests.emulator.build import build_kernel
from tests.emulator.errors import EmulatorError
from tests.emulator.memory import HOST, MemoryPointer, arena
from tests.emulator.server import Settings, server


def garbage(reverse: bool) -> int:
    """As a float one is NaN, which survives a product with 0, and the other survives a maximum."""
    return 0x7F if reverse else 0xFF


def load_kernel(
    code: str,
    name: str,
    options: Sequence[str],
    device: Device,
    device_id: int,
    reverse: bool = False,
    fuses: bool = False,
) -> Callable:
    """Return what checks a launch and copies its arguments, and then returns what runs it."""
    library = build_kernel(code, name, options, fuses)
    bound = int(re.findall(r"__launch_bounds__\((\d+)\)", code)[-1])
    sizes = [int(size) for size in re.findall(r"sizeof\(Skeleton::\w+\) == (\d+)", code)]

    def prepare(blocks: int, block: tuple, pointers: Sequence[int], shared: int, current: int):
        threads = block[0] * block[1]
        limits = {
            "the device it was loaded on": current == device_id,
            "a grid of 1 to 2**32 - 1 threads": 0 < blocks * threads < 2**32,
            "its launch bounds": threads <= min(bound, device.max_threads),
            "whole waves": threads % device.wave == 0,
            "the device's shared memory": shared <= device.shared_per_block,
        }
        for limit, is_kept in limits.items():
            if not is_kept:
                raise EmulatorError(f"{name}{blocks, block, shared} does not keep to {limit}")
        settings = Settings(blocks, *block, shared, device.wave, reverse, garbage(reverse))
        structs = list(map(ctypes.string_at, pointers, sizes))

        def run() -> None:
            try:
                server().launch(library, settings, *structs, device_id)
            except EmulatorError as error:
                error.add_note(f"in {name}, with {settings}")
                raise

        return run

    return prepare


class Driver:
    """Any number of identical devices, whose launches end before they return."""

    def __init__(self, device: Device, reverse: bool, fuses: bool = False) -> None:
        self.device = device
        self._reverse, self._fuses = reverse, fuses
        self._thread = threading.local()
        self._loaded: dict[int, Callable] = {}
        self._stream = SimpleNamespace(ptr=0, synchronize=lambda: None, _graph_host_funcargs=None)
        self.ndarray = type("ndarray", (Array,), {"alloc": staticmethod(self.alloc)})
        self.cuda = SimpleNamespace(
            alloc=self.alloc,
            Device=self._use_device,
            get_current_stream=lambda: self._stream,
            Event=lambda **_: SimpleNamespace(record=lambda: None, synchronize=lambda: None),
            PinnedMemory=lambda nbytes, _flags: arena().allocate(nbytes, HOST),
            PinnedMemoryPointer=lambda memory, _: MemoryPointer(memory, memory.ptr).span(4),
            runtime=SimpleNamespace(
                is_hip=True, getDevice=self._current_device, memGetInfo=lambda: (0, 0)
            ),
            driver=SimpleNamespace(launchKernel=self._launch),
        )

    def alloc(self, nbytes: int, phase: int = 0) -> MemoryPointer:
        allocation = arena().allocate(nbytes, self._current_device(), phase)
        pointer = MemoryPointer(allocation, allocation.ptr)
        pointer.span(nbytes).fill(garbage(self._reverse))
        return pointer

    def RawModule(self, *, code: str, options: Sequence[str]) -> SimpleNamespace:
        return SimpleNamespace(
            compile=lambda: None, get_function=lambda name: self._raw_kernel(code, name, options)
        )

    def _launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra) -> None:
        assert (gy, gz, bz, stream, extra) == (1, 1, 1, 0, 0)
        pointers = (ctypes.c_void_p * 2).from_address(parameters)
        self._loaded[function](gx, (bx, by), pointers, shared, self._current_device())()

    def _raw_kernel(self, code: str, name: str, options: Sequence[str]) -> SimpleNamespace:
        prepare = load_kernel(
            code, name, options, self.device, self._current_device(), self._reverse, self._fuses
        )
        self._loaded[id(prepare)] = prepare
        return SimpleNamespace(kernel=SimpleNamespace(ptr=id(prepare)))

    def _current_device(self) -> int:
        return getattr(self._thread, "device_id", 0)

    @contextmanager
    def _use_device(self, device_id: int) -> Iterator[None]:
        previous, self._thread.device_id = self._current_device(), device_id
        try:
            yield
        finally:
            self._thread.device_id = previous
