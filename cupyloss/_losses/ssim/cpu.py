"""SSIM in NumPy, a tile at a time. It works in float64, where plain moments keep enough digits."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from cupyloss._core.blocks import NDArray, blocks, part
from cupyloss._cpu.maths import times
from cupyloss._cpu.own import OwnCall
from cupyloss._losses.ssim.problem import IMAGES, TARGETS, SsimProblem

_Tile = tuple[slice, slice]
# A tile's side, and the maps of it that are in use at once. Together they fit the cache.
_SIDE, _MAPS = 160, 4


def _blur(maps: NDArray, weights: NDArray) -> NDArray:
    """The weighted sum over each window that lies inside the last two axes."""
    for _ in range(2):
        taps = np.lib.stride_tricks.sliding_window_view(maps, len(weights), axis=-2)
        maps = np.ascontiguousarray(np.swapaxes(np.einsum("...k,k", taps, weights), -1, -2))
    return maps


def _widened(tile: _Tile, by: int) -> _Tile:
    rows, columns = (slice(cut.start - by, cut.stop + by) for cut in tile)
    return rows, columns


def _within(tile: _Tile, other: _Tile) -> _Tile:
    """Where the two do not meet, the result is empty, and still lies in `tile`."""
    rows, columns = (
        slice(*(min(max(end, cut.start), cut.stop) for end in (bounds.start, bounds.stop)))
        for cut, bounds in zip(tile, other, strict=True)
    )
    return rows, columns


def _view(maps: NDArray, covered: _Tile, wanted: _Tile) -> NDArray:
    """The `wanted` part of maps of the tile `covered`."""
    rows, columns = (
        slice(cut.start - own.start, cut.stop - own.start)
        for cut, own in zip(wanted, covered, strict=True)
    )
    return maps[..., rows, columns]


def _moved(maps: NDArray, covered: _Tile, wanted: _Tile) -> NDArray:
    """The same in float64, with zeros for what the maps do not cover."""
    result = np.zeros((*maps.shape[:-2], *(cut.stop - cut.start for cut in wanted)))
    both = _within(wanted, covered)
    _view(result, wanted, both)[...] = _view(maps, covered, both)
    return result


class _Windows:
    """The loss of each window, by the formula that heads ``kernels_src/own/ssim.hip``."""

    def __init__(self, s: NDArray, d: NDArray, weights: NDArray, c1: float, c2: float) -> None:
        self.s, self.d, squares_s, squares_d = (_blur(x, weights) for x in (s, d, s * s, d * d))
        variance_s, variance_d = squares_s - self.s**2, squares_d - self.d**2
        self.means = self.s**2 + self.d**2 + 2 * c1
        self.variances = variance_s + variance_d + 2 * c2
        self.a, self.b = 2 * self.d**2 / self.means, 2 * variance_d / self.variances
        self.losses = self.a + self.b * (1 - self.a)

    def pulls(self) -> list[NDArray]:
        """Half the slope by a pixel's s is ``first + second * s``; then the same two for d."""
        by_means, by_variances = (1 - self.b) / self.means, (1 - self.a) / self.variances
        maps = []
        for mean, a, b in ((self.s, -self.a, -self.b), (self.d, 2 - self.a, 2 - self.b)):
            maps += [mean * (a * by_means - b * by_variances), b * by_variances]
        return maps


def _tiles(height: int, width: int, side: int) -> Iterator[_Tile]:
    for top, left in product(range(0, height, side), range(0, width, side)):
        yield slice(top, min(top + side, height)), slice(left, min(left + side, width))


def run(
    call: OwnCall, unit: float, c1: float, c2: float, peak: float, decay: float, *flags: int
) -> list[NDArray]:
    problem = call.problem
    assert isinstance(problem, SsimProblem)
    radius = problem.window // 2
    weights = peak * np.exp(-decay * np.arange(-radius, radius + 1.0) ** 2)

    def planes_last(array: NDArray) -> NDArray:
        whole = array[(None,) * (len(problem.shape) - array.ndim)]
        return np.moveaxis(whole, problem.whole_axes, (-2, -1))

    results = {s: planes_last(x) for s in (IMAGES, TARGETS) if (x := call.gradient(s)) is not None}

    def source(slot: int) -> NDArray:
        # A gradient that overwrites an input would spoil the margins of later tiles.
        array = call.operands[slot]
        is_spoiled = any(np.may_share_memory(array, result) for result in results.values())
        return planes_last(np.broadcast_to(array.copy() if is_spoiled else array, problem.shape))

    inputs, losses = (source(IMAGES), source(TARGETS)), np.zeros(problem.loss_shape)
    height, width = inputs[0].shape[-2:]
    plane, side = (slice(0, height), slice(0, width)), max(_SIDE, 8 * radius)
    centres = _widened(plane, -problem.border)
    flows = np.asarray(call.upstreams[0] * (2 * unit / problem.windows))[..., None, None]
    for tile in _tiles(height, width, side):
        near = _widened(tile, radius)
        compared = _within(near if results else tile, centres)
        if any(cut.start == cut.stop for cut in compared):
            continue
        read = _widened(compared, radius)
        # A broadcast input's gradient is summed over the planes before it is rounded.
        sums = {s: np.zeros(_view(results[s], plane, tile).shape) for s in problem.folded}
        for block in blocks(problem.loss_shape, _MAPS * min(height, side) * min(width, side)):
            x, y = (_moved(part(array, block), plane, read) * unit for array in inputs)
            s, d = x + y, x - y
            windows = _Windows(s, d, weights, c1, c2)
            own = _view(windows.losses, compared, _within(compared, tile))
            part(losses, block)[...] += own.sum((-2, -1))
            if not results:
                continue
            pulls = [_blur(_moved(pull, compared, near), weights) for pull in windows.pulls()]
            by_s = pulls[0] + pulls[1] * _view(s, read, tile)
            by_d = pulls[2] + pulls[3] * _view(d, read, tile)
            for slot, result in results.items():
                gradient = times(part(flows, block), by_s + by_d if slot == IMAGES else by_s - by_d)
                if slot in sums:
                    shared = tuple(i for i, n in enumerate(result.shape[:-2]) if n == 1)
                    part(sums[slot], block)[...] += gradient.sum(shared, keepdims=True)
                else:
                    _view(part(result, block), plane, tile)[...] = gradient
        for slot, total in sums.items():
            _view(results[slot], plane, tile)[...] = total
    return [losses / problem.windows]
