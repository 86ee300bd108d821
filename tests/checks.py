"""Hold a result to the documented accuracy, dtype, shape and layout."""

from functools import cache, reduce

import ml_dtypes
import numpy as np

from tests import oracles
from tests.arrays import F32, F64, FLOATS
from tests.losses import KNOWN
from tests.problems import BACKWARD, FUSED, GETITEM, HESSIAN, VALUE, leaves

TOLERANCE = {F32: 2e-6, F64: 1e-12}


def half_ulp(values, dtype):
    """The most that one rounding of `values` to `dtype` can change them by."""
    info = ml_dtypes.finfo(dtype)
    exponents = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))[1]
    return np.ldexp(1.0, exponents - info.nmant - 2)


def assert_close(actual, expected, arithmetic=None, *, floor=0.0, peer=None, what="result"):
    """Compare norm-wise, forgiving a narrow result exactly one rounding.

    `floor` is the size of the terms that a result is the difference of, where that is large
    beside the result. `peer` returns PyTorch's float32 answer: twice its error is allowed.
    """
    expected = np.asarray(expected, F64)
    assert actual.shape == expected.shape, what
    arithmetic = arithmetic or (F64 if actual.dtype == F64 else F32)
    stored, actual = actual.dtype, actual.astype(F64)
    with np.errstate(over="ignore"):
        rounded = expected.astype(stored).astype(F64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], err_msg=what)
    actual, expected = actual[finite], expected[finite]
    errors = np.abs(actual - expected)
    if stored.itemsize < arithmetic.itemsize:
        errors = np.maximum(errors - half_ulp(expected, stored), 0)
    error = norm(errors)
    allowed = TOLERANCE[arithmetic] * (norm(expected) + floor * np.sqrt(expected.size))
    if error > allowed and peer and arithmetic == F32:
        allowed = np.fmax(allowed, 2 * norm(peer()[finite] - expected))
    if not error <= allowed:
        worst = np.argmax(errors)
        raise AssertionError(
            f"{what}: the error's norm is {error:.3g}, over the {allowed:.3g} allowed; "
            f"element {worst} of {errors.size} is {actual[worst]}, not {expected[worst]}"
        )


def norm(values):
    """The 2-norm, safe from overflow and underflow."""
    scale = np.max(np.abs(values), initial=0)
    return scale * np.linalg.norm(values / scale) if 0 < scale < np.inf else scale


def assert_same_bits(actual, expected):
    """Compare two arrays, or two lists of them."""
    if isinstance(expected, np.ndarray):
        actual, expected = [actual], [expected]
    for left, right in zip(actual, expected, strict=True):
        assert (left.shape, left.dtype) == (right.shape, right.dtype)
        bits = f"u{right.itemsize}"
        np.testing.assert_array_equal(left.view(bits), right.view(bits))


def download(backend, results):
    return [backend.asnumpy(array) for array in leaves(results)]


def _floating(dtype):
    return dtype if dtype in FLOATS else F64


def _promote(a, b):
    # Neither 16-bit format holds the other.
    return a if a == b else max(a, b, F32, key=lambda d: (d.itemsize, d == F32))


def _promises(problem, method):
    """Return the arithmetic's dtype, and the name and dtype of each result in order."""
    if problem.operator == GETITEM:
        given = _floating(problem.first.dtype)
        dtype = given if problem.options.get("out") is None else problem.options["out"].dtype
        return _promote(_promote(given, dtype), F32), {"value": dtype}
    loss = KNOWN[problem.operator]
    dtypes = {name: _floating(problem.inputs[name].dtype) for name in loss.gradients}
    first = loss.inputs[0]
    promoted = reduce(_promote, (dtypes[name] for name in loss.default_wrt or [first]))
    is_narrow = problem.options.get("reduction", loss.reduction) == "none" and loss.results == 1
    own = np.dtype(
        problem.options.get("dtype") or (promoted if is_narrow else _promote(promoted, F32))
    )
    arithmetic = _promote(_promote(promoted, own), F32)
    value = dict.fromkeys(oracles.value_names(loss), own)
    gradients = {name: dtypes[name] for name in loss.wrt(problem)}
    second = {first: dtypes[first], "hessian": dtypes[first]}
    results = {VALUE: value, BACKWARD: gradients, FUSED: value | gradients, HESSIAN: second}
    return arithmetic, results[method]


def _axis_order(array, telling):
    return sorted(telling, key=lambda axis: abs(array.strides[axis]))


def _assert_follows(result, source):
    """A new result is dense, with its axes in the order of its input's."""
    if result.size and all(source.strides):
        telling = [axis for axis, length in enumerate(source.shape) if length > 1]
        assert _axis_order(result, telling) == _axis_order(source, telling)
        assert all(result.strides[axis] > 0 for axis in telling)


def verify(problem, backend, method=VALUE, *, floors=(0.0, 0.0), answer_of=None):
    """Make one call on `backend`, check all that is promised of it, and return its results.

    `floors` go to `assert_close`: one for the value, and one for derivatives. The oracle is asked
    about `answer_of`, if that is given.
    """

    @cache
    def reference(precision):
        if problem.operator == GETITEM:
            return oracles.getitem_reference(answer_of or problem, precision)
        return oracles.loss_reference(answer_of or problem, precision, hessian=method == HESSIAN)

    placed = problem.on(backend)
    returned = leaves(placed.call(method))
    arithmetic, dtypes = _promises(problem, method)
    results = [backend.asnumpy(array) for array in returned]
    for (name, dtype), array, result in zip(dtypes.items(), returned, results, strict=True):
        assert type(array) is backend.array_type, name
        assert result.dtype == dtype, name
        # NumPy's own float32 sum is no standard for getitem: it is serial, and so the worst.
        peer = None if problem.operator == GETITEM else lambda name=name: reference(F32)[name]
        expected, floor = reference(F64)[name], floors[not name.startswith("value")]
        assert_close(result, expected, arithmetic, floor=floor, peer=peer, what=f"{method} {name}")
        if name in problem.inputs and "out" not in problem.options:
            _assert_follows(array, problem.inputs[name])

    written = {"out": None, "workspace": None}
    before, after = (leaves((p.inputs, p.options | written)) for p in (problem, placed))
    for original, used in zip(before, after, strict=True):
        if isinstance(original, np.ndarray):
            assert_same_bits(backend.asnumpy(used), original)
    return results
