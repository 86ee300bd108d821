"""The shapes of a call of RNN-T."""

from __future__ import annotations

from cupyloss._losses.utterances import UtteranceProblem


class RnntProblem(UtteranceProblem):
    AXES = ("batch", "time", "labels + 1", "classes")

    @property
    def classes(self) -> int:
        return self.variant.flags[4] or self.length

    @property
    def most_labels(self) -> int:
        return min(self.width, self.shape[2] - 1)

    def _check_inputs(self) -> None:
        super()._check_inputs()
        if self.shape[2] == 0:
            raise ValueError(
                f"logits must have one more column than a sample has labels, got {self.shape}"
            )
