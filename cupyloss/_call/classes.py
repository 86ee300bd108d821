"""Prepare a call once for a class of sizes: all those for which its code takes the same branches.

Whether a size is prepared directly or filled in from a recording, the result is the same. So the
sizes that came before decide how long a call takes, and never what it launches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from cupyloss._core.replay import compiled
from cupyloss._core.symbols import Symbol, Tape

Sizes: TypeAlias = tuple[tuple[int, ...], ...]
"""Shapes and strides. All that one `BySize` is given have the same numbers of axes."""
_T = TypeVar("_T")

DIRECT_SIZES: float = 2
"""A recording costs as much as a few plans, which a shorter last batch would not pay back."""
_KEPT_SIZES, _KEPT_BRANCHES = 32, 512


class _Branch(NamedTuple):
    replay: Callable[[Sizes], Any]
    exits: dict[int, _Branch]
    """By the test that sizes fail, what to try next."""


class BySize(dict[Sizes, _T]):
    """Maps sizes to ``prepare(sizes)``, a nest of containers and `Sized` objects.

    Threads share it without a lock. At worst two of them record the same class.
    """

    def __init__(self, prepare: Callable[[Sizes], _T]) -> None:
        self._prepare, self._direct = prepare, list[Sizes]()
        self._varying: set[int] = set()
        """The places of the numbers that have been seen to change."""
        self._exits: dict[int, _Branch] = {}
        self.replays: list[Callable[[Sizes], Any]] = []
        """One for each branch."""

    def __missing__(self, sizes: Sizes) -> _T:
        exits, failed = self._exits, 0
        while branch := exits.get(failed):
            replay, exits = branch
            if type(failed := replay(sizes)) is not int:
                prepared: Any = failed
                break
        else:
            prepared = self._prepare_anew(sizes, exits, failed)
        if len(self) >= _KEPT_SIZES:
            self.clear()
        self[sizes] = prepared
        return prepared

    def _prepare_anew(self, sizes: Sizes, exits: dict[int, _Branch], failed: int) -> _T:
        if len(self._direct) < DIRECT_SIZES:
            prepared = self._prepare(sizes)
            self._direct.append(sizes)
            return prepared
        # The class may be known, and so far have been reached by another way.
        known = (replay for replay in dict.fromkeys(self.replays) if type(replay(sizes)) is not int)
        replay = next(known, None) or self._record(sizes)
        exits[failed] = _Branch(replay, {})
        self.replays.append(replay)
        if len(self.replays) > _KEPT_BRANCHES:
            self._exits, self.replays = {}, []
        return replay(sizes)

    def _record(self, sizes: Sizes) -> Callable[[Sizes], Any]:
        for earlier in self._direct:
            pairs = enumerate(zip(_numbers(earlier), _numbers(sizes), strict=True))
            self._varying.update(place for place, (a, b) in pairs if a != b)
        tape, equals = Tape(), dict[int, Symbol]()
        inputs = [tape.input(number) for number in _numbers(sizes)]

        def stand_in(place: int, symbol: Symbol) -> Any:
            if place not in self._varying:
                return int(symbol)
            # Equal lengths are most likely one length, which then needs its tests only once.
            first = equals.setdefault(symbol.value, symbol)
            return first if first == symbol else symbol

        given = _nested([stand_in(*numbered) for numbered in enumerate(inputs)], sizes)
        return compiled(tape, _nested(inputs, sizes), self._prepare(given))


def _numbers(sizes: Sizes) -> Iterator[int]:
    return (number for part in sizes for number in part)


def _nested(numbers: list[Any], like: Sizes) -> Sizes:
    remaining = iter(numbers)
    return tuple(tuple(next(remaining) for _ in part) for part in like)
