"""Device memory: one arena, which this process and the server both map."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import weakref
from dataclasses import dataclass
from functools import cache

import numpy as np

from cupyloss._core.layout import round_up

ARENA_ADDRESS = 0x2000_0000_0000
"""Where both processes map the arena, clear of AddressSanitizer's own ranges."""
ARENA_BYTES = 2**30
HOST = -1
"""The device of pinned memory, which every kernel may touch."""

_ALIGNMENT = 512  # That of CuPy's pool.
_GAP = 64 * 1024  # Around each allocation, so that an overrun does not land in the next.


@dataclass(eq=False, frozen=True)
class Allocation:
    """Bytes that kernels may touch for as long as this object lives."""

    ptr: int
    size: int
    device_id: int


class Arena:
    def __init__(self) -> None:
        self.file = os.memfd_create("arena")
        os.ftruncate(self.file, ARENA_BYTES)
        # The standard module cannot choose the address, by which CuPy reads pinned memory.
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_long
        libc.mmap.argtypes = [ctypes.c_long] * 6
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert (
            libc.mmap(ARENA_ADDRESS, ARENA_BYTES, access, mmap.MAP_SHARED, self.file, 0)
            == ARENA_ADDRESS
        )
        self.bytes = np.frombuffer(
            (ctypes.c_char * ARENA_BYTES).from_address(ARENA_ADDRESS), np.uint8
        )
        self._live: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._lock = threading.RLock()

    def live(self) -> list[Allocation]:
        with self._lock:
            return sorted(self._live, key=lambda allocation: allocation.ptr)

    def allocate(self, size: int, device_id: int, phase: int = 0) -> Allocation:
        """Take the first gap that fits, and start `phase` bytes past an aligned address."""
        if not size:
            return Allocation(0, 0, device_id)
        with self._lock:
            start = ARENA_ADDRESS + _GAP
            for other in self.live():
                if start + phase + size + _GAP <= other.ptr:
                    break
                start = round_up(other.ptr + other.size + _GAP, _ALIGNMENT)
            if start + phase + size + _GAP > ARENA_ADDRESS + ARENA_BYTES:
                raise MemoryError(f"the emulator has no room for {size} bytes")
            allocation = Allocation(start + phase, size, device_id)
            self._live.add(allocation)
        return allocation


arena = cache(Arena)


@dataclass(frozen=True)
class MemoryPointer:
    """Stands in for ``cupy.cuda.MemoryPointer``."""

    mem: Allocation
    ptr: int

    @property
    def device_id(self) -> int:
        return self.mem.device_id

    def __add__(self, offset: int) -> MemoryPointer:
        assert self.ptr or not offset, "CuPy refuses to offset the pointer of an empty array"
        return MemoryPointer(self.mem, self.ptr + offset)

    def span(self, nbytes: int) -> np.ndarray:
        """Return the `nbytes` bytes from here on, as a writable host array."""
        if not nbytes:
            return np.empty(0, np.uint8)
        if not self.mem.ptr <= self.ptr <= self.mem.ptr + self.mem.size - nbytes:
            raise ValueError(f"{nbytes} bytes at {self.ptr:#x} are not inside {self.mem}")
        return arena().bytes[self.ptr - ARENA_ADDRESS :][:nbytes]

    def copy_from_device_async(self, source: MemoryPointer, nbytes: int) -> None:
        self.span(nbytes)[:] = source.span(nbytes)
