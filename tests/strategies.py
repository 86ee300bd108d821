"""Hypothesis strategies for whole problems: any rank, strides, dtypes and options.

Hypothesis picks the structure. The numbers come from a seed, which keeps large arrays cheap.
"""

from math import prod

import numpy as np
from hypothesis import strategies as st

from tests.arrays import F32, FLOATS, INTEGERS, Placement, arrange
from tests.cases import SMALL, WIDE
from tests.operators import ROLES, Random, draw_getitem
from tests.problems import OnHost, map_arrays

BOOL = np.dtype(bool)
MAX_ELEMENTS = 20_000
LENGTHS = st.sampled_from([3, 8, 2, 1, 5, 16, 1, 4, 33, 64, 7, 130, 0, 24, 256, 1027, 4096])

devices = st.sampled_from([SMALL, {}, WIDE])
floats = st.sampled_from([F32, *FLOATS])
seeds = st.integers(0, 2**16)


@st.composite
def shapes(draw, min_rank=0, max_elements=MAX_ELEMENTS):
    shape = []
    for _ in range(draw(st.sampled_from([r for r in (2, 3, 1, 2, 4, 0, 5, 7) if r >= min_rank]))):
        length = draw(LENGTHS)
        shape.append(length if length * prod(filter(None, shape)) <= max_elements else 1)
    return tuple(draw(st.permutations(shape)))


@st.composite
def placements(draw, rank, writable=False):
    if draw(st.booleans()):
        return Placement()
    steps = st.sampled_from([1, 1, 1, -1, 2, -2] + [0] * (not writable))
    return Placement(
        order=tuple(draw(st.permutations(range(rank)))),
        steps=tuple(draw(steps) for _ in range(rank)),
        padding=draw(st.sampled_from([0, 0, 1, 8])),
        offset=draw(st.sampled_from([0, 0, 8, 4, 2, 1])),
    )


@st.composite
def narrowings(draw, shape, keep_axis=None):
    """A shape that broadcasts to `shape`. With `keep_axis`, it has that axis and the same rank."""
    if draw(st.booleans()):
        return shape
    kept = tuple(n if i == keep_axis or draw(st.booleans()) else 1 for i, n in enumerate(shape))
    return kept if keep_axis is not None else kept[draw(st.integers(0, len(shape))) :]


@st.composite
def recipes(draw, shape, dtypes, rank=None):
    return Random(shape, draw(dtypes), draw(placements(rank if shape is None else len(shape))))


@st.composite
def loss_problems(draw, loss):
    shape, dtype = draw(shapes(min_rank=1 if loss.has_axis else 0)), draw(floats)
    arguments = {name: draw(st.sampled_from(values)) for name, values in loss.options.items()}
    if loss.results == 1:
        arguments["reduction"] = draw(st.sampled_from(["none", "sum", "mean"]))
    samples, axis = shape, None
    if loss.has_axis:
        axis = draw(st.integers(-len(shape), len(shape) - 1)) if loss.takes_axis else -1
        arguments |= {"axis": axis} if loss.takes_axis else {}
        axis %= len(shape)
        shape = (*shape[:axis], loss.length or max(shape[axis], 1), *shape[axis + 1 :])
        samples = loss.samples(shape, axis)
    # Wider operands would leave it open which precision the arithmetic has.
    companions = st.sampled_from([dtype, *(d for d in FLOATS if d.itemsize <= dtype.itemsize), F32])

    for name in loss.inputs[1:]:
        role = loss.role(name)
        if name == "labels" and role.extent == "input":
            arguments[name] = draw(
                recipes(shape, st.sampled_from([np.dtype("i8"), np.dtype("i2")]))
            )
        elif name == "labels":
            arguments[name] = draw(
                recipes(None, st.sampled_from([*INTEGERS[::-1], BOOL]), len(shape) - 1)
            )
        elif role.extent == "samples":
            arguments[name] = draw(recipes(draw(narrowings(samples)), companions))
        else:
            whole = st.sampled_from([BOOL, *INTEGERS]) if role is ROLES["targets"] else st.nothing()
            keeps_rank = loss.has_axis or name in (loss.default_wrt or ())
            own = draw(narrowings(shape, (axis if loss.has_axis else -1) if keeps_rank else None))
            arguments[name] = draw(recipes(own, companions | whole))
    for name in loss.options:
        if isinstance(arguments[name], Random):
            own = shape[axis : axis + 1] if loss.has_axis else draw(narrowings(shape))
            arguments[name] = draw(recipes(own, companions))

    result = samples if arguments.get("reduction", "none") == "none" else ()
    for name, whole, number in [
        ("sample_weight", samples, None),
        ("divisor", (), 3),
        ("grad_output", result, -2.5),
    ]:
        form = draw(st.sampled_from(["absent", "absent", "array", "number"]))
        if form == "array":
            arguments[name] = draw(recipes(draw(narrowings(whole)), companions))
        elif form == "number" and number:
            arguments[name] = number

    if loss.results > 1:
        arguments["grad_output"] = (arguments.get("grad_output", 0.5), Random())
    possible = [n for n in loss.gradients if n not in arguments or arguments[n].dtype in FLOATS]
    arguments["wrt"] = tuple(draw(st.lists(st.sampled_from(possible), min_size=1, unique=True)))
    return loss.draw(shape, dtype, draw(placements(len(shape))), seed=draw(seeds), **arguments)


