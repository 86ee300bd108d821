"""The results of TRL's two functions, from the fused heads. None leaves a call to TRL."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import cupyloss.torch as ct
from cupyloss.trl._private import Divergence, LogProbs, Scores, gathered


class _Side(NamedTuple):
    """The logits ``cap * tanh(scale * (hidden @ weight.T + bias) / cap)``."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None

    @property
    def is_served(self) -> bool:
        """A quantised weight is a subclass, whose products only its own library can make."""
        return (
            self.hidden.device.type in ("cpu", "cuda")
            and type(self.weight) in (Tensor, nn.Parameter)
            and all(x is None or 0 < x < math.inf for x in (self.scale, self.cap))
        )

    def first(self, words: int | None) -> _Side:
        if words is None:
            return self
        bias = None if self.bias is None else self.bias[:words]
        return self._replace(weight=self.weight[:words], bias=bias)

    def scores(self, ids: Tensor, temperature: float, **options: Any) -> tuple[Tensor, ...]:
        # To scale and then cap is to cap at `cap / scale` and then scale.
        return ct.linear_log_prob_and_entropy(
            self.hidden,
            self.weight,
            ids,
            linear_bias=self.bias,
            softcap=self.cap and self.cap / self.scale,
            temperature=temperature / self.scale,
            dtype=torch.float32,
            **options,
        )

    def mean_logits(self) -> Tensor:
        """Without a cap, the mean of the logits is the logit of the mean row."""
        with torch.no_grad():
            means = (self.hidden * self.weight.mean(0, dtype=torch.float32)).sum(1).float()
            return self.scale * (means if self.bias is None else means + self.bias.float().mean())


def _precision(*sides: _Side) -> torch.autocast:
    """TRL multiplies in autocast's dtype, or else in that of `hidden`, whatever the weight's is."""
    device, dtypes = sides[0].hidden.device.type, {side.hidden.dtype for side in sides}
    if not torch.is_autocast_enabled(device) and dtypes in ({torch.float16}, {torch.bfloat16}):
        return torch.autocast(device, dtypes.pop())
    return torch.autocast(device, enabled=torch.is_autocast_enabled(device))


def log_probs(call: LogProbs, max_memory: int | None = None) -> Scores | None:
    side = _Side(*call[:3], call.logit_scale, call.final_logit_softcapping)
    wanted, others = set(call.outputs), call.score_ids
    served = {"log_probs", "entropy", "is_top1", *["mean_logits"] * (side.cap is None)}
    if not side.is_served or not wanted <= served or call.support_ids is not None:
        return None
    ids = call.targets
    if others is not None:
        ids = torch.cat([ids[:, None], others.clamp(min=0)], 1)
    with gathered(side.weight, side.bias), _precision(side):
        side = side.first(call.vocab_size)
        own, entropy, *argmax = side.scores(
            ids, call.temperature, return_argmax="is_top1" in wanted, max_memory=max_memory
        )
        means = side.mean_logits() / call.temperature if "mean_logits" in wanted else None
    return Scores(
        log_probs=own if others is None else own[:, 0],
        entropy=entropy if "entropy" in wanted else None,
        log_sum_sq_probs=None,
        mean_logits=means,
        is_top1=argmax[0] == call.targets if argmax else None,
        score_log_probs=None if others is None else own[:, 1:].masked_fill(others < 0, 0),
    )


def divergence(call: Divergence, max_memory: int | None = None) -> tuple[Tensor, Tensor] | None:
    student = _Side(*call[:3], call.student_logit_scale, call.student_final_logit_softcapping)
    teacher = _Side(*call[3:6], call.teacher_logit_scale, call.teacher_final_logit_softcapping)
    if not (student.is_served and teacher.is_served and 0 <= call.beta <= 1):
        return None
    # TRL does not round these logits, since a student that has learned differs by less than that.
    options: dict[str, Any] = {"logits_dtype": torch.float32, "max_memory": max_memory}
    is_kl = call.beta in (0, 1)
    with (
        gathered(student.weight, student.bias, teacher.weight, teacher.bias),
        _precision(student, teacher),
    ):
        student = student.first(call.vocab_size)
        with torch.no_grad():
            teacher = teacher.first(call.vocab_size)
            any_word = student.hidden.new_zeros(len(student.hidden), dtype=torch.int64)
            entropy = student.scores(any_word, call.temperature, **options)[1]
        divergences = (ct.linear_kl_div if is_kl else ct.linear_js_div)(
            student.hidden,
            student.weight,
            teacher.hidden.detach(),
            teacher.weight.detach(),
            linear_bias=student.bias,
            teacher_bias=None if teacher.bias is None else teacher.bias.detach(),
            scale=student.scale,
            softcap=student.cap,
            teacher_scale=teacher.scale,
            teacher_softcap=teacher.cap,
            temperature=call.temperature,
            reduction="none",
            dtype=torch.float32,
            **{"reverse": call.beta == 1} if is_kl else {"beta": call.beta},
            **options,
        )
    return divergences, entropy
