"""NVIDIA's cards. The thresholds were timed on an H100 and an H200."""

from cupyloss._plan.tuning.fields import Tuning

NVIDIA = Tuning(
    max_threads=1024,
    resident_threads=1024,
    sector_bytes=32,
    line_bytes=128,
    shared_banks=32,
    # A cluster cannot span two groups of multiprocessors, and a group has at most 18.
    cluster_shares=(1, 1, 0.88, 0.79),
    block_threads=256,
    small_block_threads=128,
    one_block_elements=32,
    summing_blocks=32,
    flight_bytes=64,
    half_flight_bytes=96,
    reading_flight_bytes=32,
    element_blocks=(16, 8, 24),
    element_tile_bytes=16 * 1024,
    row_depth=(4, 2, 2),
    streaming_depth=(4, 2, 1),
    kept_row_columns=2048,
    cached_bytes=64 * 1024,
    row_tile_bytes=24 * 1024,
    across_cached_bytes=48 * 1024,
    small_cells=4096,
    streamed_write_bytes=1024,
)
