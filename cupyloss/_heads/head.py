"""The arguments of one call of a head, checked."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np

from cupyloss._core import dtypes, options, results
from cupyloss._core.layout import DType, Shape, broadcasts_to
from cupyloss._core.operands import Array
from cupyloss._heads import planner
from cupyloss._heads.library import Library
from cupyloss._heads.planner import Blocks, LayerSizes, Plan, Sizes, Upstream, size_class
from cupyloss._heads.spec import HeadSpec, Objective

Named: TypeAlias = Mapping[str, Array]
INDEX = np.dtype(np.int64)
FLOAT32_WORDS = 2**24
"""A float32 holds the index of any of so many words. The kernels of a slice pass indices so."""


class Shards(Protocol):
    """The processes that each hold a slice of the vocabulary."""

    ranks: int
    first: int
    total: int
    widest: int
    is_any_copied: bool
    """Whether any of the slices lies so that BLAS cannot read it."""

    def gather(self, x: Array) -> Array:
        """Return every process's `x`, along a new first axis."""

    def add_up(self, x: Array) -> None:
        """Replace `x` by its sum over the processes."""


class Head:
    """It holds no array, so autograd may keep it from the forward pass to the backward pass."""

    def __init__(
        self,
        spec: HeadSpec,
        library: Library,
        arrays: Named,
        given: Mapping[str, Any],
        *,
        shards: Shards | None = None,
        storage: DType | None = None,
        spent: int = 0,
    ) -> None:
        """`given` is from `HeadSpec.name_arguments`. The factors may be given a `storage`."""
        self.spec, self.library, self.shards, self._spent = spec, library, shards, spent
        self.objective: Objective = given["objective"]
        self.options = {name: options.plain(x) for name, x in self.objective.options.items()}
        spec.row_loss._spec.declare(None, None, **self.options)
        options.check_reduction(reduction := given["reduction"])
        self.is_reduced, self.is_mean = reduction != "none", reduction == "mean"
        self.max_memory = None if (limit := given.get("max_memory")) is None else _bytes(limit)
        ignored = given.get("ignore_index")
        self.ignore_index = None if ignored is None else options.integer("ignore_index", ignored)
        self.check = options.checking(given.get("check", False))
        self.gives_argmax = options.flag("return_argmax", given.get("return_argmax", False))
        self._is_lent = given.get("out") is not None or given.get("workspace") is not None
        self.divisor = None if "divisor" in arrays else options.plain(given.get("divisor"))
        """If it was given as a number."""

        self.dtypes = {name: library.dtype(array) for name, array in arrays.items()}
        for name, own in self.dtypes.items():
            dtypes.check_real(name, own)
        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        first = shapes[spec.leader]
        axis = options.integer("axis", given.get("axis", -1))
        self.axis = results.checked_axis(spec.leader, first, axis)
        self.shape: Shape = first[: self.axis] + first[self.axis + 1 :]
        """That of the tokens."""
        self._check_layers(shapes)
        self.tokens = prod(self.shape)
        self.words = shapes["linear_weight"][0] if spec.layers else first[self.axis]
        self.vocabulary = shards.total if shards else self.words
        self.label_shape = shapes.get("labels", self.shape)
        self.ids = self._count_ids()
        """The labels of each token."""
        self._check_the_rest(shapes)

        factors = [name for names in spec.layers for name in names[:2]] or [spec.leader]
        dtype = results.checked_dtype(given.get("dtype"))
        self.storage = storage or dtypes.promote([self.dtypes[name] for name in factors])
        """The dtype of the factors of every product."""
        asked = results.checked_dtype(given.get("logits_dtype"), "logits_dtype")
        self.logits = self.storage if asked is None else dtypes.promote([self.storage, asked])
        """The dtype of the logits."""
        if self.logits == dtypes.FLOAT64 or (dtype is not None and dtype == dtypes.FLOAT64):
            self.storage = self.logits = dtypes.FLOAT64
        self.real = dtypes.arithmetic(self.storage)
        self.is_scaled = self.storage == np.float16 and bool(spec.layers)
        """Whether the gradient of the logits is scaled into the range of its dtype."""
        dtype = results.value_dtype(
            [self.logits], dtype, is_wide=self.is_reduced or len(spec.values) > 1
        )
        forms = [self.label_shape, self.shape][: len(spec.values)]
        self.values = [(() if self.is_reduced else shape, dtype) for shape in forms]
        """The shape and the dtype of each."""
        self.values += [(self.shape, INDEX)] * self.gives_argmax

    def gradient_dtype(self, name: str) -> DType:
        return dtypes.floating(self.dtypes[name])

    def plan(
        self,
        arrays: Named,
        wrt: Collection[str],
        count: int,
        *,
        is_gathered: bool,
        upstream: Upstream = Upstream.NOW,
    ) -> Plan:
        """For a call in which `count` tokens count. It is the same on every rank."""
        library, shards, layers = self.library, self.shards, []
        may_pad = library.padded(count) > count or (is_gathered and not library.is_host)
        for hidden, weight, bias in self.spec.layers:
            own, gradient = self.dtypes[hidden], self.gradient_dtype(weight)
            is_moved = is_gathered or not self.lies_in_rows(arrays[hidden])
            is_copied = shards.is_any_copied if shards else not library.is_matrix(arrays[weight])
            layers.append(
                LayerSizes(
                    arrays[hidden].shape[-1],
                    *(hidden in wrt, weight in wrt, bias in wrt),
                    holds_sums=gradient == self.real,
                    room=0 if self._is_lent else gradient.itemsize,
                    holds_product=gradient == self.storage and not self.is_scaled,
                    copies_weight=is_copied or self.dtypes[weight] != self.storage,
                    gathered_bytes=is_moved * own.itemsize
                    + (may_pad or own != self.storage) * self.storage.itemsize,
                    scattered_bytes=is_gathered * self.gradient_dtype(hidden).itemsize,
                )
            )
        chained = self.objective.chained_vectors
        sizes = Sizes(
            size_class(count),
            size_class(self.tokens, 1),
            shards.widest if shards else self.words,
            tuple(layers),
            self.storage.itemsize,
            self.real.itemsize,
            upstream if wrt else Upstream.NOW,
            self.spec.slices is not None and (self.vocabulary <= FLOAT32_WORDS or self.ids > 1),
            shards.ranks if shards else 0,
            library.is_host,
            self._spent + size_class(self.tokens) * chained * self.real.itemsize,
            self.ids * (len(self.spec.values) > 1),
            self.logits != self.storage,
            self.spec.has_tail,
        )
        if not layers:
            return Plan(sizes, Blocks(sizes.tokens, self.words, self.words, sizes.must_slice))
        return Plan(sizes, planner.choose(sizes, self.max_memory))

    def widest_plan(self, arrays: Named, wrt: Collection[str]) -> Plan:
        """A workspace is sized before the labels are read, so its plan must serve any labels."""
        may_drop = "weight" in arrays or "sample_weight" in arrays or self.ignore_index is not None
        return self.plan(arrays, wrt, self.tokens, is_gathered=may_drop)

    def lies_in_rows(self, hidden: Array) -> bool:
        """Whether its tokens are the rows of one matrix that BLAS can read."""
        step = 1
        for length, stride in zip(
            reversed(hidden.shape), reversed(self.library.strides(hidden)), strict=True
        ):
            if length > 1 and stride != step:
                return hidden.ndim == 2 and self.library.is_matrix(hidden)
            step *= length
        return True

    def _check_layers(self, shapes: Mapping[str, Shape]) -> None:
        for hidden, weight, bias in self.spec.layers:
            own, matrix, words = shapes[hidden], shapes[weight], shapes["linear_weight"][:1]
            if not own or own[:-1] != self.shape:
                raise ValueError(f"{hidden} must have shape {(*self.shape, 'width')}, got {own}")
            if matrix != (*words, own[-1]) or len(matrix) != 2 or not own[-1]:
                raise ValueError(
                    f"{weight} must have shape (vocabulary, width), with the vocabulary of "
                    f"linear_weight and the width of {hidden} {own}, which is not 0, got {matrix}"
                )
            if shapes.get(bias, words) != words:
                raise ValueError(f"{bias} must have shape {words}, got {shapes[bias]}")

    def _count_ids(self) -> int:
        own, axis, takes_ids = self.label_shape, self.axis, len(self.spec.values) > 1
        if own == self.shape:
            return 1
        if takes_ids and own[:axis] + own[axis + 1 :] == self.shape and own[axis]:
            return own[axis]
        several = f", or with one id or more along axis {axis}" * takes_ids
        raise ValueError(
            f"labels must have shape {self.shape}, that of {self.spec.leader} without axis {axis}"
            f"{several}, got {own}"
        )

    def _check_the_rest(self, shapes: Mapping[str, Shape]) -> None:
        if not self.vocabulary:
            raise ValueError("there must be at least one word: the vocabulary is empty")
        if self.shards and self.vocabulary > FLOAT32_WORDS:
            raise ValueError(f"a sharded vocabulary may have at most {FLOAT32_WORDS} words")
        if "labels" in shapes and not dtypes.is_integer(dtype := self.dtypes["labels"]):
            raise TypeError(f"labels must be word indices of an integer dtype, got {dtype}")
        for name, shape in (("weight", (self.vocabulary,)), ("divisor", ())):
            if shapes.get(name, shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {shapes[name]}")
        if "sample_weight" in shapes:
            check_broadcast("sample_weight", shapes["sample_weight"], self.shape)


def check_broadcast(name: str, given: Shape, shape: Shape) -> None:
    if not broadcasts_to(given, shape):
        raise ValueError(f"{name} must broadcast to shape {shape}, got shape {given}")


def _bytes(max_memory: Any) -> int:
    return int(options.number("max_memory", max_memory, 0, hint=", in bytes"))
