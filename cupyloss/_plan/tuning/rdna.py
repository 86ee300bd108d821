"""AMD's Radeon cards, whose waves have 32 lanes. Nothing here has been timed.

The figures follow from AMD's RDNA 3 instruction set manual and the RX 7900 XTX's specification. A
multiprocessor is a pair of compute units. Thresholds between strategies are as for `CDNA`.

That card moves 960 GB/s. At a latency of 1 microsecond, each of its 48 multiprocessors must keep
20 kB in flight, which is checked as for `CDNA`.
"""

from dataclasses import replace

from cupyloss._plan.tuning.cdna import CDNA

RDNA = replace(
    CDNA,
    # Four SIMDs have at least 1024 registers a lane, so 32 waves get 128 each.
    max_threads=512,
    resident_threads=1024,
    # 48 multiprocessors share 6 MiB of L2 cache, which is 32 KiB for each of their blocks.
    cached_bytes=32 * 1024,
    across_cached_bytes=32 * 1024,
)
