"""AMD's Instinct cards, whose waves have 64 lanes. Nothing here has been timed.

The figures follow from AMD's CDNA 3 white paper and instruction set manual. A threshold between two
strategies cannot be worked out from those, so it stays where it was timed on NVIDIA's cards.

An MI300X moves 5.3 TB/s. At a latency of 1 microsecond, each of its 304 compute units must then
keep 17.4 kB in flight. ``tests/compilers/flight.py`` checks from the compiled kernels that these
blocks and depths do so.
"""

from dataclasses import replace

from cupyloss._plan.tuning.nvidia import NVIDIA

CDNA = replace(
    NVIDIA,
    # A compute unit has four SIMDs of 512 registers a lane, so 16 waves get 128 each. A block takes
    # half of them, which lets the compiler go past that rather than spill.
    max_threads=512,
    resident_threads=1024,
    # The L2 cache has lines of 128 bytes, and writes half of one at a time.
    sector_bytes=64,
    line_bytes=128,
    shared_banks=32,
    cluster_shares=(1,),
    # A block's 64 KiB of shared memory are all that its compute unit has, so tiles are smaller.
    element_tile_bytes=8 * 1024,
    row_tile_bytes=12 * 1024,
    # 38 compute units share 4 MiB of L2 cache, which is 27 KiB for each of their blocks.
    cached_bytes=27 * 1024,
    across_cached_bytes=27 * 1024,
)
