"""The project's speed targets, each judged on measured rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from asv_bench import suites
from asv_bench.analysis import contests, ours_in, speedups
from asv_bench.cases import Case
from asv_bench.results import OURS, Row

LEVEL = 0.95
"""The speed-up that still counts as level with a peer."""
WIDE = 32
"""The fewest elements in a getitem row that is not narrow."""

Figures = Mapping[str, float]
"""A number for each case, by name."""
Style = Callable[[float], str]


class Verdict(NamedTuple):
    what: str
    target: str
    figure: str = "not measured"
    met: bool | None = None


def times(value: float) -> str:
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def percent(value: float) -> str:
    return f"{value:.0%}"


def _fine_percent(value: float) -> str:
    """A share that just misses its target must not be rounded up to it."""
    return f"{value:.1%}"


def verdicts(rows: Sequence[Row]) -> list[Verdict]:
    groups = (_against_floor, _against_peers, _overheads)
    return [verdict for group in groups for verdict in group(rows)]


def memory_allowance(case: Case) -> int:
    """1 MB, and four words a row; for getitem, eight words an index and a float32 result."""
    if case.op == "getitem":
        return 2**20 + 64 * int(case.reduction) + 4 * math.prod(case.shape)
    return 2**20 + (0 if case.is_elementwise else 32 * math.prod(case.loss_shape))


def _against_floor(rows: Sequence[Row]) -> Iterator[Verdict]:
    for suite in ("headline", "options", "rows", "random"):
        large = [row for row in ours_in(rows, suite) if row.is_large and row.parsed.is_loss]
        shares = {row.case: row.share for row in large}
        what = f"Large losses (`{suite}`), share of floor speed"
        yield _mean(what, shares, 0.8, _fine_percent)
        yield _each(what, shares, 0.6, _fine_percent)
    for label, names in (("", ("headline", "options", "scatter")), (" (`random`)", ("random",))):
        wide = {
            row.case: row.share
            for row in ours_in(rows, *names)
            if row.is_large and row.parsed.op == "getitem" and row.parsed.row_length >= WIDE
        }
        what = f"Large getitem{label}, rows of {WIDE} or more, share of floor speed"
        yield _each(what, wide, 0.5, _fine_percent)


def _against_peers(rows: Sequence[Row]) -> Iterator[Verdict]:
    found = contests(rows, "compare")
    large = [c for c in found if c.ours.is_large]
    narrow = [c for c in large if c.case.op == "getitem" and c.case.row_length < WIDE]
    small_losses = [c for c in found if not c.ours.is_large and c.case.is_loss]
    small_getitems = [c for c in found if not c.ours.is_large and c.case.op == "getitem"]

    what = "Large cases but narrow getitem, against the best peer"
    figures = speedups([c for c in large if c not in narrow], "gpu_us")
    yield _mean(what, figures, 1.8)
    yield _each(what, figures, LEVEL)

    ordered = [c for c in narrow if c.case.option("deterministic", True)]
    atomic = [c for c in narrow if c not in ordered]
    what = "Large narrow getitem"
    yield _each(f"{what}, against PyTorch eager", speedups(ordered, "gpu_us", "eager"), 1)
    figures = speedups(atomic, "gpu_us")
    yield _each(f"{what}, `deterministic=False`, against the best peer", figures, LEVEL)

    figures = speedups(small_losses, "call_us")
    yield _mean("Small losses, call time against the best peer", figures, 2)
    figures = {
        str(c.case): c.ours.call_us / add.ours.call_us
        for add in found
        if str(add.case) == suites.ADD
        for c in small_losses
        if c.case.pass_ == "fwd"
    }
    yield _at_most("Small losses, forward call time over that of `cupy.add`", figures, 2, times)

    what = "Small getitem, call time against"
    yield _each(f"{what} `cupy.add.at`", speedups(small_getitems, "call_us", "cupy"), 1)
    yield _each(f"{what} `index_add_`", speedups(small_getitems, "call_us", "index_add"), LEVEL)

    published = contests(rows, "miopen")
    yield _each("MIOpen's cases, GPU time against PyTorch eager", speedups(published, "gpu_us"), 1)
    yield _each(
        "MIOpen's cases, call time against PyTorch eager", speedups(published, "call_us"), 1
    )
    figures = speedups(contests(rows, "numpy"), "call_us")
    yield _each("NumPy path, against the plain expression", figures, 1)


def _overheads(rows: Sequence[Row]) -> Iterator[Verdict]:
    on_gpu = [r for r in rows if r.peer == OURS and not math.isnan(r.gpu_us + r.extra_bytes)]
    losses = {
        r.case: r.extra_bytes / memory_allowance(r.parsed) for r in on_gpu if r.parsed.is_loss
    }
    what = "Losses, extra device memory as a share of 1 MB and four words a row"
    yield _at_most(what, losses, 1, percent)
    getitems = {
        row.case: row.extra_bytes / memory_allowance(row.parsed)
        for row in on_gpu
        if row.parsed.op == "getitem"
    }
    what = "Getitem, extra memory as a share of 1 MB, eight words an index and a float32 result"
    yield _at_most(what, getitems, 1, percent)

    starts = [row for row in rows if row.run == "coldstart" and not row.error]
    seconds = "{:.2f} s".format
    yield _at_most("First call, empty cache", {r.case: r.cold_s for r in starts}, 2, seconds)
    yield _at_most("First call, disk cache", {r.case: r.cached_s for r in starts}, 0.3, seconds)
    recompiles = {row.case: row.recompiles for row in starts}
    yield _at_most("Kernels compiled for a new size", recompiles, 0, "{:.0f}".format)


def _mean(what: str, figures: Figures, bound: float, style: Style = times) -> Verdict:
    target = f"geometric mean ≥ {style(bound)}"
    if not figures:
        return Verdict(what, target)
    mean = geometric_mean(figures.values())
    return Verdict(what, target, f"{style(mean)} over {len(figures)} cases", mean >= bound)


def _each(what: str, figures: Figures, bound: float, style: Style = times) -> Verdict:
    misses = sum(figure < bound for figure in figures.values())
    return _worst(what, f"each ≥ {style(bound)}", figures, min, misses, style)


def _at_most(what: str, figures: Figures, bound: float, style: Style) -> Verdict:
    misses = sum(figure > bound for figure in figures.values())
    return _worst(what, f"each ≤ {style(bound)}", figures, max, misses, style)


def _worst(
    what: str, target: str, figures: Figures, pick: Callable[..., str], misses: int, style: Style
) -> Verdict:
    if not figures:
        return Verdict(what, target)
    name = pick(figures, key=figures.get)
    count = f"{misses} of {len(figures)} miss" if misses else f"{len(figures)} cases"
    return Verdict(what, target, f"worst {style(figures[name])} (`{name}`); {count}", not misses)
