"""How a loss describes each of its inputs."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from cupyloss._core.domains import NON_NEGATIVE, PROBABILITY, SIGN, Domain

Array: TypeAlias = Any
"""A CuPy or NumPy array, or anything that becomes one. CuPy ships no types to name here."""


class Extent(Enum):
    """What an array has one number for."""

    ELEMENT = auto()
    ROW = auto()
    """It has the shape of the predictions without the axis of the loss."""
    CLASS = auto()
    """It has that axis alone."""
    SCALAR = auto()


class Direction(Enum):
    """Whether a gradient flows back to an input."""

    PREDICTION = auto()
    """It does by default. The predictions set the shape and the dtype of the call."""
    TARGET = auto()
    """It does on request, if the input is floating. It broadcasts to the predictions."""
    CONSTANT = auto()


class Classes(NamedTuple):
    """The domain of labels: the indices of the classes, and `extra` more that mean none of them."""

    extra: int = 0


class Operand(NamedTuple):
    extent: Extent
    direction: Direction
    domain: Domain | Classes | None = None
    is_optional: bool = False
    """If it is not given, it reads as 1."""
    is_distribution: bool = False
    """Whether it describes a distribution over the classes, and so cannot repeat along them."""


PREDICTIONS = Operand(Extent.ELEMENT, Direction.PREDICTION)
TARGETS = Operand(Extent.ELEMENT, Direction.TARGET)
PROBABILITIES = TARGETS._replace(domain=PROBABILITY)
DISTRIBUTIONS = TARGETS._replace(is_distribution=True)
NON_NEGATIVES = TARGETS._replace(domain=NON_NEGATIVE)
SIGNS = TARGETS._replace(domain=SIGN)
ELEMENT_WEIGHTS = Operand(Extent.ELEMENT, Direction.CONSTANT, is_optional=True)
CLASS_WEIGHTS = Operand(Extent.CLASS, Direction.CONSTANT, is_optional=True)
CLASS_LABELS = Operand(Extent.ROW, Direction.CONSTANT, Classes())
LABEL_LISTS = CLASS_LABELS._replace(extent=Extent.ELEMENT)
