"""How far the last tree has moved each row. The libraries show an objective only the scores."""

from __future__ import annotations

import numpy as np

from cupyloss._core.blocks import NDArray


class Steps:
    """Follows the scores of one table from round to round."""

    def __init__(self) -> None:
        self._first: NDArray = np.empty(0)
        self._last = self._first

    def __call__(self, scores: NDArray) -> NDArray | None:
        """Return None in the first round of a run, so that no model depends on an earlier run."""
        last, self._last = self._last, scores.copy()
        is_start = np.array_equal(scores, self._first) or bool((scores == scores[:1]).all())
        if is_start or last.shape != scores.shape:
            self._first = self._last
            return None
        steps: NDArray = scores - last
        return steps
