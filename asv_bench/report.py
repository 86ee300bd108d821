"""Measured rows as Markdown."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from asv_bench import miopen, suites
from asv_bench.agreement import TOLERANCE
from asv_bench.analysis import Clock, Contest, contests, ours_in, speedups
from asv_bench.peers import GPU_PEERS, library
from asv_bench.results import Row
from asv_bench.tables import line
from asv_bench.timing import EVENTS

_CLOCKS: dict[Clock, str] = {"gpu_us": "GPU time", "call_us": "call time"}


def markdown(rows: Sequence[Row], *, brief: bool = False) -> str:
    """Return every section that `rows` can fill. `brief` leaves out the long tables."""
    found = contests(rows, "compare")
    large = [contest for contest in found if contest.ours.is_large]
    small = [contest for contest in found if not contest.ours.is_large]
    sections = {"Headline": _headline(large, small), "Real jobs": _jobs(found)}
    if not brief:
        sections |= {
            "Large cases: GPU time in µs": _comparison(large, "gpu_us"),
            "Small cases: call time in µs": _comparison(small, "call_us"),
            "Options and layouts": _against_floor(ours_in(rows, "options")),
            "Cold start": _cold_starts(rows),
        }
    sections |= {
        "MIOpen's cases": _miopen(contests(rows, "miopen")),
        "NumPy path": _numpy(contests(rows, "numpy")),
        "Where a peer wins": _defeats(rows, brief),
        "Results that differ": _disagreements(rows, brief),
        "Failures": _failures(rows, brief),
    }
    devices = ", ".join(sorted({row.device for row in rows if row.device}))
    opening = f"Measured on: {devices}."
    if by_events := sum(EVENTS in row.kernels for row in rows):
        opening += f" {by_events} GPU times come from events, and include gaps between kernels."
    parts = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([opening, *parts]) + "\n"


def _table(header: Sequence[str], body: Iterable[Sequence[str]], brief: bool = False) -> str:
    lines = list(map(line, body))
    if not lines:
        return ""
    if brief and len(lines) > 12:
        lines[12:] = [f"| and {len(lines) - 12} more |"]
    return "\n".join([line(header), "|---" * len(header) + "|", *lines])


def times(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}\N{MULTIPLICATION SIGN}"


def percent(value: float) -> str:
    return f"{value:.0%}"


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.{0 if value >= 100 else 1}f}"


def _headline(large: Sequence[Contest], small: Sequence[Contest]) -> str:
    large, small = ([x for x in found if x.case.is_loss] for found in (large, small))
    figures = {
        "Large losses, share of floor speed": ([x.ours.share for x in large], percent),
        "Large losses, against the best peer": (speedups(large, "gpu_us"), times),
        "Large losses, against PyTorch eager": (speedups(large, "gpu_us", "eager"), times),
        "Small losses, a call against the best peer's": (speedups(small, "call_us"), times),
    }
    return _table(
        ["", "geometric mean", "cases"],
        (
            [what, style(geometric_mean(own)), str(len(own))]
            for what, (own, style) in figures.items()
            if own
        ),
    )


def _jobs(found: Sequence[Contest]) -> str:
    def line(job: str, contest: Contest) -> list[str]:
        clock: Clock = "gpu_us" if contest.ours.is_large else "call_us"
        best, eager = contest.best(clock), contest.best(clock, "eager")
        return [
            job,
            _number(getattr(contest.ours, clock)),
            percent(contest.ours.share) if contest.ours.is_large else "",
            _number(getattr(eager, clock, math.nan)),
            f"{_number(getattr(best, clock))} ({library(best.peer)})" if best else "",
            times(contest.speedup(clock)),
        ]

    by_name = {str(contest.case): contest for contest in found}
    return _table(
        ["job", "cupyloss, µs", "of floor speed", "PyTorch, µs", "best peer, µs", "speed-up"],
        (line(job, by_name[name]) for job, name in suites.JOBS.items() if name in by_name),
    )


def _comparison(found: Sequence[Contest], clock: Clock) -> str:
    present = {library(row.peer) for contest in found for row in contest.peers}
    peers = [peer for peer in GPU_PEERS if peer in present]

    def line(contest: Contest) -> list[str]:
        ours, speedup = contest.ours, contest.speedup(clock)
        theirs = [getattr(contest.best(clock, peer), clock, math.nan) for peer in peers]
        return [
            f"`{contest.case}`",
            f"**{_number(getattr(ours, clock))}**",
            percent(ours.share) if clock == "gpu_us" else _number(ours.gpu_us),
            *map(_number, theirs),
            times(speedup),
        ]

    second = "of floor speed" if clock == "gpu_us" else "its GPU time"
    return _table(["case", "cupyloss", second, *peers, "speed-up"], map(line, found))


def _against_floor(rows: Sequence[Row]) -> str:
    return _table(
        ["case", "GPU µs", "of floor speed", "extra memory, kB"],
        (
            [f"`{r.case}`", _number(r.gpu_us), percent(r.share), _number(r.extra_bytes / 1e3)]
            for r in rows
        ),
    )


def _cold_starts(rows: Sequence[Row]) -> str:
    return _table(
        ["case", "empty cache, s", "disk cache, s", "compiles for a new size"],
        (
            [f"`{row.case}`", f"{row.cold_s:.2f}", f"{row.cached_s:.2f}", f"{row.recompiles:.0f}"]
            for row in rows
            if row.run == "coldstart" and not row.error
        ),
    )


def _miopen(found: Sequence[Contest]) -> str:
    groups = defaultdict(list)
    for contest in found:
        if not math.isnan(contest.speedup("gpu_us")):
            groups[contest.case.op, contest.case.pass_].append(contest)

    def spread(figures: list[float]) -> str:
        return f"{times(geometric_mean(figures))} ({times(min(figures))})"

    table = _table(
        ["operator", "pass", "cases", "cupyloss, GPU time", "cupyloss, call time", "MIOpen"],
        (
            [
                *key,
                str(len(group)),
                *(spread([contest.speedup(clock) for contest in group]) for clock in _CLOCKS),
                spread([miopen.published()[contest.case] for contest in group]),
            ]
            for key, group in sorted(groups.items())
        ),
    )
    note = (
        "Speed-up over PyTorch eager: geometric mean (worst). MIOpen's figures are its authors', "
        "from an AMD card, so the cards differ."
    )
    return table and f"{note}\n\n{table}"


def _numpy(found: Sequence[Contest]) -> str:
    return _table(
        ["case", "cupyloss, µs", "plain, µs", "speed-up", "temporaries, MB", "plain's, MB"],
        (
            [
                f"`{contest.case}`",
                _number(contest.ours.call_us),
                _number(plain.call_us),
                times(contest.speedup("call_us", "numpy")),
                _number(contest.ours.extra_bytes / 1e6),
                _number(plain.extra_bytes / 1e6),
            ]
            for contest in found
            if (plain := contest.best("call_us", "numpy"))
        ),
    )


def _defeats(rows: Sequence[Row], brief: bool) -> str:
    defeats = [
        (contest.speedup(clock), contest, clock, best)
        for run in ("compare", "miopen", "numpy")
        for contest in contests(rows, run)
        for clock in _CLOCKS
        if (best := contest.best(clock)) and contest.speedup(clock) < 1
    ]
    return _table(
        ["case", "clock", "cupyloss, µs", "peer", "peer, µs", "speed-up"],
        (
            [
                f"`{contest.case}`",
                _CLOCKS[clock],
                _number(getattr(contest.ours, clock)),
                best.peer,
                _number(getattr(best, clock)),
                times(speedup),
            ]
            for speedup, contest, clock, best in sorted(defeats, key=lambda defeat: defeat[0])
        ),
        brief,
    )


def _disagreements(rows: Sequence[Row], brief: bool) -> str:
    return _table(
        ["case", "peer", "norm-wise difference"],
        (
            [f"`{row.case}`", row.peer, f"{row.difference:.2g}"]
            for row in rows
            if row.difference > TOLERANCE[row.parsed.dtype]
        ),
        brief,
    )


def _failures(rows: Sequence[Row], brief: bool) -> str:
    body = ([f"`{row.case}`", row.peer, row.error[:200]] for row in rows if row.error)
    return _table(["case", "peer", "error"], body, brief)
