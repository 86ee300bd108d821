"""All that the shared machinery knows of a loss, and the arguments of one call of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from numpy.typing import DTypeLike

from cupyloss._core import options
from cupyloss._core.domains import Domain
from cupyloss._core.functor import Functor, Settings
from cupyloss._core.links import Link
from cupyloss._core.operands import Array, Classes, Direction, Extent, Operand
from cupyloss._core.rewrite import BOUNDS, Rewrite
from cupyloss._core.slots import (
    CLASS_WEIGHT,
    DIVISOR,
    FIRST_INPUT,
    HESSIAN,
    LABELS,
    SAMPLE_WEIGHT,
    UPSTREAM,
    VALUE,
    WORKSPACE,
    gradient_slot,
)

Reduction: TypeAlias = Literal["none", "sum", "mean"]


class Shared(TypedDict, total=False):
    """The keywords that every loss takes. `Call` has their defaults."""

    sample_weight: Array
    divisor: Array
    out: Any
    workspace: Array
    check: bool
    dtype: DTypeLike | None


class Call(NamedTuple):
    """The arguments of one call. `arrays` follows the order of `Spec.inputs`."""

    arrays: tuple[Array, ...]
    settings: Settings
    reduction: Reduction
    sample_weight: Array = None
    divisor: Array = None
    out: Any = None
    workspace: Array = None
    check: bool = False
    dtype: DTypeLike | None = None


class Spec:
    function: Callable[..., Any]
    """The public loss, once it has been made."""
    works_in_place = True
    """Whether a gradient may overwrite its own input."""
    size_takes_wrt = False
    """Whether the workspace depends on which gradients are wanted."""

    def __init__(
        self,
        declare: Callable[..., Settings],
        functor: Functor,
        inputs: Mapping[str, Operand],
        *,
        results: int = 1,
        mean_by_weight: bool = False,
        link: Link | None = None,
        rewrite: Rewrite | None = None,
        on_dask: Callable[..., Any] | None = None,
        product: Functor | None = None,
    ) -> None:
        """`declare` has the loss's name and signature, and checks its options."""
        self.name, self.functor, self.inputs = declare.__name__, functor, inputs
        self.module = declare.__module__ if self.name.startswith("_") else "cupyloss"
        self.title = self.name
        """What users call it, below an adapter's package. A private loss serves a public one."""
        self.qualname = self.name
        """With `module`, where pickle finds the loss."""
        self.leader = next(iter(inputs))
        """The name of the first input, which decides where a call runs."""
        self.has_hessian = hasattr(functor.numpy, "hessian")
        self.product = product
        """For a row loss that has `hvp`: a functor that takes the same options and the vector as a
        last input, and whose gradient by the first input is the product."""
        self.mean_by_weight = mean_by_weight
        """Whether a mean divides by the class weights of the labels that are not ignored."""
        self.link = link
        """What its scores estimate, if it suits boosted trees."""
        self.rewrite = rewrite
        """For a loss that must look at the values of its arrays before a call is planned."""
        self.on_dask = on_dask
        """For a loss whose blocks are not independent. It takes the `Request`, the `Call` and the
        upstream gradient, and returns lazy results."""

        self.declare = declare
        parameters = [
            p for p in inspect.signature(declare).parameters.values() if p.kind != p.VAR_KEYWORD
        ]
        self.parameters = [p.name for p in parameters]
        self._defaults: dict[str, Any] = {"reduction": "none"}
        self._defaults |= {p.name: p.default for p in parameters}
        self.stand_ins: dict[str, Any] = {
            p.name: 1.0 for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty
        }
        """What options are taken for where only a call's shapes count, if not their defaults."""
        self.may_be_options = [x for x in inputs if isinstance(self._defaults.get(x), float)]
        self._assign_slots(results)
        if fault := self._fault():
            raise TypeError(f"{self.name} cannot be defined: {fault}")
        self.key = self.name
        """Stands for the loss in the graphs of other libraries. Two formulas may share a name."""
        self.adapted: dict[str, Callable[..., Any]] = {}
        """By the name of a framework, what its `wrap` returns."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        settings = self.declare(*args, **kwargs)
        given, shared = self._defaults | dict(zip(self.parameters, args, strict=False)), {}
        for name, value in kwargs.items():
            if name in Shared.__optional_keys__:
                shared[name] = value
            elif name in self.parameters:
                given[name] = value
            elif name == BOUNDS:
                settings = settings._replace(variant=settings.variant._replace(bounds=value))
            else:
                raise TypeError(f"{self.name}() got an unexpected keyword argument {name!r}")
        for name in self.may_be_options:
            # As a number it is among the settings, and needs no array.
            if options.is_number(given[name]):
                given[name] = None
        return Call(tuple(map(given.get, self.inputs)), settings, given["reduction"], **shared)

    @property
    def has_hvp(self) -> bool:
        return bool(self.product) or (self.has_hessian and self.functor.is_elementwise)

    def takes(self, keyword: str) -> bool:
        return keyword in self.parameters

    def slots_with(self, *directions: Direction) -> tuple[int, ...]:
        return tuple(slot for slot, x in self.operands.items() if x.direction in directions)

    def slots_of(self, names: Iterable[str]) -> list[int]:
        slots = {name: slot for slot, name in self.names.items()}
        return [slots[name] for name in names]

    def _assign_slots(self, results: int) -> None:
        extents = [x.extent for x in self.inputs.values() if not isinstance(x.domain, Classes)]
        end = FIRST_INPUT + 2 * extents.count(Extent.ELEMENT)
        self.streams = tuple(range(FIRST_INPUT, end, 2))
        """The slots of the inputs that have a number for every element."""
        streams, later = iter(self.streams), count(end)

        def slot_of(operand: Operand) -> int:
            if isinstance(operand.domain, Classes):
                return LABELS
            if operand.extent is Extent.CLASS:
                return CLASS_WEIGHT
            return next(streams if operand.extent is Extent.ELEMENT else later)

        self.slots = tuple(map(slot_of, self.inputs.values()))
        self.operands = dict(zip(self.slots, self.inputs.values(), strict=True))
        self.row_inputs = tuple(slot for slot in self.slots if slot >= end)
        pairs = [(VALUE, UPSTREAM), *((next(later), next(later)) for _ in range(1, results))]
        self.values = tuple(value for value, _ in pairs)
        self.upstreams = tuple(upstream for _, upstream in pairs)
        self.slot_count = next(later)

        self.optional = tuple(slot for slot, x in self.operands.items() if x.is_optional)
        self.checked = tuple(slot for slot, x in self.operands.items() if x.domain is not None)
        """The slots of the inputs whose values can be wrong."""
        self.domains = {
            s: x.domain for s, x in self.operands.items() if isinstance(x.domain, Domain)
        }
        inputs = dict(zip(self.slots, self.inputs, strict=True))
        self.names = {
            SAMPLE_WEIGHT: "sample_weight",
            DIVISOR: "divisor",
            HESSIAN: "out (the Hessian)",
            WORKSPACE: "workspace",
            **inputs,
            **{gradient_slot(s): f"out (the gradient of {inputs[s]})" for s in self.streams},
        }
        """What each slot is called in a message."""
        for number, (value, upstream) in enumerate(pairs):
            self.names[value] = f"out (result {number})" if results > 1 else "out (the loss)"
            self.names[upstream] = f"grad_output[{number}]" if results > 1 else "grad_output"

    def _fault(self) -> str | None:
        """What the kernels could not give this loss, and would read as 0 or 1 instead."""
        first = self.inputs[self.leader]
        has_rows = not self.functor.is_elementwise
        others = [x for x in self.inputs.values() if x.extent is not Extent.ELEMENT]
        faults = {
            "every input must be a parameter": not self.inputs.keys() <= set(self.parameters),
            "the first input must be a prediction": first.direction is not Direction.PREDICTION,
            "it may have one array of labels and one of class weights": (
                len(self.operands) < len(self.inputs)
            ),
            "only inputs with a number for every element can have a gradient": any(
                x.direction is not Direction.CONSTANT for x in others
            ),
            "a single number is an option, and no input": any(
                x.extent is Extent.SCALAR for x in others
            ),
            "class weights can have no domain": CLASS_WEIGHT in self.domains,
            "a row functor must declare its sums and its slopes": (
                self.functor.reduces_rows != (self.functor.slopes > 0)
            ),
            "only a row functor can have class weights, an input for each row, several results "
            "or a first sweep": not has_rows
            and bool(
                CLASS_WEIGHT in self.slots
                or self.row_inputs
                or self.values[1:]
                or self.functor.first_sweep
            ),
            "an elementwise functor with labels can have only one input with a gradient": (
                not has_rows
                and LABELS in self.slots
                and len(self.slots_with(Direction.PREDICTION, Direction.TARGET)) > 1
            ),
            "a row functor's inputs cannot be left out, but for class weights": has_rows
            and any(slot != CLASS_WEIGHT for slot in self.optional),
            "a row functor's labels must all be classes": has_rows
            and any(isinstance(x.domain, Classes) and x.domain.extra for x in others),
            "several results cannot be reduced": (len(self.values) > 1 and self.takes("reduction")),
            "a mean by weight needs labels": self.mean_by_weight and LABELS not in self.slots,
        }
        return next((fault for fault, is_found in faults.items() if is_found), None)
