"""Views of the measured rows that the tables and the plots share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from asv_bench import miopen, suites
from asv_bench.cases import Case
from asv_bench.peers import library
from asv_bench.results import OURS, Row

Clock = Literal["gpu_us", "call_us"]


@dataclass
class Contest:
    """One case, as cupyloss and its peers ran it in one run."""

    case: Case
    ours: Row
    peers: list[Row]

    def best(self, clock: Clock, among: str | None = None) -> Row | None:
        """Return the fastest peer, or the fastest form of the library `among`."""
        rows = [
            row
            for row in self.peers
            if among in (None, library(row.peer)) and not math.isnan(getattr(row, clock))
        ]
        return min(rows, key=lambda row: getattr(row, clock), default=None)

    def speedup(self, clock: Clock, among: str | None = None) -> float:
        """Return how many times as fast as that peer cupyloss is; NaN if there is none."""
        best = self.best(clock, among)
        return getattr(best, clock) / getattr(self.ours, clock) if best else math.nan


def contests(rows: Iterable[Row], run: str) -> list[Contest]:
    by_case = defaultdict(list)
    for row in rows:
        if row.run == run and not row.error:
            by_case[row.device, row.case].append(row)
    found = [
        Contest(ours.parsed, ours, [row for row in group if row is not ours])
        for group in by_case.values()
        for ours in group
        if ours.peer == OURS
    ]
    order = _order()
    return sorted(found, key=lambda contest: order.get(contest.case, len(order)))


def ours_in(rows: Iterable[Row], *names: str) -> list[Row]:
    """Return the latest GPU measurement of cupyloss on each case of the suites `names`."""
    latest = {
        row.case: row
        for row in rows
        if row.peer == OURS and row.run in ("floor", "compare") and not math.isnan(row.gpu_us)
    }
    return [latest[name] for name in map(str, suites.select(names)) if name in latest]


def speedups(found: Sequence[Contest], clock: Clock, among: str | None = None) -> list[float]:
    """Return the speed-up on each case that has such a peer."""
    figures = (contest.speedup(clock, among) for contest in found)
    return [figure for figure in figures if not math.isnan(figure)]


def _order() -> dict[Case, int]:
    """Rows arrive in the order that processes finish; reports follow that of the suites."""
    cases = dict.fromkeys([*suites.select(suites.SUITES), *miopen.published()])
    return {case: position for position, case in enumerate(cases)}
