"""Time `cupyloss.jax` beside optax, as a Markdown table.

Run ``python -m asv_bench.xla``. Each figure is the time of ``jax.jit(jax.value_and_grad(loss))`` in
microseconds, by the host's clock, over calls that follow each other as the steps of training do.
The losses are means, and optax computes in float32, as cupyloss does, unless a job says otherwise.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax.losses as theirs

import cupyloss.jax as cj
from asv_bench.tables import print_header, print_row
from asv_bench.timing import Loop

F32, BF16 = jnp.float32, jnp.bfloat16
_ROUNDS = 3


class Random(NamedTuple):
    """Scores, or with some `classes` labels from 1 on, or with 0 of them probabilities."""

    shape: tuple[int, ...]
    dtype: Any = F32
    classes: int | None = None

    def draw(self, rng: np.random.Generator) -> jax.Array:
        if self.classes:
            return jnp.asarray(rng.integers(1, self.classes, self.shape, np.int32))
        # A prime number of values, repeated, is much quicker to draw and repeats no row.
        values = rng.normal(0, 0.5, 999983) if self.classes is None else rng.random(999983)
        return jnp.asarray(np.resize(values.astype(self.dtype), self.shape))


class Job(NamedTuple):
    ours: Callable[..., jax.Array]
    optax: Callable[..., jax.Array]
    inputs: tuple[Random, ...]
    varied: tuple[int, ...] = (0,)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return theirs.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels)


def _kl(*logits: jax.Array) -> jax.Array:
    return theirs.kl_divergence_with_log_targets(
        *(jax.nn.log_softmax(x.astype(F32)) for x in logits)
    )


def _dice(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return theirs.dice_loss(logits, jax.nn.one_hot(labels, logits.shape[-1]), smooth=0.5e-5)


def _our_ctc(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """It pays for the transpose of optax's layout."""
    batch, frames, _ = logits.shape
    return cj.ctc_loss(
        logits.swapaxes(0, 1), labels, frames, labels.shape[1], divisor=batch, reduction="sum"
    )


def _ctc(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return theirs.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))


def _head(hidden: jax.Array, weight: jax.Array, labels: jax.Array) -> jax.Array:
    return _cross_entropy(hidden @ weight.T, labels)


def _rows(rows: int, classes: int, dtype: Any) -> tuple[Random, Random]:
    return Random((rows, classes), dtype), Random((rows,), classes=classes)


