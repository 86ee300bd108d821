"""Liger's cross-entropy, called below autograd. It writes the gradient over the logits."""

from __future__ import annotations

from typing import Any

from liger_kernel.ops.cross_entropy import cross_entropy_backward, cross_entropy_forward

from asv_bench.cases import Case
from asv_bench.inputs import Inputs
from asv_bench.peers.base import split
from asv_bench.peers.pytorch import Eager
from asv_bench.timing import Call


class Liger(Eager):
    def bind(self, case: Case, inputs: Inputs) -> Call:
        (logits, labels), keywords, upstream = split(case, self.tensors(inputs))
        options = {
            "weight": keywords.get("weight"),
            "ignore_index": case.option("ignore_index", -100),
            "lse_square_scale": 0.0,
            "label_smoothing": case.option("label_smoothing", 0.0),
            "reduction": case.reduction,
            "softcap": None,
            "return_z_loss": False,
        }
        logits.requires_grad_(case.pass_ != "fwd")

        def call() -> Any:
            loss, *_, gradient = cross_entropy_forward(logits, labels, **options)
            if upstream is not None:
                gradient = cross_entropy_backward(gradient.detach(), upstream)
            if case.pass_ == "both":
                return loss, gradient
            return loss if case.pass_ == "fwd" else gradient

        return call
