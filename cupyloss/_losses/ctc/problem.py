"""The shapes of a call of CTC."""

from __future__ import annotations

from cupyloss._losses.utterances import UtteranceProblem


class CtcProblem(UtteranceProblem):
    AXES = ("time", "batch", "classes")

    @property
    def most_labels(self) -> int:
        return self.width
