"""How a loss names its maths, and what it makes of its options."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple

from cupyloss._core import options


class Functor(NamedTuple):
    """The maths of a loss: a struct in ``kernels_src/losses/<file>.hip``, and its NumPy version.

    The functor of a row loss declares how many numbers its `Sums` and `Slopes` hold, and the
    compiler checks that. One that declares neither is elementwise, unless it has an `own_problem`.
    """

    file: str
    struct: str
    numpy: Callable[..., Any]
    """See `cupyloss._cpu.losses.Maths`."""
    sums: int = 0
    slopes: int = 0
    first_sweep: Sweep | None = None
    own_problem: type[Any] | None = None
    """For a loss that fits no skeleton: its subclass of `Problem`. Its file is then in
    ``kernels_src/own``, its planner in `cupyloss._plan.own`, and `numpy` takes an `OwnCall`."""
    sees_dtype: bool = False
    """Whether `numpy` also takes the dtype in which the first input is stored."""
    has_costly_merge: bool = False
    """Whether merging two `Sums` costs as much as a few columns do, so that teams stay small."""

    @property
    def reduces_rows(self) -> bool:
        return self.sums > 0


class Sweep(NamedTuple):
    """A row functor that runs first. The main one gets its `Slopes` as each row's prior."""

    struct: str
    sums: int
    slopes: int


class Variant(NamedTuple):
    """The options that shape a plan."""

    flags: tuple[bool | int, ...]
    axis: int | None
    length: int | None
    ignore_index: int | None
    weighs_columns: bool
    has_costly_rows: bool
    functor: Functor | None
    lifts_domains: bool


class Settings(NamedTuple):
    """A loss's options, checked."""

    variant: Variant
    numbers: tuple[float, ...]


def settings(
    *numbers: float,
    flags: tuple[bool | int, ...] = (),
    axis: int | EllipsisType = ...,
    length: int | None = None,
    ignore_index: int | None = None,
    weighs_columns: bool = False,
    has_costly_rows: bool = False,
    functor: Functor | None = None,
    lifts_domains: bool = False,
) -> Settings:
    """Return what a loss's function returns. `axis` and `ignore_index` are checked here.

    Parameters
    ----------
    *numbers
        The functor's members, in order. They travel with each call and compile nothing.
    flags
        The functor's template arguments. Each combination is compiled on its own.
    axis
        The axis along which the rows or the classes lie, if there is one.
    length
        The length that this axis must have.
    weighs_columns
        Whether the functor reads the class weight of every column, and not only the label's.
    has_costly_rows
        Whether merging and finishing a row's sums costs as much as a dozen of its columns.
    functor
        One to use in the place of the loss's usual one.
    lifts_domains
        Whether the inputs may hold any number under these options.
    """
    own_axis = None if axis is ... else options.integer("axis", axis)
    if ignore_index is not None:
        ignore_index = options.integer("ignore_index", ignore_index)
    variant = Variant(
        flags,
        own_axis,
        length,
        ignore_index,
        weighs_columns,
        has_costly_rows,
        functor,
        lifts_domains,
    )
    return Settings(variant, numbers)
