"""The implementations that are timed. Each is imported only by the process that runs it."""

from __future__ import annotations

import functools
import importlib

from asv_bench.devices import get_device
from asv_bench.peers.base import Peer

_CLASSES = {"cupyloss": "ours.Cupyloss"}


@functools.cache
def get_peer(name: str, kind: str) -> Peer:
    module, _, attribute = _CLASSES[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)(get_device(kind))
