"""A word in the host's memory, by which a kernel tells the host that it found something."""

from __future__ import annotations

from typing import Any

import numpy as np

_PORTABLE, _MAPPED = 1, 2
# On ROCm, only then is a kernel's store sure to be visible once an event is done.
_HIP_COHERENT = 0x40000000


class Flag:
    """It serves one thread on one device."""

    def __init__(self, cuda: Any) -> None:
        flags = _PORTABLE | _MAPPED | (_HIP_COHERENT if cuda.runtime.is_hip else 0)
        self._memory = cuda.PinnedMemory(4, flags)
        self.address: int = self._memory.ptr
        self._word = np.frombuffer(cuda.PinnedMemoryPointer(self._memory, 0), np.uint32)
        self._written = cuda.Event(disable_timing=True)

    def lower(self) -> None:
        self._word[0] = 0

    @property
    def word(self) -> int:
        return int(self._word[0])

    def mark_launched(self) -> None:
        self._written.record()

    def is_raised(self) -> bool:
        """Wait for the launches before the mark, and for no later ones."""
        self._written.synchronize()
        return bool(self._word[0])
