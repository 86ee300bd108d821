"""Which results a method returns, and in what structure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter
from typing import Any, TypeAlias

from cupyloss._core.operands import Array, Direction
from cupyloss._core.slots import HESSIAN, UPSTREAM, gradient_slot
from cupyloss._core.spec import Spec

Structure: TypeAlias = "int | tuple[Structure, ...]"
Wrt: TypeAlias = str | tuple[str, ...] | list[str] | None
Assemble: TypeAlias = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Request:
    """Compared by identity, which makes it the cheapest part of a plan's key."""

    spec: Spec
    method: str
    structure: Structure
    """The return value, with a slot in the place of each array."""
    positive: bool = False
    wrt: str | tuple[str, ...] | None = None
    """As the caller gave it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return request_for, (self.spec, self.method, self.wrt, self.positive)

    @cached_property
    def names(self) -> dict[int, str]:
        """What each slot is called in a message. `hvp` has its vector for an upstream gradient."""
        own = {UPSTREAM: "vector", HESSIAN: "out"} if self.method == "hvp" else {}
        return self.spec.names | own

    @cached_property
    def has_derivatives(self) -> bool:
        return self.method != "value"

    @cached_property
    def results(self) -> tuple[int, ...]:
        return tuple(_leaves(self.structure))

    @cached_property
    def assemble(self) -> Assemble:
        """Makes the return value of a call's operands, by slot."""
        return assembler(self.structure)

    @cached_property
    def differentiated(self) -> tuple[int, ...]:
        """The slots of the inputs whose gradients are wanted."""
        return tuple(slot for slot in self.spec.streams if gradient_slot(slot) in self.results)


def request_for(spec: Spec, method: str, wrt: Wrt = None, positive: bool = False) -> Request:
    if isinstance(wrt, list):
        wrt = tuple(wrt)
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    if wrt is not None and not all(isinstance(name, str) for name in names):
        raise TypeError(f"wrt must be an input's name or a tuple of names, got {wrt!r}")
    return _request(spec, method, wrt, positive)


@cache
def _request(spec: Spec, method: str, wrt: str | tuple[str, ...] | None, positive: bool) -> Request:
    values, gradients = one_or_all(spec.values), _gradients(spec, wrt)
    structures: dict[str, Structure] = {
        "value": values,
        "backward": gradients,
        "value_and_grad": (values, gradients),
    }
    if spec.has_hessian:
        structures["grad_and_hessian"] = (gradient_slot(spec.slots[0]), HESSIAN)
    if spec.has_hvp and not spec.product:
        structures["hvp"] = HESSIAN
    if method not in structures:
        raise ValueError(f"method must be one of {list(structures)}, got {method!r}")
    return Request(spec, method, structures[method], positive, wrt)


def _gradients(spec: Spec, wrt: str | tuple[str, ...] | None) -> Structure:
    if wrt is None:
        return one_or_all(tuple(map(gradient_slot, spec.slots_with(Direction.PREDICTION))))
    slots = spec.slots_with(Direction.PREDICTION, Direction.TARGET)
    known = {spec.names[slot]: gradient_slot(slot) for slot in slots}
    names = (wrt,) if isinstance(wrt, str) else wrt
    if not names or len(set(names)) < len(names) or not known.keys() >= set(names):
        raise ValueError(f"wrt must name one or more of {list(known)}, each once, got {wrt!r}")
    return known[wrt] if isinstance(wrt, str) else tuple(known[name] for name in names)


def one_or_all(members: Sequence[Any]) -> Any:
    """A single result or upstream gradient stands bare, and several are a tuple."""
    return members[0] if len(members) == 1 else tuple(members)


def _leaves(structure: Structure) -> Iterator[int]:
    if isinstance(structure, int):
        yield structure
    else:
        for part in structure:
            yield from _leaves(part)


def take_apart(structure: Structure, out: Any, operands: dict[int, Array]) -> None:
    """Put each array of `out` into its slot of `operands`."""
    if out is None:
        return
    is_sequence = isinstance(out, tuple | list)
    if isinstance(structure, int) and not is_sequence:
        operands[structure] = out
    elif isinstance(structure, tuple) and is_sequence and len(out) == len(structure):
        for part, entry in zip(structure, out, strict=True):
            take_apart(part, entry, operands)
    else:
        wanted = "one array" if isinstance(structure, int) else f"a tuple of {len(structure)}"
        got = f"a {type(out).__name__} of {len(out)}" if is_sequence else "one array"
        raise TypeError(
            f"out must have the structure that the call returns, with None for what is to be "
            f"allocated: expected {wanted}, got {got}"
        )


def assembler(structure: Structure, find: Callable[[int], int] = int) -> Assemble:
    """Return what makes a return value of a call's arrays, where slot s is at ``find(s)``."""
    if isinstance(structure, int):
        return itemgetter(find(structure))
    if len(structure) > 1 and all(isinstance(part, int) for part in structure):
        return itemgetter(*map(find, _leaves(structure)))
    parts = [assembler(part, find) for part in structure]
    return lambda arrays: tuple([part(arrays) for part in parts])
