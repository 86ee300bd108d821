"""What the tests know of each operator, and how they draw random problems for it.

A new loss needs an entry in `tests.losses`. The tests of the shared machinery, which would compile
many kernels for each loss, take only the `REPRESENTATIVES` here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.arrays import F32, F64, FLOATS, arrange
from tests.problems import (
    BACKWARD,
    FUSED,
    GETITEM,
    HESSIAN,
    VALUE,
    OnHost,
    Problem,
    map_arrays,
)


@dataclass(frozen=True)
class Random:
    """Asks for a random array. Its argument's `Role` supplies whatever is left out."""

    shape: tuple[int, ...] | None = None
    dtype: Any = None
    layout: Any = ""
    on_host: bool = False


@dataclass(frozen=True)
class Role:
    """The usual shape, values and dtype of an argument."""

    extent: str
    """One of "input", "samples", "rows", "classes", "result" and "scalar"."""
    values: Callable
    """Takes a generator, a shape, a dtype and the class axis (position, length)."""
    dtype: Any = None
    """Default: that of the first input."""


def scores(rng, shape, dtype, axis):
    return 3 * rng.standard_normal(shape)


def _targets(rng, shape, dtype, axis):
    hard = rng.integers(0, 2, shape)
    return np.where(rng.random(shape) < 0.3, rng.random(shape), hard) if dtype in FLOATS else hard


def _signs(rng, shape, dtype, axis):
    return rng.choice([-1, 1], shape)


def _labels(rng, shape, dtype, axis):
    highest = 1 if dtype.kind == "b" else np.iinfo(dtype).max
    return rng.integers(0, max(min(axis[1], highest + 1), 1), shape)


def weights(rng, shape, dtype, axis):
    return rng.uniform(1, 3, shape)


def _upstream(rng, shape, dtype, axis):
    # Mostly of one sign, so that a gradient summed over a broadcast axis does not cancel.
    return rng.uniform(-0.5, 2, shape)


def embeddings(rng, shape, dtype, axis):
    # Long random vectors of one scale are all equally far apart, and the loss would then be the
    # small difference of two large numbers.
    scales = tuple(1 if i == axis[0] else n for i, n in enumerate(shape))
    return rng.standard_normal(shape) * 2 ** rng.uniform(-2, 2, scales)


ROLES = {
    "logits": Role("input", scores),
    "scores": Role("input", scores),
    "targets": Role("input", _targets),
    "labels": Role("rows", _labels, np.int64),
    "signs": Role("samples", _signs),
    "anchor": Role("input", embeddings),
    "positive": Role("input", embeddings),
    "negative": Role("input", embeddings),
    "weight": Role("classes", weights),
    "pos_weight": Role("classes", weights),
    "sample_weight": Role("samples", weights),
    "divisor": Role("scalar", weights, F32),
    "grad_output": Role("result", _upstream),
}


@dataclass(frozen=True)
class Loss:
    name: str
    inputs: tuple[str, ...]
    gradients: tuple[str, ...]
    """The inputs that `wrt` can name."""
    options: dict[str, tuple]
    """The loss's own options, each with values worth trying."""
    reduction: str
    """The default."""
    has_axis: bool = False
    has_hessian: bool = False
    default_wrt: tuple[str, ...] | None = None
    """Where the default is not the first input."""
    roles: dict[str, Role] = field(default_factory=dict)
    """Where they differ from `ROLES`."""
    keeps_axis: bool = False
    """Whether there is a loss for each element, although there is an axis."""
    length: int | None = None
    """That of the axis, if it is fixed."""
    results: int = 1
    takes_axis: bool = True
    """If not, it is the last."""

    def role(self, name):
        return self.roles.get(name) or ROLES[name]

    def samples(self, shape, axis=-1):
        """The shape of the unreduced loss."""
        is_reduced = self.has_axis and not self.keeps_axis
        return tuple(map(int, np.delete(shape, axis))) if is_reduced else tuple(shape)

    @property
    def methods(self):
        return (VALUE, BACKWARD, FUSED, HESSIAN) if self.has_hessian else (VALUE, BACKWARD, FUSED)

    def wrt(self, problem):
        """The names of the gradients that `problem` asks for."""
        wrt = problem.options.get("wrt", self.default_wrt or self.inputs[0])
        return (wrt,) if isinstance(wrt, str) else wrt

    def draw(self, shape, dtype=F32, layout="", *, seed=0, **arguments):
        """Return a problem whose first input is as given. `Random` arguments become arrays."""
        rng = np.random.default_rng(seed)
        axis = arguments.get("axis", -1) % max(len(shape), 1)
        shape = (*shape[:-1], self.length) if self.length else shape
        samples = self.samples(shape, axis)
        reduced = arguments.get("reduction", self.reduction) != "none"
        extents = {
            "input": shape,
            "samples": samples,
            "rows": shape[:axis] + shape[axis + 1 :],
            "classes": shape[axis : axis + 1],
            "result": () if reduced else samples,
            "scalar": (),
        }

        def realise(name, recipe):
            if name == "grad_output" and isinstance(recipe, tuple):
                return tuple(realise(name, part) for part in recipe)
            if not isinstance(recipe, Random):
                return recipe
            role = self.role(name)
            own_shape = extents[role.extent] if recipe.shape is None else recipe.shape
            own_dtype = np.dtype(
                next(d for d in (recipe.dtype, role.dtype, dtype) if d is not None)
            )
            values = role.values(rng, own_shape, own_dtype, (axis, shape[axis] if shape else 1))
            array = arrange(np.asarray(values).astype(own_dtype), recipe.layout)
            return OnHost(array) if recipe.on_host else array

        inputs = {}
        for name in self.inputs:
            alike = Random(layout=layout if self.role(name).extent == "input" else "")
            inputs[name] = realise(name, arguments.pop(name, alike))
        return Problem(self.name, inputs, {k: realise(k, v) for k, v in arguments.items()})

    def __str__(self):
        return self.name


