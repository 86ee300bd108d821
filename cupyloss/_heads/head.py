"""The arguments of one call of a head, checked."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from cupyloss._api.loss import Loss
from cupyloss._core import dtypes, options, results
from cupyloss._core.layout import DType, Shape, broadcasts_to
from cupyloss._core.operands import Array
from cupyloss._heads.library import Library

STUDENT = ("hidden", "linear_weight", "linear_bias")
TEACHER = ("teacher_hidden", "teacher_weight", "teacher_bias")
ARRAYS = (*STUDENT, *TEACHER, "labels", "weight", "sample_weight", "divisor")
REQUIRED = (*STUDENT[:2], *TEACHER[:2], "labels")
"""Where a head takes one of these, it cannot be None."""
MAY_UPLOAD = ("labels", "weight")
# A kernel reads a label as a float32 when the vocabulary comes in slices.
MAX_SLICED_WORDS = 2**24


class Objective(NamedTuple):
    """The row loss that follows the layer, and those options that it gets as they are."""

    loss: Loss[...]
    options: Mapping[str, Any]


class Shards(Protocol):
    """The processes that each hold a slice of the vocabulary."""

    first: int
    total: int

    def gather(self, x: Array) -> Array:
        """Return every process's `x`, along a new first axis."""

    def add_up(self, x: Array) -> None:
        """Replace `x` by its sum over the processes."""


class Head:
    def __init__(
        self,
        objective: Objective,
        library: Library,
        given: Mapping[str, Any],
        *,
        shards: Shards | None = None,
        storage: DType | None = None,
    ) -> None:
        """`given` has each array as one of `library`. The logits may be given a `storage`."""
        self.loss, self.options = objective
        self.library, self.shards = library, shards
        self.arrays: dict[str, Array] = {k: given[k] for k in ARRAYS if given.get(k) is not None}
        self.layers = [names for names in (STUDENT, TEACHER) if names[0] in self.arrays]
        self.results = len(self.loss._spec.values)
        self.reduction = given.get("reduction", "mean" if self.results == 1 else "none")
        options.check_reduction(self.reduction)
        self.max_memory = _bytes(given.get("max_memory", 2**32))
        ignored = given.get("ignore_index")
        self.ignore_index = None if ignored is None else options.integer("ignore_index", ignored)
        self.check = options.checking(given.get("check", False))

        for name, array in self.arrays.items():
            dtypes.check_real(name, library.dtype(array))
        self.shape: Shape = tuple(self.arrays["hidden"].shape[:-1])
        """That of the tokens."""
        self._check_layers()
        self.words: int = self.arrays["linear_weight"].shape[0]
        self.vocabulary = shards.total if shards else self.words
        self._check_the_rest()

        factors = [library.dtype(self.arrays[name]) for names in self.layers for name in names[:2]]
        dtype = results.checked_dtype(given.get("dtype"))
        self.storage = storage or dtypes.promote(factors)
        """The dtype of the factors and of the logits."""
        if dtype is not None and dtype == dtypes.FLOAT64:
            self.storage = dtypes.FLOAT64
        self.real = dtypes.arithmetic(self.storage)
        is_wide = self.reduction != "none" or self.results > 1
        self.value_dtype = results.value_dtype([self.storage], dtype, is_wide=is_wide)

    @property
    def tokens(self) -> int:
        return prod(self.shape)

    def gradient_dtype(self, name: str) -> DType:
        return dtypes.floating(self.library.dtype(self.arrays[name]))

    def checked_wrt(self, wrt: Any) -> tuple[str, ...]:
        known = [name for names in self.layers for name in names if name in self.arrays]
        if wrt is None:
            return tuple(name for name in STUDENT if name in known)
        names = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,)
        if not names or not all(x in known for x in names) or len(set(names)) < len(names):
            raise ValueError(f"wrt must name one or more of {known}, each once, got {wrt!r}")
        return names

    def check_broadcast(self, name: str, array: Array, shape: Shape) -> None:
        if not broadcasts_to(tuple(array.shape), shape):
            raise ValueError(
                f"{name} must broadcast to shape {shape}, got shape {tuple(array.shape)}"
            )

    def _check_layers(self) -> None:
        words = tuple(self.arrays["linear_weight"].shape[:1])
        for hidden, weight, bias in self.layers:
            own, matrix = (tuple(self.arrays[name].shape) for name in (hidden, weight))
            if not own or own[:-1] != self.shape:
                raise ValueError(f"{hidden} must have shape {(*self.shape, 'width')}, got {own}")
            if matrix != (*words, own[-1]) or len(matrix) != 2 or not own[-1]:
                raise ValueError(
                    f"{weight} must have shape (vocabulary, width), with the vocabulary of "
                    f"linear_weight and the width of {hidden} {own}, which is not 0, got {matrix}"
                )
            if bias in self.arrays and tuple(self.arrays[bias].shape) != words:
                raise ValueError(
                    f"{bias} must have shape {words}, got {tuple(self.arrays[bias].shape)}"
                )

    def _check_the_rest(self) -> None:
        arrays = self.arrays
        if not self.vocabulary:
            raise ValueError("linear_weight must have a row for at least one word")
        if "labels" in arrays:
            if not dtypes.is_integer(dtype := self.library.dtype(arrays["labels"])):
                raise TypeError(f"labels must be word indices of an integer dtype, got {dtype}")
            if tuple(arrays["labels"].shape) != self.shape:
                raise ValueError(
                    f"labels must have shape {self.shape}, that of hidden without its last axis, "
                    f"got {tuple(arrays['labels'].shape)}"
                )
        for name, shape in (("weight", (self.vocabulary,)), ("divisor", ())):
            if name in arrays and tuple(arrays[name].shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(arrays[name].shape)}")
        if "sample_weight" in arrays:
            self.check_broadcast("sample_weight", arrays["sample_weight"], self.shape)

    def refuse_bad_labels(self, is_bad: Array) -> None:
        if (is_bad := self.library.to_host(is_bad)).any():
            at = tuple(map(int, np.unravel_index(is_bad.argmax(), self.shape)))
            label = int(self.arrays["labels"][at])
            raise IndexError(
                f"labels{list(at) or ''} is {label}, out of range for {self.vocabulary} words. To "
                f"leave such tokens out, pass ignore_index={label}"
            )


def _bytes(max_memory: Any) -> int:
    return int(options.number("max_memory", max_memory, 0, hint=", in bytes"))
