"""Plan the search of a boolean mask for the positions at which it is set."""

from __future__ import annotations

import struct

from cupyloss._core.layout import Layout, axes_of, ceil_div, merge_axes
from cupyloss._core.workspace import Workspace
from cupyloss._plan.device import Device
from cupyloss._plan.launches import MAX_BLOCKS, Config, Kernel, Launch, Plan
from cupyloss._plan.packing import (
    pack,
    space,
)

DEPTH = 16
ARGUMENTS = struct.Struct("3Q")


def plans(mask: Layout, device: Device) -> tuple[int, Plan, Plan]:
    """Return the number of tiles, the plan that counts in each, and the plan that writes."""
    axes = merge_axes(axes_of(mask.shape, [mask.strides])[::-1], 1)
    threads = device.block()
    tiles = ceil_div(mask.size, threads * DEPTH)
    geometry, nbytes, offsets = pack({"cells": space(axes), "tiles": tiles})

    def plan(purpose: str, *, writes: bool) -> Plan:
        config: Config = {
            "Index": device.index_type(mask.size),
            "kRank": len(axes),
            "kDepth": DEPTH,
            "kWrites": writes,
        }
        files, members = ("scatter/mask.hip",), tuple(config.items())
        kernel = Kernel("mask", files, "Mask", members, threads, nbytes, ARGUMENTS.size, offsets)
        launch = Launch(purpose, kernel, min(tiles, MAX_BLOCKS), (threads, 1), 0, geometry)
        return Plan("mask", tuple(axes), (launch,), Workspace({}))

    return tiles, plan("count each tile", writes=False), plan("write positions", writes=True)
