"""The vocabulary in which a loss describes itself to the shared machinery."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from cupyloss._domains import Domain

Array: TypeAlias = Any
"""A CuPy or NumPy array, or anything that becomes one. CuPy ships no types to name here."""
Reduction: TypeAlias = Literal["none", "sum", "mean"]

# Every operand of a loss has a slot, numbered as in kernels_src/skeletons/loss.hip.
LABELS, CLASS_WEIGHT, SAMPLE_WEIGHT, UPSTREAM, DIVISOR, VALUE, HESSIAN, WORKSPACE = range(8)


def input_slot(index: int) -> int:
    return 8 + 2 * index


def gradient_slot(slot: int) -> int:
    """The slot for the gradient of the input in `slot`."""
    return slot + 1


class Role(Enum):
    PREDICTION = auto()
    """Sets the shape and dtype of the call, and has a gradient. Several broadcast together."""
    TARGET = auto()
    """Broadcasts to the prediction. It has a gradient if it is floating."""
    FACTOR = auto()
    """An optional weight that broadcasts to the prediction, 1 when absent. No gradient."""
    LABELS = auto()
    """One class per row."""
    CLASS_WEIGHT = auto()
    """An optional weight per class."""


class Variant(NamedTuple):
    """The options that shape a plan."""

    flags: tuple[bool | int, ...] = ()
    """The functor's template arguments. Each combination is compiled on its own."""
    axis: int | None = None
    """The axis that a row loss reduces. None marks an elementwise loss."""
    ignore_index: int | None = None
    weighs_columns: bool = False
    """Whether the functor reads the class weight of every column, and not only the label's."""
    is_separable: bool = False
    """Whether the sums along a row affect the gradient of the label's column alone."""
    has_dear_rows: bool = False
    """Whether merging and finishing a row's sums costs as much as a dozen of its columns."""


class Settings(NamedTuple):
    """A loss's options, checked."""

    variant: Variant
    numbers: tuple[float, ...] = ()
    """The functor's members in order, which travel with each call and compile nothing."""


class Call(NamedTuple):
    """The arguments of one call. `arrays` follows the order of `Spec.inputs`."""

    arrays: tuple[Array, ...]
    settings: Settings
    reduction: Reduction
    sample_weight: Array
    divisor: Array
    out: Any
    workspace: Array
    check: bool


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    functor: str
    """The struct in ``kernels_src/ops/<name>.hip``."""
    inputs: Mapping[str, Role]
    numpy: Callable[..., Any]
    """The same maths for the CPU: see `cupyloss._cpu.losses.Maths`."""
    has_hessian: bool
    mean_by_weight: bool
    """Whether a mean divides by the labels' class weights, and not by the number of samples."""
    domains: Mapping[int, Domain]
    """By slot, for the inputs that may not hold just any number."""

    @cached_property
    def leader(self) -> str:
        """The name of the first input, which decides where a call runs."""
        return next(iter(self.inputs))

    @cached_property
    def checked(self) -> tuple[int, ...]:
        """The slots of the inputs whose values can be wrong."""
        return (*self.slots_with(Role.LABELS), *self.domains)

    @cached_property
    def slots(self) -> tuple[int, ...]:
        """Each input's slot. The inputs that the functor reads elementwise come first."""
        fixed = {Role.LABELS: LABELS, Role.CLASS_WEIGHT: CLASS_WEIGHT}
        return tuple(fixed.get(role, input_slot(i)) for i, role in enumerate(self.inputs.values()))

    @cached_property
    def roles(self) -> dict[int, Role]:
        return dict(zip(self.slots, self.inputs.values(), strict=True))

    @cached_property
    def streams(self) -> tuple[int, ...]:
        """The slots of the inputs that are read elementwise."""
        return tuple(slot for slot in self.slots if slot >= input_slot(0))

    @cached_property
    def optional(self) -> tuple[int, ...]:
        return self.slots_with(Role.FACTOR, Role.CLASS_WEIGHT)

    @cached_property
    def slot_count(self) -> int:
        return input_slot(len(self.streams))

    @cached_property
    def names(self) -> dict[int, str]:
        """What each slot is called in a message."""
        inputs = dict(zip(self.slots, self.inputs, strict=True))
        return {
            SAMPLE_WEIGHT: "sample_weight",
            UPSTREAM: "grad_output",
            DIVISOR: "divisor",
            VALUE: "out (the loss)",
            HESSIAN: "out (the Hessian)",
            WORKSPACE: "workspace",
            **inputs,
            **{gradient_slot(s): f"out (the gradient of {inputs[s]})" for s in self.streams},
        }

    def slots_with(self, *roles: Role) -> tuple[int, ...]:
        return tuple(slot for slot, role in self.roles.items() if role in roles)
