"""Plan the search of a boolean mask for the positions at which it is set."""

from __future__ import annotations

import struct

from cupyloss._layout import Layout, axes_of, ceil_div, merge_axes
from cupyloss._plan import Device, Launch, Plan
from cupyloss._planners.packing import MAX_BLOCKS, index_type, pack, space
from cupyloss._source import Kernel
from cupyloss._workspace import Workspace

THREADS, DEPTH = 256, 16
ARGUMENTS = struct.Struct("3Q")


def plans(mask: Layout, device: Device) -> tuple[int, Plan, Plan]:
    """Return the number of tiles, the plan that counts in each, and the plan that writes."""
    axes = merge_axes(axes_of(mask.shape, [mask.strides])[::-1], 1)
    threads = min(THREADS, device.max_threads)
    tiles = ceil_div(mask.size, threads * DEPTH)
    geometry = pack([space(axes), tiles])

    def plan(purpose: str, *, writes: bool) -> Plan:
        config: dict[str, str | int | bool] = {
            "Index": index_type(device, mask.size),
            "kRank": len(axes),
            "kDepth": DEPTH,
            "kWrites": writes,
        }
        files, members = ("skeletons/mask.hip",), tuple(config.items())
        kernel = Kernel("mask", files, "Mask", members, threads, len(geometry), ARGUMENTS.size)
        launch = Launch(purpose, kernel, min(tiles, MAX_BLOCKS), (threads, 1), 0, geometry)
        return Plan("mask", tuple(axes), (launch,), Workspace({}))

    return tiles, plan("count each tile", writes=False), plan("write positions", writes=True)
