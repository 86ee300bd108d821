"""What a planner knows of a device, and what it hands back. Nothing here holds a buffer."""

from __future__ import annotations

from dataclasses import dataclass

from cupyloss._layout import Axis
from cupyloss._source import Kernel
from cupyloss._workspace import Workspace

STATIC_SHARED = 4 * 1024
"""What plans leave free for a kernel's own ``__shared__`` variables."""


@dataclass(frozen=True)
class Device:
    """The figures of a GPU that plans depend on."""

    name: str
    wave: int
    multiprocessors: int
    max_threads: int
    """Per block."""
    shared_per_block: int
    shared_per_multiprocessor: int
    atomic_floats: int = 1
    """How many neighbouring float32 one atomic adds."""
    cluster_blocks: int = 1
    """The most blocks that can run together and read each other's shared memory."""
    narrow_limit: int = 2**30
    """Counts up to this use 32-bit indices. The spare bit lets a loop step past its end."""


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its second argument, the addresses and numbers, comes with the call."""

    purpose: str
    kernel: Kernel
    blocks: int
    threads: tuple[int, int]
    shared: int
    """Bytes of dynamic shared memory."""
    geometry: bytes


@dataclass(frozen=True)
class Plan:
    """The launches of one call, in order."""

    regime: str
    axes: tuple[Axis, ...]
    """The merged axes, fastest first: each one's length and the operands' strides in bytes."""
    launches: tuple[Launch, ...]
    workspace: Workspace
    """The sub-buffers that these launches use."""
