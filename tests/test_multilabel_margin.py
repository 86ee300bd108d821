"""The multi-label margin has a kernel of its own, so its teams and long lists are tested here."""

import numpy as np
import pytest

from tests.arrays import BF16, F32, F64
from tests.checks import verify
from tests.losses import MULTILABEL
from tests.problems import FUSED


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "most"),
    [
        ((43, 37), F32, "", 37),
        ((5, 1100), BF16, "offset", 150),
        ((21, 80), F64, "fortran", 6),
    ],
    ids=["several rows to a wave", "several chunks", "strided"],
)
def test_lists_of_any_length(backend, shape, dtype, layout, most):
    """The rows of a wave differ in their numbers of labels, and long lists repeat classes."""
    rng = np.random.default_rng(0)
    counts = rng.permutation(np.linspace(0, most, shape[0]).astype(int))
    labels = np.where(np.arange(shape[1]) == counts[:, None], -1, rng.integers(0, shape[1], shape))
    verify(MULTILABEL.draw(shape, dtype, layout, labels=labels, reduction="none"), backend, FUSED)