def _mean(loss: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return partial(loss, reduction="mean")


_CE, _WORDS = cj.sparse_softmax_cross_entropy, _rows(4096, 128256, BF16)
_SCORES, _TARGETS = Random((4096, 8192)), Random((4096, 8192), classes=0)
AIMED_AT = {
    "cross-entropy, 4096 x 128256, bfloat16": Job(_mean(_CE), _cross_entropy, _WORDS),
    "KL, 4096 x 128256, bfloat16": Job(cj.softmax_kl_div, _kl, (_WORDS[0],) * 2),
    "Dice, 16 x 512 x 512 x 8": Job(
        partial(cj.dice_loss, axis=-1),
        _dice,
        (Random((16, 512, 512, 8)), Random((16, 512, 512), classes=8)),
    ),
    "CTC, 32 x 500 x 1024, 100 labels": Job(
        _our_ctc, _ctc, (Random((32, 500, 1024)), Random((32, 100), classes=1024))
    ),
}
JOBS = AIMED_AT | {
    "head, 8192 x 2048 x 128256, bfloat16": Job(
        cj.linear_cross_entropy,
        _head,
        (Random((8192, 2048), BF16), Random((128256, 2048), BF16), Random((8192,), classes=128256)),
        (0, 1),
    ),
    "cross-entropy, 4096 x 128256, bfloat16, mean taken by JAX": Job(_CE, _cross_entropy, _WORDS),
    "cross-entropy, 4096 x 128256, optax computing in bfloat16": Job(
        _mean(_CE), theirs.softmax_cross_entropy_with_integer_labels, _WORDS
    ),
    "cross-entropy, 8192 x 32000": Job(_mean(_CE), _cross_entropy, _rows(8192, 32000, F32)),
    "cross-entropy, 256 x 1000": Job(_mean(_CE), _cross_entropy, _rows(256, 1000, F32)),
    "squared error, 4096 x 8192": Job(cj.mse_loss, theirs.squared_error, (_SCORES, _TARGETS)),
    "binary cross-entropy, 4096 x 8192": Job(
        _mean(cj.binary_cross_entropy_with_logits),
        theirs.sigmoid_binary_cross_entropy,
        (_SCORES, _TARGETS),
    ),
    "focal, 4096 x 8192": Job(
        _mean(cj.sigmoid_focal_loss),
        partial(theirs.sigmoid_focal_loss, alpha=0.25),
        (_SCORES, _TARGETS),
    ),
    "soft labels, 4096 x 8192": Job(
        _mean(cj.softmax_cross_entropy), theirs.softmax_cross_entropy, (_SCORES, _TARGETS)
    ),
    "triplet, 65536 x 512": Job(
        _mean(cj.triplet_margin_loss),
        theirs.triplet_margin_loss,
        (Random((65536, 512)),) * 3,
        (0, 1, 2),
    ),
    "embedding, 65536 rows of 32000 x 1024, bfloat16": Job(
        lambda table, ids: jnp.square(cj.getitem(table, ids).astype(F32)),
        lambda table, ids: jnp.square(table[ids].astype(F32)),
        (Random((32000, 1024), BF16), Random((65536,), classes=32000)),
    ),
}


class Result(NamedTuple):
    microseconds: float
    scratch: int
    """The bytes that XLA takes beyond the inputs and the results."""


def _prepared(job: Job) -> tuple[list[Any], list[jax.Array]]:
    rng = np.random.default_rng(0)
    arrays = [x.draw(rng) for x in job.inputs]

    def compiled(loss: Callable[..., jax.Array]) -> Any:
        step = jax.value_and_grad(lambda *x: loss(*x).mean(), job.varied)
        return jax.jit(step).lower(*arrays).compile()

    return [compiled(job.ours), compiled(job.optax)], arrays


@jax.jit
def _error(ours: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.linalg.norm((ours.astype(F32) - other).ravel()) / jnp.linalg.norm(
        other.astype(F32).ravel()
    )


def _time(step: Any, arrays: list[jax.Array], calls: int) -> float:
    loop = Loop([partial(step, *arrays)], jax.block_until_ready)
    loop.run(1)
    return 1e6 * loop.run(calls) / calls


def measure(jobs: Mapping[str, Job] = JOBS, calls: int = 10) -> Iterator[tuple[str, list[Result]]]:
    """Yield each job's name, our result and optax's. Nothing compiles while calls are timed."""
    with ThreadPoolExecutor() as threads:
        prepared = list(threads.map(_prepared, jobs.values()))
    for name, (steps, arrays) in zip(jobs, prepared, strict=True):
        errors = jax.tree.leaves(jax.tree.map(_error, *(step(*arrays) for step in steps)))
        if not all(error < 2e-2 for error in errors):
            raise AssertionError(f"in {name}, optax differs from cupyloss by {errors}")
        times = zip(
            *([_time(x, arrays, calls) for x in steps] for _ in range(_ROUNDS)), strict=True
        )
        sizes = (step.memory_analysis().temp_size_in_bytes for step in steps)
        yield name, list(map(Result, map(median, times), sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have one of them")
    parser.add_argument("--calls", type=int, default=10, help="how many are timed together")
    arguments, ratios = parser.parse_args(), {}
    jobs = {name: x for name, x in JOBS.items() if any(w in name for w in arguments.words or [""])}
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print_header(["job"], ["cupyloss", "optax", "speed-up", "our scratch, MiB", "optax's"])
    for name, (ours, other) in measure(jobs, arguments.calls):
        ratios[name] = other.microseconds / ours.microseconds
        times, ratio = (ours.microseconds, other.microseconds), f"{ratios[name]:.2f}"
        print_row(name, *times, ratio, ours.scratch >> 20, other.scratch >> 20)
    if AIMED_AT.keys() <= ratios.keys():
        print(
            f"\nThe first four, in geometric mean: {geometric_mean(map(ratios.get, AIMED_AT)):.2f}"
        )


if __name__ == "__main__":
    main()
