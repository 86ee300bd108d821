"""What the numbers of a tuning table mean.

A table holds what describes a kind of card, and what follows from its registers, caches and
latency. A threshold of a single strategy stands beside the rule that it serves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

ByInputs: TypeAlias = tuple[int, int, int]
"""For one array that is read along a row, for two, and for more."""


@dataclass(frozen=True)
class Tuning:
    # The card.
    max_threads: int
    """Of a block. The kernels must fit the registers that this leaves each thread."""
    resident_threads: int
    """What a multiprocessor runs at once, with those registers."""
    sector_bytes: int
    """What the L2 cache writes at once. A store to part of one costs several whole ones."""
    line_bytes: int
    """A cache line, and so the least that neighbouring threads should read together."""
    shared_banks: int
    """Each serves one 4-byte word of shared memory at a time."""
    cluster_shares: tuple[float, ...]
    """The share of the multiprocessors that clusters of 1, 2, 4 and 8 blocks can occupy."""
    block_threads: int
    """The usual block."""
    small_block_threads: int
    """That of a kernel that waits at barriers, or holds many registers."""

    # Sums over a grid.
    one_block_elements: int
    """For each thread. Up to here, one block is done before the host could launch a second."""
    summing_blocks: int
    """For each multiprocessor: enough to even out their speeds, and few enough to add up."""

    # Elementwise losses.
    flight_bytes: int
    """What each thread has in flight, which must cover the latency of memory."""
    half_flight_bytes: int
    """The same for 16-bit elements, where more also spreads the cost of the loop."""
    reading_flight_bytes: int
    """The same in a kernel that only sums, which is small enough for twice the threads."""
    element_blocks: tuple[int, int, int]
    """In the place of `summing_blocks`: in general, for 32-bit loads, and with stores too."""
    element_tile_bytes: int
    """What a tile holds of the first input."""

    # Rows.
    row_depth: ByInputs
    """The packs of each input in a lane's batch."""
    streaming_depth: ByInputs
    """The same for long rows that are only read, which have a second batch in flight."""
    kept_row_columns: int
    """From this length on, a backward pass under autograd reuses the forward pass's sums."""
    cached_bytes: int
    """What a block keeps of a row besides its shared memory: in registers, and in the L2 cache."""
    row_tile_bytes: int
    """What the tile of a small block holds of all the inputs."""
    across_cached_bytes: int
    """A block that reads no more finds it in the cache again for the gradient."""

    # The gradient of indexing.
    small_cells: int
    """For each multiprocessor. Up to here, launches cost more than stores that do not coalesce."""
    streamed_write_bytes: int
    """Memory takes scattered writes of this size as fast as a stream."""
