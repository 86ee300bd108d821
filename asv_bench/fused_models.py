"""Time masked and encoder-decoder models with and without `fuse_loss`, as a Markdown table.

Run ``python -m asv_bench.fused_models``. Each figure is of a forward and a backward pass under
bfloat16 autocast, with random weights. The memory is the whole peak.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from asv_bench.heads import Figure, race
from asv_bench.tables import print_header, print_row
from cupyloss.transformers import fuse_loss, unfuse_loss

_BART_BASE = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
# Each model's class and configuration, and the shape of its batch.
MODELS = {
    "BERT base": (hf.BertForMaskedLM, hf.BertConfig(), (64, 512)),
    "XLM-R base": (
        hf.XLMRobertaForMaskedLM,
        hf.XLMRobertaConfig(vocab_size=250_002, max_position_embeddings=514),
        (32, 512),
    ),
    "BART base": (
        hf.BartForConditionalGeneration,
        hf.BartConfig(
            d_model=768,
            use_cache=False,
            **{f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in _BART_BASE.items()},
        ),
        (32, 512),
    ),
    "mT5 small": (
        hf.MT5ForConditionalGeneration,
        hf.MT5Config(decoder_start_token_id=0, use_cache=False),
        (32, 256),
    ),
}


def _step(model: Any, switch: Callable[[Any], Any], tokens: Tensor, labels: Tensor) -> Any:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = switch(model)(input_ids=tokens, labels=labels).loss
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def measure(name: str) -> Iterator[Figure]:
    kind, config, shape = MODELS[name]
    with torch.device("cuda"):
        model, (tokens, labels) = kind(config).train(), torch.randint(5, 30_000, (2, *shape))
        if not getattr(config, "is_encoder_decoder", False):
            labels = labels.where(torch.rand(shape) < 0.15, -100)
    switches = {"stock": unfuse_loss, "fused": fuse_loss}
    calls = {k: partial(_step, model, switch, tokens, labels) for k, switch in switches.items()}
    yield from race(name, calls, counts_results=True, repeats=1)


def main() -> None:
    print_header(["model", "head"], ["ms", "MB"])
    for name in MODELS:
        for figure in measure(name):
            print_row(*figure)


if __name__ == "__main__":
    main()
