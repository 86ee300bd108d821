"""Every private name of CuPy that is used. Only a call in a graph capture comes here."""

from __future__ import annotations

from typing import Any


def owned_by_graph(stream: Any) -> list[object] | None:
    """Of a stream that has begun a capture, the list that `end_capture` hands to the Graph.

    CuPy's public way into this list, `launch_host_func`, would call Python at every replay, and
    is refused on ROCm.
    """
    return stream._graph_host_funcargs
