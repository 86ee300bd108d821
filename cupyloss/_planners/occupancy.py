"""How many blocks share a multiprocessor, and what that leaves each of them."""

from __future__ import annotations

from dataclasses import replace

from cupyloss._layout import ceil_div
from cupyloss._plan import STATIC_SHARED, Device

RESIDENT_THREADS = 1024
"""What a multiprocessor runs at once, at the 64 registers that the largest block leaves each."""
# However few its blocks, a round takes this long, since they wait for memory all the same.
_SHORTEST_ROUND = 0.6


def roomy(device: Device) -> Device:
    """The device for kernels that gain more from registers than from threads."""
    return replace(device, max_threads=min(device.max_threads, RESIDENT_THREADS // 2))


def snug_threads(device: Device) -> int:
    """The block to compile for if a kernel needs only a few more registers than the largest has."""
    return min(device.max_threads, RESIDENT_THREADS * 3 // 4)


def resident_blocks(device: Device, threads: int) -> int:
    """How many blocks surely run at once on a multiprocessor, as far as registers go."""
    return max(min(RESIDENT_THREADS, device.max_threads) // threads, 1)


def spare_shared(device: Device, threads: int) -> int:
    """The shared memory that a block can have without keeping others off its multiprocessor."""
    room = device.shared_per_multiprocessor // resident_blocks(device, threads) - STATIC_SHARED
    return max(min(room, device.shared_per_block), 0)


def overlaps(device: Device, shared: int) -> bool:
    """Whether a block with so much shared memory leaves room for another to load meanwhile."""
    return shared <= min(device.shared_per_multiprocessor // 2, device.shared_per_block)


def resident_tasks(device: Device, threads: int) -> int:
    """How many tasks of so many threads the whole GPU runs at once."""
    return RESIDENT_THREADS // threads * device.multiprocessors


def rounds(device: Device, tasks: int, threads: int) -> float:
    """How long equal tasks take, where a round of all that run at once takes 1."""
    busiest = ceil_div(tasks, device.multiprocessors)
    whole, rest = divmod(busiest * threads / RESIDENT_THREADS, 1)
    return whole + (max(rest, _SHORTEST_ROUND) if rest else 0)
