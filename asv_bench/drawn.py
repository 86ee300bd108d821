"""Large cases of random shape and layout, which show what lies between the chosen ones."""

from __future__ import annotations

import math
from random import Random

from asv_bench.cases import DTYPES, Case

LOSSES, GETITEMS = 200, 100
# What a case reads, or for getitem reads and writes.
_BYTES = (80e6, 400e6)


def cases(seed: int = 0) -> list[Case]:
    random = Random(seed)
    return [_loss(random) for _ in range(LOSSES)] + [_getitem(random) for _ in range(GETITEMS)]


def _between(random: Random, low: float, high: float) -> float:
    """Every order of magnitude is as likely as any other."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _length(random: Random, low: float, high: float) -> int:
    """Half are multiples of 8, as the sizes of models tend to be."""
    length = round(_between(random, low, high))
    return length - length % 8 if length > 8 and random.random() < 0.5 else length


def _loss(random: Random) -> Case:
    op, dtype = random.choice(["focal", "ce", "margin", "triplet"]), random.choice(["bf16", "f32"])
    inputs = {"focal": 2, "triplet": 3}.get(op, 1)
    size = int(_between(random, *_BYTES)) // (inputs * DTYPES[dtype].itemsize)
    length = _length(random, 2, 50_000)
    call = (random.choice(["mean", "none"]), random.choice(["fwd", "both"]))
    if op != "focal" and random.random() < 1 / 3:
        inner = _length(random, 2, size / length / 2)
        shape = (size // (length * inner), length, inner)
        return Case(op, shape, dtype, "c", *call, (("axis", 1),))
    layout = random.choice("ccctso" + "m" * (inputs > 1))
    return Case(op, (size // length, length), dtype, layout, *call)


def _getitem(random: Random) -> Case:
    dtype, layout = random.choice(["bf16", "f32"]), random.choice(["c", "zipf"])
    width, keys_per_index = _length(random, 32, 8192), _between(random, 1 / 64, 8)
    rows = _between(random, *_BYTES) / (width * DTYPES[dtype].itemsize)
    count = round(rows / (1 + keys_per_index))
    return Case("getitem", (round(rows - count), width), dtype, layout, str(count), "bwd")
