"""Random problems that fill a real GPU, whose plans the small generated ones never reach."""

import os
from math import prod

import numpy as np
import pytest

from cupyloss._core.layout import round_up
from tests.arrays import BF16, F16, F32, F64, Placement, arrange
from tests.backends import EMULATOR, GPU
from tests.cases import SMALL
from tests.checks import verify
from tests.operators import (
    BINARY,
    CROSS_ENTROPY,
    FOCAL,
    MULTI_MARGIN,
    REPRESENTATIVES,
    TRIPLET,
    Random,
    draw_getitem,
)
from tests.problems import BACKWARD, FUSED, VALUE

ROUNDS = int(os.getenv("CUPYLOSS_TEST_ROUNDS", "1"))
# The emulator's device is shrunk to suit its smaller problems.
SEEDS = {"emulator": 3, "gpu": 60}
ELEMENTS = {"emulator": 60_000, "gpu": 2_000_000}
# PyTorch adds up the label's gradient class by class, and past this drifts by more than 1e-12.
ORACLE_CLASSES = 30_000

every_seed = pytest.mark.parametrize(
    ("backend", "seed"),
    [
        pytest.param(*backend.values, seed, marks=backend.marks)
        for backend in (EMULATOR, GPU)
        for seed in range(SEEDS[backend.values[0]] * ROUNDS)
    ],
    indirect=["backend"],
)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, elements):
    """Lengths of every order of magnitude, half of them made multiples of a vector."""
    lengths = elements ** rng.dirichlet(np.ones(pick(rng, [2, 2, 3, 3, 4])))
    return tuple(int(n) // 8 * 8 if n > 8 and rng.random() < 0.5 else int(n) for n in lengths)


def random_placement(rng, rank, dtype):
    return Placement(
        order=tuple(rng.permutation(rank)) if rng.random() < 0.6 else None,
        padding=pick(rng, [0, 0, 0, 1, 8]),
        offset=pick(rng, [0, 0, 0, dtype.itemsize]),
    )


def clear_of_the_kink(problem):
    """Move a triplet's margin until no row is nearer to the kink than float32 can tell.

    Among a million rows one often is, and either side's gradient would be right for it.
    """
    if problem.operator != TRIPLET.name:
        return problem
    options = {"margin": 1.0, "p": 2, "eps": 1e-6, "axis": -1} | problem.options
    anchor, positive, negative = (x.astype(F64) for x in problem.inputs.values())
    near, far, other = (
        np.linalg.norm(x - y + options["eps"], options["p"], options["axis"])
        for x, y in ((anchor, positive), (anchor, negative), (positive, negative))
    )
    far, margin = np.minimum(far, other) if options.get("swap") else far, options["margin"]
    while np.any(abs(near - far + margin) < 2e-7 * (near + far)):
        margin += 1e-3
    return problem.but(margin=margin)


def check(problem, backend, method, seed, *, shrinks_gpu=False):
    figures = SMALL if shrinks_gpu or backend.name == "emulator" else {}
    with backend.shrunk(figures, (32, 64)[seed % 2]) as device:
        verify(clear_of_the_kink(problem), device, method)


@every_seed
def test_losses(backend, seed):
    rng = np.random.default_rng(seed)
    loss, dtype = pick(rng, list(REPRESENTATIVES.values())), pick(rng, [BF16, F16, F32, F32, F64])
    shape = random_shape(rng, ELEMENTS[backend.name])
    options = {"reduction": pick(rng, ["none", "sum"])}
    if loss.has_axis:
        options["axis"] = int(rng.integers(len(shape)))
    if loss is MULTI_MARGIN and dtype == F64 and shape[options["axis"]] > ORACLE_CLASSES:
        dtype = F32
    if "labels" not in loss.inputs and rng.random() < 0.6:
        options[loss.inputs[1]] = Random(layout=random_placement(rng, len(shape), dtype))
    problem = loss.draw(
        shape, dtype, random_placement(rng, len(shape), dtype), seed=seed, **options
    )
    check(problem, backend, pick(rng, [VALUE, FUSED, FUSED]), seed)


@every_seed
def test_elementwise_losses_of_rows_that_packs_straddle(backend, seed):
    rng = np.random.default_rng(seed)
    loss, dtype = pick(rng, [FOCAL, BINARY]), pick(rng, [BF16, BF16, F16, F32, F64])
    shape = (int(rng.integers(2, 30)), int(rng.integers(1, 30)), int(2 ** rng.uniform(1, 8)))
    weights = tuple(pick(rng, [1, length]) for length in shape)
    layouts = ["", "", "ragged", "padded offset", "stepped", "reversed"]
    options = {
        "targets": Random(dtype=pick(rng, [dtype, bool]), layout=pick(rng, layouts)),
        "sample_weight": Random(weights, pick(rng, [dtype, F32])),
    }
    if is_backward := rng.random() < 0.3:
        options["out"] = arrange(np.zeros(shape, dtype), pick(rng, layouts))
    problem = loss.draw(shape, dtype, pick(rng, layouts[:4]), seed=seed, reduction="sum", **options)
    check(problem, backend, BACKWARD if is_backward else pick(rng, [VALUE, FUSED]), seed)


@every_seed
def test_losses_of_few_classes(backend, seed):
    rng = np.random.default_rng(seed)
    loss = pick(rng, [loss for loss in REPRESENTATIVES.values() if loss.has_axis])
    dtype, length = pick(rng, [BF16, BF16, F16, F32, F32, F64]), int(50 ** rng.random())
    rows = ELEMENTS[backend.name] // min(length, 30)
    inner = pick(rng, [1, 1, int(2 ** rng.uniform(1, 10))]) * pick(rng, [1, 1, 4])
    shape = (max(rows // inner, 1), length, inner)
    layout = random_placement(rng, 3, dtype) if rng.random() < 0.3 else ""
    options = {name: pick(rng, values) for name, values in loss.options.items()}
    options |= {"reduction": pick(rng, ["none", "mean"]), "axis": 1}
    if rng.random() < 0.3:
        options["sample_weight"] = Random()
    problem = loss.draw(shape, dtype, layout, seed=seed, **options)
    check(problem, backend, pick(rng, [VALUE, FUSED, FUSED]), seed)


@every_seed
def test_losses_of_medium_rows(backend, seed):
    """The device is shrunk on a GPU too, since these take a tile only if there are very many."""
    rng = np.random.default_rng(seed)
    loss = pick(rng, [loss for loss in REPRESENTATIVES.values() if loss.has_axis])
    dtype, length = pick(rng, [BF16, F16, F32, F64]), int(48 * 16 ** rng.random())
    options = {name: pick(rng, values) for name, values in loss.options.items()}
    layout = pick(rng, ["", "", "offset", "padded"])
    problem = loss.draw((150_000 // length, length), dtype, layout, seed=seed, **options)
    check(problem, backend, pick(rng, [VALUE, FUSED, FUSED]), seed, shrinks_gpu=True)


@every_seed
def test_margins_of_many_classes_on_a_slow_axis(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, length = pick(rng, [BF16, F16, F32, F32, F64]), int(512 * 20 ** rng.random())
    rows = ELEMENTS[backend.name] // length
    inner = round_up(int(rows ** rng.uniform(0.5, 1)), 32) + pick(rng, [0, 0, 2])
    options = {name: pick(rng, values) for name, values in MULTI_MARGIN.options.items()}
    options |= {"reduction": pick(rng, ["none", "mean"]), "axis": 1}
    shape = (max(rows // inner, 1), length, inner)
    problem = MULTI_MARGIN.draw(shape, dtype, seed=seed, **options)
    check(problem, backend, pick(rng, [FUSED, BACKWARD]), seed)


@every_seed
def test_triplets_whose_layouts_disagree(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, length = pick(rng, [BF16, F16, F32]), int(400 ** rng.random()) * pick(rng, [1, 4, 8])
    rows = max(ELEMENTS[backend.name] // length // 16, 1) * 16 + pick(rng, [0, 0, 3])
    swapped = rng.choice(TRIPLET.inputs, pick(rng, [1, 1, 2]), replace=False)
    inputs = {str(name): Random(layout="fortran") for name in swapped}
    problem = TRIPLET.draw((rows, length), dtype, seed=seed, reduction="none", **inputs)
    check(problem, backend, pick(rng, [VALUE, FUSED, FUSED]), seed)


@every_seed
def test_rows_whose_operands_disagree_on_their_order(backend, seed):
    rng = np.random.default_rng(seed)
    loss = pick(rng, [TRIPLET, TRIPLET, CROSS_ENTROPY, MULTI_MARGIN])
    dtype, length = pick(rng, [BF16, F16, F32, F64]), 1 + int(2000 ** rng.random() ** 2)
    rows = 150_000 // length
    short = max(int(rows ** rng.uniform(0, 0.5)), 2)
    shape = (round_up(rows // short, pick(rng, [1, 8, 32])), length, short)
    options = {name: pick(rng, values) for name, values in loss.options.items()}
    options |= {"reduction": pick(rng, ["none", "mean"]), "axis": 1, "sample_weight": Random()}
    if loss is TRIPLET:
        options["positive"] = Random(layout=random_placement(rng, 3, dtype))
        options["negative"] = Random(layout="")
    elif rng.random() < 0.4:
        options["out"] = np.zeros(shape, dtype)
    layout = pick(rng, ["fortran", "fortran", "fortran offset", "fortran ragged"])
    problem = loss.draw(shape, dtype, layout, seed=seed, **options)
    method = BACKWARD if "out" in options else pick(rng, [VALUE, FUSED, FUSED])
    check(problem, backend, method, seed, shrinks_gpu=True)


@every_seed
def test_triplets_with_inputs_in_common(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, length = pick(rng, [BF16, F16, F32, F32, F64]), int(2 ** rng.uniform(4, 11))
    length -= length % pick(rng, [1, 2, 8, 8])
    rows = ELEMENTS[backend.name] // length
    groups = pick(rng, [1, int(rows ** rng.random()), int(rows ** rng.random())])
    shape = (groups, rows // groups, length)
    common = pick(rng, [(groups, 1, length), (groups, 1, length), (1, *shape[1:])])
    held = rng.permutation(TRIPLET.inputs)[: rng.integers(1, 3)]
    options = {name: pick(rng, values) for name, values in TRIPLET.options.items()}
    options["reduction"] = pick(rng, ["none", "mean"])
    for name in TRIPLET.inputs:
        layout = pick(rng, ["", "", "", "offset", "ragged"])
        options[name] = Random(common if name in held else shape, layout=layout)
    problem = TRIPLET.draw(shape, dtype, seed=seed, **options)
    check(problem, backend, pick(rng, [VALUE, FUSED, FUSED, BACKWARD]), seed)


@every_seed
def test_getitem(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = pick(rng, [BF16, F32, F32, F64]), random_shape(rng, ELEMENTS[backend.name])
    axis = int(rng.integers(len(shape)))
    count = max(int(shape[axis] * 2 ** rng.uniform(-4, 2)), 1)
    index = (shape[axis] * rng.random(count) ** pick(rng, [1, 1, 6])).astype(np.int64)
    if rng.random() < 0.15:
        index = rng.random(shape[axis]) < 0.5
    options = {"deterministic": bool(rng.random() < 0.8)}
    if rng.random() < 0.3:
        options |= {
            "accumulate": True,
            "out": Random(layout=random_placement(rng, len(shape), dtype)),
        }
    layout = random_placement(rng, len(shape), dtype) if rng.random() < 0.4 else ""
    problem = draw_getitem(
        shape, (*[slice(None)] * axis, index), dtype, layout, seed=seed, **options
    )
    check(problem, backend, VALUE, seed)


@every_seed
def test_getitem_of_slices(backend, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = pick(rng, [BF16, F16, F32, F64]), random_shape(rng, ELEMENTS[backend.name])

    def random_item(length):
        first, last = (min(pick(rng, [0, 0, 1, 8, length // 3]), length // 3) for _ in range(2))
        forwards = slice(first, length - last, pick(rng, [1, 1, 1, 2, 7]))
        backwards = slice(length - 1 - last, first or None, pick(rng, [-1, -3]))
        return pick(rng, [slice(None), slice(None), forwards, forwards, forwards, backwards, first])

    index, out = tuple(map(random_item, shape)), random_placement(rng, len(shape), dtype)
    options = {"out": Random(layout=out if rng.random() < 0.3 else "")}
    layout = pick(rng, ["", "", "offset", "fortran"])
    check(draw_getitem(shape, index, dtype, layout, seed=seed, **options), backend, VALUE, seed)


@every_seed
def test_getitem_of_short_rows(backend, seed):
    """However the indices are spread, over the rows and over their own positions."""
    rng = np.random.default_rng(seed)
    width = int(2 ** rng.uniform(0, 7 if backend.name == "gpu" else 4))
    count = 2 * ELEMENTS[backend.name] // width
    rows = max(int(count * 2 ** rng.uniform(-6, 1)), 1100)
    index = (rows * rng.random(count) ** pick(rng, [1, 2, 6, 50])).astype(np.int64)
    step = pick(rng, [1, 1, 32, 1024])
    index = pick(rng, [np.asarray, np.sort, rng.permutation(rows).take])(index // step * step)
    options = {"accumulate": True, "out": Random()} if rng.random() < 0.3 else {}
    dtype = pick(rng, [BF16, F16, F32, F32, F64])
    check(draw_getitem((rows, width), index, dtype, seed=seed, **options), backend, VALUE, seed)


@every_seed
def test_getitem_across_memory(backend, seed):
    """The indexed axis is the fastest of the gradient, of the result or of both."""
    rng = np.random.default_rng(seed)
    dtype, elements = pick(rng, [BF16, F16, F32, F64]), 3 * ELEMENTS[backend.name]
    columns = random_shape(rng, int(2 ** rng.uniform(3, 8)))[:2]
    count = elements // prod(columns)
    shape = (*columns, max(int(count * 2 ** rng.uniform(-5, 1)), 1))
    index = (shape[-1] * rng.random(count) ** pick(rng, [1, 6])).astype(np.int64)
    layout, out = pick(rng, [("", ""), ("", "fortran"), ("fortran", ""), ("reversed", "stepped")])
    options = {"accumulate": bool(rng.random() < 0.3), "out": Random(layout=out)}
    problem = draw_getitem(shape, (..., index), dtype, layout, seed=seed, **options)
    check(problem, backend, VALUE, seed)
