"""How a head describes itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cupyloss._api.loss import Loss
from cupyloss._core.operands import Direction, Operand
from cupyloss._core.options import is_number
from cupyloss._core.spec import Shared, Spec

STUDENT = ("hidden", "linear_weight", "linear_bias")
TEACHER = ("teacher_hidden", "teacher_weight", "teacher_bias")


class Objective(NamedTuple):
    """What a head's function makes of its options.

    Before any scale or temperature, a token's gradient by a logit is at most ``steepness``, times
    the largest class weight. If its layer has a `growth`, it may be ``1 + growth * loss`` more.
    """

    options: Mapping[str, Any]
    """Those that the row loss gets as they are."""
    steepness: float = 1.0
    growth: tuple[float, float] = (0.0, 0.0)
    """For the student and for the teacher."""
    weighs_all_words: bool = False
    """If so, a token has a loss even if its label's class weight is 0."""
    chained_vectors: int = 0
    """If a tail follows the head, the floats that both need for each token, beside the blocks."""


class HeadSpec(Spec):
    """Its functor is that of its row loss. Its inputs are those of its layers, or else logits."""

    size_takes_wrt = True
    has_tail = False
    """Whether it is the head of a chain, so that all its results get an upstream gradient."""

    def __init__(
        self,
        declare: Callable[..., Any],
        row_loss: Loss[...],
        inputs: Mapping[str, Operand],
        slices: Callable[..., Any] | None,
    ) -> None:
        """`slices` makes the `Rows` that take the vocabulary a slice at a time, if any can."""
        row = row_loss._spec
        super().__init__(declare, row.functor, inputs, results=len(row.values))
        self.row_loss, self.slices, self.has_hessian = row_loss, slices, False
        self.layers = [names for names in (STUDENT, TEACHER) if names[0] in inputs]
        self.works_in_place = not self.layers
        # A head with no layer shares its name with its row loss.
        self.key = self.name if self.layers else f"{self.name}(ids)"
        self.argmax = self.slot_count
        """The slot of the likeliest words."""
        self.names[self.argmax] = "out (the argmax)"
        self.constants = [k for k, x in inputs.items() if x.direction is Direction.CONSTANT]

    def is_array(self, name: str, value: Any) -> bool:
        """Whether an argument is to be made an array. A divisor that is a number stays one."""
        if name in self.inputs:
            return value is not None or not self.inputs[name].is_optional
        is_factor = name == "sample_weight" or (name == "divisor" and not is_number(value))
        return is_factor and value is not None

    def name_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return every argument by its name, and under "objective" what the function returns."""
        objective = self.declare(*args, **kwargs)
        for name in kwargs.keys() - self._defaults.keys() - Shared.__optional_keys__:
            raise TypeError(f"{self.name}() got an unexpected keyword argument {name!r}")
        # The compiler of PyTorch 2.9 takes every `zip` that names `strict` for a strict one.
        positional = dict(zip(self.parameters[: len(args)], args, strict=True))
        return {**self._defaults, **positional, **kwargs, "objective": objective}

    def _fault(self) -> str | None:
        """A head's arrays go to no kernel, so the slots' limits do not bind it."""
        return None
