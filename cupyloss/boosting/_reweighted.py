"""A curvature for regression losses that are straight, or nearly so, far from their labels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss.boosting._task import Task

# So many rows tell the size of the residuals well enough.
_SAMPLE = 8191
# So many rows show whether a loss is least at their labels.
_PROBED = 1021
# A row is far if it misses its label by so many typical residuals.
_FAR = 6
# Fewer far rows than this never make a group.
_GROUP = 12
# Among more far rows than this, a group must be larger in proportion.
_SEARCHED = 2048
# The other rows must keep so many times the spread of a group's scores away from it. At 8, the
# outliers that deep trees have memorised pass for a group.
_CLEARANCE = 32
# Far rows are rare up to this share of the table. Among more, a deep tree may find _GROUP outliers
# that happen to lie together.
_RARE = 0.08
# Far rows pull on the first tree so many times as hard as a usual row. At 12, outliers do harm.
_FIRST_PULL = 4

Pair = tuple[NDArray, NDArray]


def is_least_at_labels(task: Task, labels: NDArray) -> bool:
    """Only then does a row's distance to its label say how far to step. Censoring breaks that."""
    if task.quantile is not None:
        return True
    ends = [labels.min(0), labels.max(0)]
    sample = np.concatenate([labels[:: len(labels) // _PROBED + 1], ends], dtype=np.float64)
    step = 1e-7 * (np.abs(sample) + (np.abs(sample).mean() or 1))
    scores = np.stack([sample - step, sample + step])
    below, above = task.loss.backward(1, scores, sample, reduction="none", **task.options)
    return not np.any((below > 0) | (above < 0))


class Reweighted:
    """Iteratively reweighted least squares.

    The curvature of a row is its slope over the distance to its label, so a leaf takes a step of
    the size of its residuals, whatever their unit. The gradient stays exact but for a factor.
    """

    def __init__(
        self,
        task: Task,
        slope: Callable[[NDArray, NDArray], NDArray],
        scores: NDArray,
        labels: NDArray,
        weights: NDArray | None,
    ) -> None:
        self.task, self.slope = task, slope
        sample = slice(None, None, len(scores) // _SAMPLE + 1)
        scores, labels = scores[sample], labels[sample]
        shares = weights[sample] if weights is not None and weights[sample].any() else None
        typical = np.apply_along_axis(_typical, 0, np.abs(scores - labels), shares)
        # Without a margin, the rows that are nearly fitted would hold every leaf still.
        quantile = np.clip(0.5 if task.quantile is None else task.quantile, 1e-3, 1 - 1e-3)
        self.margin = (typical * 2 * quantile * (1 - quantile)).astype(scores.dtype)
        self.tolerance = np.minimum(quantile, 1 - quantile) / 5
        """The share of a group's rows that may be near, too small to hold its quantile."""
        if task.quantile is not None:
            # The mean of the two slopes, as in Hunter and Lange's majorisation.
            zero = np.zeros_like(scores[:1])
            self.mean_slope = (slope(zero + 1, zero) - slope(zero - 1, zero))[0] / 2

        mean = np.average(self._curvature(scores, labels), 0, shares)
        mean = np.where(mean > 0, mean, 1)
        self.scale = (1 / mean).astype(scores.dtype)
        """Makes the mean curvature 1, so that min_child_weight and reg_lambda count rows."""
        self.gain = np.maximum(1, (0.01 / typical) ** 2).astype(scores.dtype)
        """XGBoost drops a split whose gain is under 1e-6, so tiny residuals are given more."""
        at_far = self._curvature((labels + _FAR * typical).astype(scores.dtype), labels)
        self.far_curvature = np.minimum(np.average(at_far, 0, shares) / mean, 0.25)

    def __call__(self, scores: NDArray, labels: NDArray) -> Pair:
        return self.slope(scores, labels) * self.scale, self._curvature(scores, labels) * self.scale

    def _curvature(self, scores: NDArray, labels: NDArray) -> NDArray:
        residual = scores - labels
        distance = np.abs(residual) + self.margin
        if self.task.quantile is not None:
            return self.mean_slope / distance
        return np.abs(self.slope(scores + np.copysign(self.margin, residual), labels)) / distance

    def finish(
        self,
        pair: Pair,
        scores: NDArray,
        steps: NDArray | None,
        weights: NDArray | None,
        least_leaf: float,
    ) -> Pair:
        """Return the results of the calls, for all rows, as the trees are to see them."""
        gradient, curvature = pair
        is_kept = slice(None) if weights is None or weights.all() else weights != 0
        shape = (1, *scores.shape[1:])
        limits = [np.broadcast_to(x, shape)[0] for x in (self.far_curvature, self.tolerance)]
        for output in np.ndindex(scores.shape[1:]):
            rows = (is_kept, *output)
            own = gradient[rows], curvature[rows]
            far_curvature, tolerance = (limit[output] for limit in limits)
            moved = None if steps is None else steps[rows]
            _admit_far_groups(*own, scores[rows], moved, far_curvature, tolerance, least_leaf)
            gradient[rows], curvature[rows] = own
        if weights is not None or np.any(self.gain > 1):
            factor = self.gain * (1 if weights is None else self.task.per_row(weights, scores))
            gradient *= factor
            curvature *= factor
        return pair


def _typical(distance: NDArray, shares: NDArray | None) -> float:
    """Return a size that outliers do not raise, and that exact fits do not lower."""
    shares = (distance > 0) * (1.0 if shares is None else shares)
    if not shares.any():
        return 1.0
    quartile = np.quantile(distance, 0.75, weights=shares, method="inverted_cdf")
    # For normal errors this is about the median.
    return max(0.6 * float(quartile), 1e-15)


def _admit_far_groups(
    gradient: NDArray,
    curvature: NDArray,
    scores: NDArray,
    steps: NDArray | None,
    far_curvature: float,
    tolerance: float,
    least_leaf: float,
) -> None:
    """Let a minority of rows whose labels lie far away count as rows.

    Both libraries measure a leaf by its curvature, of which far rows have next to none. That keeps
    outliers from getting leaves of their own, but it would also keep out a real group. The trees
    tell the two apart: they move a group's rows together, and leave outliers among the others.
    """
    least_leaf = min(max(least_leaf, 1), _GROUP)
    is_far = curvature < far_curvature
    count = np.count_nonzero(is_far)
    rare = moved = np.empty(0, int)
    if _GROUP <= count <= _RARE * len(scores):
        # Other effects spread the scores of a small group among those of the near rows. But once a
        # tree has given the group a leaf, its rows have all taken a step that no near row has.
        rare = np.flatnonzero(is_far)
        if steps is not None:
            # The steps of one leaf differ by the rounding of their scores.
            rounding = 4 * float(np.spacing(np.abs(scores).max(), dtype=np.float32))
            moved = _tied_and_apart(steps, is_far, tolerance, rounding)[1]
    if count >= _GROUP and least_leaf > 1 and scores.min() == scores.max():
        # Later trees would meet a small group in pieces, each too small for a leaf.
        pull = np.abs(gradient)
        wanted, own = min(least_leaf, _FIRST_PULL) * np.median(pull), pull[is_far].mean()
        gradient[is_far] *= wanted / own if 0 < own < wanted else 1
    if least_leaf > 1 and len(scores) <= _SAMPLE:
        # A large least leaf would stop a small group a few residuals short of its labels. Only in
        # a small table is such a group worth a search of every row that is below the average.
        is_far = curvature < 0.9

    tied, group = _tied_and_apart(scores, is_far, tolerance)
    group = np.concatenate([group, moved[~np.isin(moved, group)]])
    if len(group):
        # Both libraries need SciPy, but cupyloss does not.
        from scipy.ndimage import median_filter

        # The factor is that of a row's neighbours. Its own would turn the loss into squared error.
        usual = median_filter(curvature[group], 2 * _GROUP + 1)
        gradient[group] /= np.where(usual > 0, usual, 1)
    np.maximum(curvature, 1 / _GROUP, out=curvature)
    # These may hide a group that no tree has split off yet, so _GROUP of them fill a leaf.
    for rows in (tied, rare):
        curvature[rows] = np.maximum(curvature[rows], least_leaf / _GROUP)
    curvature[group] = 1


def _tied_and_apart(scores: NDArray, is_far: NDArray, tolerance: float, blur: float = 0) -> Pair:
    """Return the far rows that share a score, and those that keep apart from the near rows.

    Each is judged in a run of _GROUP far rows. They come in the order of their scores. Rows within
    `blur` of each other are never apart.
    """
    far = np.flatnonzero(is_far)
    # Where far rows abound, a sample of the table shows at little cost that there are none such.
    step = len(far) // _SEARCHED
    if len(far) < _GROUP or (
        step > 1
        and not any(map(len, _tied_and_apart(scores[::step], is_far[::step], tolerance, blur)))
    ):
        return far[:0], far[:0]
    far = far[np.argsort(scores[far], kind="stable")]
    far_scores = scores[far]
    low, high = far_scores[: 1 - _GROUP], far_scores[_GROUP - 1 :]
    clearance = _CLEARANCE * (high - low) + blur

    def around(ascending: NDArray) -> NDArray:
        ends = np.searchsorted(ascending, high + clearance, "right")
        return ends - np.searchsorted(ascending, low - clearance, "left")

    room = around(far_scores) * tolerance / (1 - tolerance)
    # A sample of the near rows mostly fills that room already, and spares a sort of them all.
    for rows in (slice(None, None, len(scores) // _SAMPLE + 1), slice(None)):
        is_apart = around(np.sort(scores[rows][~is_far[rows]])) <= room
        if not is_apart.any():
            break
    run = np.ones(_GROUP, bool)
    return far[np.convolve(low == high, run)], far[np.convolve(is_apart, run)]