@st.composite
def _index_array(draw, length, common):
    dtype, shape = draw(st.sampled_from(INTEGERS)), draw(narrowings(common))
    info = np.iinfo(dtype)
    low, high = max(-length, info.min), min(length, info.max + 1, draw(st.sampled_from([10**6, 2])))
    values = np.random.default_rng(draw(seeds)).integers(low, high, shape)
    form = draw(st.sampled_from(["device", "device", "host", "list"]))
    if form == "list" and values.size:
        return values.tolist()
    array = arrange(np.asarray(values).astype(dtype), draw(placements(len(shape))))
    return OnHost(array) if form == "host" else array


@st.composite
def _mask(draw, shape, count):
    flat = np.random.default_rng(draw(seeds)).permutation(prod(shape)) < count
    return arrange(flat.reshape(shape), draw(placements(len(shape), writable=True)))


@st.composite
def index_expressions(draw, shape):
    """An index that NumPy accepts for an array of `shape`."""
    # Every index array broadcasts to this, and every mask selects as many as its last length.
    common = draw(shapes(min_rank=1, max_elements=10 * MAX_ELEMENTS // max(prod(shape), 40)))
    entries, axis, has_ellipsis = [], 0, False
    while axis < len(shape):
        length, span = shape[axis], draw(st.integers(1, 2))
        kind = draw(st.sampled_from(["array", "slice", "array", "integer", "mask", "new", "..."]))
        if kind == "array" and length:
            entries.append(draw(_index_array(length, common)))
        elif kind == "integer" and length:
            entries.append(draw(st.integers(-length, length - 1)))
        elif kind == "mask" and prod(shape[axis : axis + span]) >= max(common[-1], 1):
            entries.append(draw(_mask(shape[axis : axis + span], common[-1])))
            axis += span - 1
        elif kind == "new" and len(entries) < 8:
            entries.append(draw(st.sampled_from([None, True])))
            axis -= 1
        elif kind == "..." and not has_ellipsis:
            entries.append(...)
            has_ellipsis, axis = True, axis + draw(st.integers(0, 2)) - 1
        else:
            entries.append(draw(st.just(slice(None)) | st.slices(length)))
        axis += 1
    return entries[0] if len(entries) == 1 and draw(st.booleans()) else tuple(entries)


@st.composite
def getitem_problems(draw):
    shape, dtype = draw(shapes(max_elements=5000)), draw(floats)
    index = draw(index_expressions(shape))
    result = np.shape(np.broadcast_to(0, shape)[map_arrays(np.asarray, index)])
    grad_shape = draw(narrowings(result))
    options = {"deterministic": draw(st.sampled_from([True, True, False]))}
    if draw(st.booleans()):
        out_dtype = draw(st.sampled_from([dtype, F32])) if dtype.itemsize == 2 else dtype
        options["out"] = Random(None, out_dtype, draw(placements(len(shape), writable=True)))
        options["accumulate"] = draw(st.booleans())
    layout = draw(placements(len(grad_shape)))
    return draw_getitem(
        shape, index, dtype, layout, seed=draw(seeds), grad_shape=grad_shape, **options
    )
