"""The cases that MIOpen's authors published with these operators.

miopen.csv holds their shapes, layouts and speed-ups over PyTorch eager on an AMD card, from pull
requests 2883, 3143, 3146, 3518 and 3649 of https://github.com/ROCm/MIOpen. Their cross-entropy
forward also writes the gradient, so it is `both` here. Their reduced multi-margin is `mean`.
"""

from __future__ import annotations

import csv
import functools
from pathlib import Path

from asv_bench.cases import Case


@functools.cache
def published() -> dict[Case, float]:
    """Return MIOpen's speed-up on each case."""
    speedups = {}
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        for record in csv.DictReader(file):
            name = record.pop("case")
            for dtype, speedup in record.items():
                if speedup:
                    speedups[Case.parse(name.replace("*", dtype))] = float(speedup)
    return speedups
