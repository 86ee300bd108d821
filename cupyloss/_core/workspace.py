"""One description of a workspace gives both its size and its offsets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

ALIGNMENT = 256


class Region(NamedTuple):
    offset: int
    nbytes: int


class Workspace:
    """Named sub-buffers, each at a multiple of `ALIGNMENT` from an aligned base."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.regions: dict[str, Region] = {}
        self.nbytes = 0
        for name, nbytes in sizes.items():
            if nbytes:
                self.regions[name] = Region(align(self.nbytes), nbytes)
                self.nbytes = align(self.nbytes) + nbytes

    def offset(self, name: str) -> int:
        """Where `name` starts; 0 for an empty sub-buffer, which no kernel touches."""
        return self.regions[name].offset if name in self.regions else 0

    @property
    def caller_nbytes(self) -> int:
        """The size of a buffer that holds this workspace wherever it starts."""
        return self.nbytes and self.nbytes + ALIGNMENT - 1


def align(address: int) -> int:
    return -(-address // ALIGNMENT) * ALIGNMENT
