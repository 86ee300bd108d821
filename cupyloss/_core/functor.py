"""How a loss names its maths, and what it makes of its options."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any, NamedTuple

from cupyloss._core import options
from cupyloss._core.layout import Shape


class Functor(NamedTuple):
    """The maths of a loss: a struct in the kernel file `source`, and its NumPy version.

    The functor of a row loss declares how many numbers its `Sums` and `Slopes` hold, and the
    compiler checks that. One that declares neither is elementwise, unless it has its `own` kernels.
    """

    file: str
    struct: str
    numpy: Callable[..., Any]
    """See `cupyloss._cpu.losses.Maths`."""
    sums: int = 0
    slopes: int = 0
    first_sweep: Sweep | None = None
    own: Own | None = None
    sees_dtype: bool = False
    """Whether `numpy` also takes the dtype in which the first input is stored."""
    has_costly_merge: bool = False
    """Whether merging two `Sums` costs as much as a few columns do, so that teams stay small."""
    reads_columns: bool = True
    """False if it needs only the label's column of a row."""
    text: str = ""
    """The structs of a formula, which are generated. Its file holds only what they build on."""

    @property
    def reduces_rows(self) -> bool:
        return self.sums > 0

    @property
    def is_elementwise(self) -> bool:
        return not (self.reduces_rows or self.own)

    @property
    def source(self) -> str:
        """The path of its file in ``kernels_src``."""
        return f"{'own' if self.own else 'formula' if self.text else 'losses'}/{self.file}.hip"

    def samples(self, variant: Variant, shape: Shape, axis: int | None) -> dict[int, int]:
        """The axes of a call that the unreduced loss keeps, each with its length there."""
        if self.own and self.own.samples:
            return self.own.samples(variant, shape, axis)
        return {i: n for i, n in enumerate(shape) if i != axis or self.is_elementwise}


class Own(NamedTuple):
    """What a loss brings if it fits no skeleton. Its `Functor.numpy` then takes an `OwnCall`."""

    problem: type[Any]
    """Its subclass of `Problem`."""
    plan: Callable[[Any], Any]
    """Takes a `Builder`, and returns its `Plan`."""
    buffers: Callable[[Any], dict[str, int]] = lambda problem: {}
    """The most bytes that any method needs in each sub-buffer of the workspace, on any GPU."""
    samples: Callable[[Variant, Shape, int | None], dict[int, int]] | None = None
    """See `Functor.samples`. By default there is a sample for each row along the axis."""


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
    bounds: tuple[int, ...] = ()
    """What the loss's rewrite has learnt from the values of its arrays, for its planner."""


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
