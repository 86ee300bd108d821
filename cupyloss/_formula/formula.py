"""A Python function as the maths of a loss, with a functor for each way through it."""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from cupyloss._core.functor import Functor, Settings, settings
from cupyloss._core.options import plain
from cupyloss._formula import hip
from cupyloss._formula.evaluation import maths_of, of_options
from cupyloss._formula.graph import ZERO, Scope, leaf
from cupyloss._formula.program import Leaves, Program
from cupyloss._formula.tracing import (
    ALLOWED,
    Labels,
    Refusal,
    Trace,
    Traced,
    UnknownPrecision,
    result_of,
)

LABELS = "labels"
UNKNOWN = object()
"""An option whose value is not at hand. The functor then tells nothing but the kind of loss."""
_REQUIRED = inspect.Parameter.empty
_LIBRARIES = ("cupyloss.", "numpy.", "scipy.", "cupy.", "cupyx.", "torch.", "jax.")


class _Variant(NamedTuple):
    functor: Functor
    numbers: Callable[..., tuple[float, ...]]
    """It takes the options that are numbers, and returns the functor's members."""
    guards: Callable[..., tuple[Any, ...]]
    answers: tuple[Any, ...]
    """What `guards` must return for this variant to serve."""


class Formula:
    def __init__(self, function: Callable[..., Any], *, has_rows: bool = False) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(
                f"a formula must be a Python function, got {function!r}; options such as link "
                f"go by keyword"
            )
        self.function, self.has_rows = _frozen(function), has_rows
        self.arrays: list[str] = []
        """The names of its positional parameters."""
        self.defaults: dict[str, Any] = {}
        """Of its options. One that must be given has `inspect.Parameter.empty`."""
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                self.defaults[name] = parameter.default
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise self.fault(f"{parameter} has no fixed meaning. Name each array and option")
            elif parameter.default is not parameter.empty:
                raise self.fault(
                    f"an array has no default. If {name} is an option, put * before it"
                )
            else:
                self.arrays.append(name)
        self.has_labels = has_rows and LABELS in self.arrays
        if not self.arrays or (self.has_labels and self.arrays[0] == LABELS):
            raise self.fault("the first parameter must be the predictions")
        self._variants: dict[Hashable, list[_Variant]] = {}

    def functor(self) -> Functor:
        """That for the default options, as far as there are any."""
        return self._find({k: UNKNOWN if x is _REQUIRED else x for k, x in self.defaults.items()})[
            0
        ]

    def settings(self, options: Mapping[str, Any], **more: Any) -> Settings:
        """`options` may lack those that have defaults, and `more` is for `settings`."""
        functor, numbers = self._find({**self.defaults, **options})
        return settings(*numbers, functor=functor, **more)

    def fault(self, message: str, code: CodeType | None = None, line: int = 0) -> TypeError:
        """Return the error for a line of the formula, by default its first."""
        code = code or self.function.__code__
        file, line = code.co_filename, line or code.co_firstlineno
        place = f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'
        return TypeError(f"{self.function.__name__} cannot be a loss: {message}.\n{place.rstrip()}")

    def _find(self, options: Mapping[str, Any]) -> tuple[Functor, tuple[float, ...]]:
        fixed, numbers = {}, {}
        for name in self.defaults:
            value = plain(options[name])
            if value is UNKNOWN:
                return _blank(self.has_rows), ()
            if value is None or isinstance(value, bool | str):
                fixed[name] = value
            elif isinstance(value, int | float):
                numbers[name] = value
            else:
                raise TypeError(
                    f"{name} must be a number, a bool, a string or None, got a "
                    f"{type(value).__name__}: an array must be a positional parameter of "
                    f"{self.function.__name__}"
                )
        given = numbers.values()
        variants = self._variants.setdefault((*fixed.items(), *map(type, given)), [])
        variant = next((x for x in variants if x.guards(*given) == x.answers), None)
        if variant is None:
            variants.append(variant := self._trace(fixed, numbers))
        return variant.functor, variant.numbers(*given)

    def _trace(self, fixed: Mapping[str, Any], numbers: Mapping[str, float]) -> _Variant:
        count = len(self.arrays) - self.has_labels
        leaves = Leaves(count, has_rows=self.has_rows, has_labels=self.has_labels)
        options = [leaf(Scope.OPTIONS) for _ in numbers]
        trace = Trace(leaves, dict(zip(options, numbers.values(), strict=True)))
        arrays: list[Any] = [Traced(trace, x, True) for x in leaves.inputs]
        if self.has_labels:
            arrays.insert(self.arrays.index(LABELS), Labels())
        traced = {name: Traced(trace, x, False) for name, x in zip(numbers, options, strict=True)}
        try:
            value = result_of(self.function(*arrays, **fixed, **traced), trace)
        except UnknownPrecision as error:
            raise self.fault(str(error), *_culprit(error)) from None
        except (TypeError, AttributeError) as error:
            if not isinstance(error, Refusal) and "Traced" not in str(error):
                raise
            message = str(error) if isinstance(error, Refusal) else f"{error}. {ALLOWED}"
            raise self.fault(message, *_culprit(error)) from None
        program = Program(value, leaves)
        return _Variant(
            _functor(program),
            of_options(program.numbers, options),
            of_options(list(trace.guards), options),
            tuple(trace.guards.values()),
        )


def _functor(program: Program) -> Functor:
    file = "rows" if program.leaves.has_rows else "elements"
    return Functor(file, hip.STRUCT, maths_of(program), **hip.source_of(program)._asdict())


@cache
def _blank(has_rows: bool) -> Functor:
    return _functor(Program(ZERO, Leaves(1, has_rows=has_rows, has_labels=False)))


def _culprit(error: Exception) -> tuple[Any, ...]:
    """The innermost code and line that are the user's own, if the error has passed any."""
    own = [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)
    ]
    return own[-1] if own else ()


def _frozen(function: FunctionType) -> FunctionType:
    """Return a copy that keeps the present values of the variables around it.

    A formula is traced again for other options, and on each worker of a cluster. All those traces
    must be of one loss, whatever has been assigned since.
    """
    scope = function.__globals__
    names = {"__name__", "__package__", "__builtins__", *_names(function.__code__)}
    cells = tuple(map(_copied, function.__closure__ or ()))
    copy = FunctionType(
        function.__code__,
        {x: scope[x] for x in names if x in scope},
        function.__name__,
        None,
        cells,
    )
    for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def _copied(cell: CellType) -> CellType:
    """One that is still empty stays so, and its name is then reported as undefined."""
    return CellType() if cell == CellType() else CellType(cell.cell_contents)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
