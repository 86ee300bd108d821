"""The structural similarity loss. ``kernels_src/own/ssim.hip`` explains the method."""

from __future__ import annotations

import math
from typing import Any, Literal, Unpack

from cupyloss._api.loss import loss, without_hessian
from cupyloss._core import options
from cupyloss._core.functor import Functor, Own, Settings, settings
from cupyloss._core.operands import PREDICTIONS, TARGETS, Array
from cupyloss._core.spec import Reduction, Shared
from cupyloss._losses.ssim import cpu, plan, problem

_OWN = Own(problem.SsimProblem, plan.plan, plan.buffers, problem.samples)
# exp(-x) is 0 in float64 from here on.
_UNDERFLOW = 750.0


def _two_axes(axes: Any) -> tuple[int, int]:
    if not isinstance(axes, tuple | list) or len(axes) != 2:
        raise TypeError(f"axes must be two integers, those of the height and width, got {axes!r}")
    return options.integer("axes[0]", axes[0]), options.integer("axes[1]", axes[1])


def _constants(data_range: float) -> tuple[float, float, float]:
    """A unit in which no square overflows or vanishes, and C1 and C2 in that unit."""
    unit = 2.0 ** -max(math.frexp(data_range)[1], -1000)
    return unit, (0.01 * (data_range * unit)) ** 2, (0.03 * (data_range * unit)) ** 2


def _gaussian(window: int, sigma: float) -> tuple[float, float]:
    """The weight at a distance of k pixels is ``peak * exp(-decay * k**2)``."""
    decay = min(0.5 / sigma / sigma, _UNDERFLOW)
    return 1 / (1 + 2 * sum(math.exp(-decay * k * k) for k in range(1, window // 2 + 1))), decay


@without_hessian
@loss(Functor("ssim", "Ssim", cpu.run, own=_OWN), {"images": PREDICTIONS, "targets": TARGETS})
def ssim_loss(
    images: Array,
    targets: Array,
    *,
    data_range: float,
    axes: tuple[int, int] = (-2, -1),
    window: int = 11,
    sigma: float = 1.5,
    padding: Literal["valid", "same"] = "valid",
    reduction: Reduction = "mean",
    **shared: Unpack[Shared],
) -> Settings:
    """One less the mean structural similarity (SSIM) of each plane of two images.

    Around each pixel, a Gaussian window gives the means, variances and covariance of the images x
    and the targets y. The similarity there is::

        (2 * mean_x * mean_y + C1) * (2 * cov + C2)
        / ((mean_x**2 + mean_y**2 + C1) * (var_x + var_y + C2))

    Here ``C1 = (0.01 * data_range)**2`` and ``C2 = (0.03 * data_range)**2``. With the defaults, it
    is scikit-image's ``structural_similarity`` with ``gaussian_weights=True`` and
    ``use_sample_covariance=False``. The unreduced loss has the shape of `images` without `axes`,
    such as (batch, channels).

    Parameters
    ----------
    images : array
        The predictions, with two axes or more.
    targets : array
        On the same scale as `images`, to whose shape they broadcast. They may be integers, such as
        uint8. To have a gradient, they must be floats, and have the images' height and width.
    data_range : float
        The distance from black to white: 1 for images in [0, 1], and 255 for those in [0, 255].
    axes : (int, int)
        Those of the height and the width. For channels last, pass ``(-3, -2)``.
    window : int
        The odd number of pixels along each side of the window.
    sigma : float
        The standard deviation of the window's weights, in pixels. A large one makes them equal.
    padding : {"valid", "same"}
        With "valid", the mean is over the windows that lie inside the image, which must be as large
        as one. With "same", every pixel has a window, and there are zeros outside the image, as is
        usual in Gaussian splatting.

    Examples
    --------
    >>> import numpy as np
    >>> import cupyloss as cl
    >>> stripes = np.resize([0.25, 0.75], (16, 16))
    >>> images = np.stack([stripes, stripes + 0.25, 1 - stripes])
    >>> cl.ssim_loss(images, stripes, data_range=1, reduction="none").round(3)
    array([0.   , 0.077, 1.986])
    """
    window = options.integer("window", window)
    if not 0 < window < 2**20 or window % 2 == 0:
        raise ValueError(f"window must be an odd number of pixels, such as 11, got {window}")
    if not isinstance(padding, str) or padding not in ("valid", "same"):
        raise ValueError(f'padding must be "valid" or "same", got {padding!r}')
    return settings(
        *_constants(options.positive("data_range", data_range)),
        *_gaussian(window, options.positive("sigma", sigma)),
        flags=(window, padding == "same", *_two_axes(axes)),
    )
