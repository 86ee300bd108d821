"""What a planner knows of a GPU, and how many blocks that lets run at once."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cupyloss._plan.tuning import Tuning

STATIC_SHARED = 4 * 1024
"""What plans leave free for a kernel's own ``__shared__`` variables."""


@dataclass(frozen=True)
class Device:
    name: str
    tuning: Tuning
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

    def with_registers(self, factor: float = 2) -> Device:
        """For a kernel that gains more from `factor` times the registers than from threads."""
        threads = int(self.tuning.resident_threads / factor)
        return replace(self, max_threads=min(self.max_threads, threads))

    def block(self, *, is_small: bool = False) -> int:
        wanted = self.tuning.small_block_threads if is_small else self.tuning.block_threads
        return min(wanted, self.max_threads)

    def resident_blocks(self, threads: int) -> int:
        """How many blocks surely run at once on a multiprocessor, as far as registers go."""
        return max(min(self.tuning.resident_threads, self.max_threads) // threads, 1)

    def resident_tasks(self, threads: int) -> int:
        """How many tasks of so many threads the whole GPU runs at once."""
        return self.tuning.resident_threads // threads * self.multiprocessors

    def spare_shared(self, threads: int) -> int:
        """The shared memory that a block can have without keeping others off its multiprocessor."""
        room = self.shared_per_multiprocessor // self.resident_blocks(threads) - STATIC_SHARED
        return max(min(room, self.shared_per_block), 0)

    def index_type(self, *counts: int) -> str:
        return "i32" if max(counts) <= self.narrow_limit else "i64"
