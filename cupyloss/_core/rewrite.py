"""How a loss may look at the values of its arrays before a call is checked and planned.

A `Problem` sees layouts only. That is too little for arrays that come in a second form, such as
labels in one run, and for scratch memory that should follow the lengths of the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

from cupyloss._core.blocks import NDArray
from cupyloss._core.layout import Shape
from cupyloss._core.operands import Array

BOUNDS = "_bounds"
"""The name under which a rewrite passes `Variant.bounds`."""


class Reader(Protocol):
    """What a rewrite may do with an argument, from whichever library. A `name` is for messages."""

    def shape(self, name: str, value: Array) -> Shape: ...

    def is_on_gpu(self, value: Array) -> bool: ...

    def may_wait(self, value: Array) -> bool:
        """Whether an array on the GPU can be read now, which a graph capture forbids."""

    def read(self, name: str, value: Array) -> NDArray:
        """Return the values on the host, after a wait if they are on the GPU."""

    def take(self, name: str, value: Array, positions: NDArray) -> Array:
        """Return ``value[positions]``."""


Rewrite: TypeAlias = Callable[[Mapping[str, Any], Reader], dict[str, Any]]
"""Takes a call's unchecked arguments by name, all inputs among them, and returns those to change.

Every call goes through it before any cache is consulted, and may go through it twice.
"""