FOCAL = Loss(
    "sigmoid_focal_loss",
    inputs=("logits", "targets"),
    gradients=("logits", "targets"),
    options={"alpha": (0.25, None, -1, 0.0, 0.9), "gamma": (2.0, 0.0, 0.5, 1.0, 3.5)},
    reduction="none",
    has_hessian=True,
)
BINARY = Loss(
    "binary_cross_entropy_with_logits",
    inputs=("logits", "targets"),
    gradients=("logits", "targets"),
    options={"pos_weight": (None, Random())},
    reduction="mean",
    has_hessian=True,
)
CROSS_ENTROPY = Loss(
    "sparse_softmax_cross_entropy",
    inputs=("logits", "labels"),
    gradients=("logits",),
    options={
        "weight": (None, Random()),
        "ignore_index": (None, 0, -100),
        "label_smoothing": (0.0, 0.1, 1.0),
    },
    reduction="none",
    has_axis=True,
    has_hessian=True,
)
MULTI_MARGIN = Loss(
    "multi_margin_loss",
    inputs=("scores", "labels"),
    gradients=("scores",),
    options={"p": (1, 2), "margin": (1.0, 0.0, 2.5), "weight": (None, Random())},
    reduction="mean",
    has_axis=True,
)
TRIPLET = Loss(
    "triplet_margin_loss",
    inputs=("anchor", "positive", "negative"),
    gradients=("anchor", "positive", "negative"),
    options={
        "margin": (1.0, 0.0, 4.0),
        "p": (2.0, 1.0, 3.0, 4.0, 1.5, 7.0, float("inf")),
        "eps": (1e-6, 0.0, 0.25),
        "swap": (False, True),
    },
    reduction="mean",
    has_axis=True,
    default_wrt=("anchor", "positive", "negative"),
)
REPRESENTATIVES = {x.name: x for x in (FOCAL, BINARY, CROSS_ENTROPY, MULTI_MARGIN, TRIPLET)}


def draw_getitem(shape, index, dtype=F32, layout="", *, seed=0, grad_shape=None, **options):
    """Return a problem for ``x[index]``. A `Random` `out` starts with random content."""
    rng = np.random.default_rng(seed)
    if grad_shape is None:
        grad_shape = np.broadcast_to(0, shape)[map_arrays(np.asarray, index)].shape
    grad_output = arrange(np.asarray(_upstream(rng, grad_shape, F64, None)).astype(dtype), layout)
    if isinstance(out := options.get("out"), Random):
        values = np.asarray(rng.standard_normal(shape))
        options["out"] = arrange(
            values.astype(dtype if out.dtype is None else out.dtype), out.layout
        )
    return Problem(GETITEM, {"grad_output": grad_output, "shape": shape, "index": index}, options)


def several_launches(operator, seed):
    """Return a problem whose launches pass data on through a workspace, and its method."""
    if operator == GETITEM:
        index = np.random.default_rng(seed).integers(0, 50_000, 60_000)
        return draw_getitem((50_000, 4), index, seed=seed), VALUE
    extra = {
        CROSS_ENTROPY.name: {"ignore_index": 0},
        TRIPLET.name: {"anchor": Random((1, 24)), "divisor": Random()},
    }
    arguments = extra.get(operator, {})
    return REPRESENTATIVES[operator].draw(
        (8000, 24), reduction="mean", seed=seed, **arguments
    ), FUSED
