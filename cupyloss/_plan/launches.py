"""What a planner hands back, and how it picks a strategy. Nothing here holds a buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from cupyloss._core.layout import Axis
from cupyloss._core.workspace import Workspace

Config: TypeAlias = dict[str, Any]
"""The members of a kernel's ``Config``: a string names a type, and anything else is a constant."""
_Call = TypeVar("_Call")
_Planned = TypeVar("_Planned")

MAX_BLOCKS = 1 << 21
"""HIP needs grid x block < 2^32. Kernels loop over whatever a grid of this size leaves."""


class Skeleton(NamedTuple):
    """A class template that takes ``Config``, and has ``Geometry``, ``Arguments`` and ``run``."""

    file: str
    struct: str


@dataclass(frozen=True)
class Kernel:
    """One variant of a skeleton. This is the compile key: it holds no sizes and no options."""

    name: str
    files: tuple[str, ...]
    skeleton: str
    config: tuple[tuple[str, str | int | bool], ...]
    max_threads: int
    geometry_bytes: int
    argument_bytes: int
    members: tuple[tuple[str, int], ...] = ()
    """The name and offset of each member that the host packs into ``Geometry``."""
    text: str = ""
    """Generated source, which follows the files."""

    @property
    def cluster(self) -> int:
        """How many blocks run together. A grid is a multiple of them."""
        return int(dict(self.config).get("kCluster", 1))


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its second argument, the addresses and numbers, comes with the call."""

    purpose: str
    kernel: Kernel
    blocks: int
    threads: tuple[int, int]
    shared: int
    """Bytes of dynamic shared memory."""
    geometry: bytes


@dataclass(frozen=True)
class Plan:
    """The launches of one call, in order."""

    strategy: str
    axes: tuple[Axis, ...]
    """The merged axes, fastest first: each one's length and the operands' strides in bytes."""
    launches: tuple[Launch, ...]
    workspace: Workspace
    """The sub-buffers that these launches use."""
    shares_workspace: bool = False
    """Whether a backward pass takes up what the forward pass has left there."""


def constants(config: Config) -> tuple[tuple[str, str | int | bool], ...]:
    """A class of sizes has one set of kernels, so this fixes any symbol that is compiled in."""
    return tuple((name, x if isinstance(x, str | int) else int(x)) for name, x in config.items())


class Strategy(NamedTuple, Generic[_Call, _Planned]):
    name: str
    applies: Callable[[_Call], Any]
    """Returns what `plan` needs to know, or something false where the strategy does not pay."""
    plan: Callable[[_Call, Any], _Planned]


def plan_with_first(
    table: Sequence[Strategy[_Call, _Planned]], call: _Call
) -> tuple[str, _Planned]:
    """The last strategy of a table applies to every call."""
    strategy, choice = next((s, choice) for s in table if (choice := s.applies(call)))
    return strategy.name, strategy.plan(call, choice)
