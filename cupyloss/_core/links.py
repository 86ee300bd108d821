"""What the scores of a loss estimate. A loss that says so can train boosted trees."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

LinkName: TypeAlias = Literal["identity", "log", "logit", "softmax"]
"""A score is the prediction, its logarithm, its logit, or the logit of one class of several."""


class Link(NamedTuple):
    """The name is enough. The other facts let boosting follow the libraries' own objectives.

    `quantile` and `power` are each a number, or the name of the option that holds it.
    """

    name: LinkName
    quantile: float | str | None = None
    """For a multiple of the pinball loss: the quantile of the targets at which it is least."""
    power: float | str | None = None
    """For the likelihood of a mean: the power of the mean to which the variance is proportional."""
    is_deviance: bool = False
    """Whether the loss is twice the negative log-likelihood."""
    broken_by: tuple[str, ...] = ()
    """The options that change what a score means."""
