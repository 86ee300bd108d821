"""Time whole LoRA steps of TRL's trainers with and without `fuse_heads`, as a Markdown table.

Run ``python -m asv_bench.trl_steps``. The model has the shape of Llama 3.2 1B, and random weights
in bfloat16. Each trainer has its default settings, which include gradient checkpointing, and takes
its steps in turn with TRL's heads and with ours. The memory is the whole peak of a step. GRPO is
handed its completions, since generation does not use the heads.
"""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import trl
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)

from asv_bench.tables import print_header, print_row
from cupyloss.trl import fuse_heads, unfuse_heads

LLAMA = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
ROWS, LENGTH, PROMPT = 8, 2048, 256
SWITCHES: dict[str, Callable[[], None]] = {"TRL": unfuse_heads, "cupyloss": fuse_heads}


class _Turns(TrainerCallback):
    """Throws the next switch before each step, and measures the step."""

    def __init__(self) -> None:
        self.figures: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._name = list(SWITCHES)[state.global_step % len(SWITCHES)]
        SWITCHES[self._name]()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.cuda.synchronize()
        milliseconds = 1e3 * (time.perf_counter() - self._start)
        self.figures[self._name].append((milliseconds, torch.cuda.max_memory_allocated() / 1e6))


def _tokens(rows: int, length: int) -> list[list[int]]:
    return torch.randint(1, LLAMA["vocab_size"], (rows, length)).tolist()


def sft(settings: dict[str, Any], **parts: Any) -> Any:
    data = Dataset.from_dict({"input_ids": _tokens(ROWS, LENGTH)})
    config = trl.SFTConfig(max_length=LENGTH, **settings)
    return trl.SFTTrainer(args=config, train_dataset=data, **parts)


def grpo(settings: dict[str, Any], **parts: Any) -> Any:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    rollout = {
        "prompt_ids": _tokens(1, PROMPT) * ROWS,
        "completion_ids": _tokens(ROWS, LENGTH - PROMPT),
        "logprobs": None,
    }
    config = trl.GRPOConfig(num_generations=ROWS, max_completion_length=LENGTH - PROMPT, **settings)
    return trl.GRPOTrainer(
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["0"]}),
        reward_funcs=lambda completion_ids, **_: [ids[0] % 10 / 10 for ids in completion_ids],
        rollout_func=lambda prompts, trainer: rollout,
        **parts,
    )


JOBS = {"SFT": sft, "GRPO": grpo}


def measure(job: str, rounds: int, device: str = "cuda") -> dict[str, tuple[float, float]]:
    """Return the median milliseconds and the most megabytes. A first round only warms up."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), dtype=torch.bfloat16)
    words = Tokenizer(models.WordLevel({"0": 0}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": ROWS,
            "max_steps": (rounds + 1) * len(SWITCHES),
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": device == "cpu",
        }
        trainer = JOBS[job](
            settings,
            model=model,
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[turns := _Turns()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    unfuse_heads()
    return {
        name: (statistics.median(ms for ms, _ in own[1:]), max(mb for _, mb in own[1:]))
        for name, own in turns.figures.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=7, help="timed steps with each switch")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, TRL {trl.__version__}, {ROWS} x {LENGTH} tokens\n")
    print_header(["LoRA step", "heads"], ["ms", "MB"])
    for job in options.jobs:
        for name, (ms, mb) in measure(job, options.rounds).items():
            print_row(job, name, f"{ms:.1f}", mb)
        gc.collect()


if __name__ == "__main__":
    main()
