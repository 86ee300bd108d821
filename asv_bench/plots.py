"""Measured rows as pictures."""

from __future__ import annotations

import csv
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from asv_bench.analysis import Contest, contests, ours_in
from asv_bench.cases import YARDSTICK, Case
from asv_bench.results import Row

# Okabe and Ito's colours, with a shape each, so that they can be told apart in any vision.
_BLUE, _SKY, _GREEN = "#0072B2", "#56B4E9", "#009E73"
_ORANGE, _RED, _PINK, _GREY = "#E69F00", "#D55E00", "#CC79A7", "#777777"
_PEERS = {
    "cupy": ("plain CuPy", _GREY, "v"),
    "eager": ("PyTorch eager", _ORANGE, "s"),
    "index_add": ("index_add_", _SKY, "P"),
    "compile": ("torch.compile", _RED, "D"),
    "jax": ("jax.jit", _GREEN, "^"),
    "liger": ("Liger", _PINK, "X"),
}
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_WIDTH = 9


def draw_all(rows: Sequence[Row], folder: Path) -> list[Path]:
    """Draw every plot that `rows` have figures for, and return the files."""
    found = [contest for contest in contests(rows, "compare") if contest.case.op != YARDSTICK]
    large = [c for c in found if c.ours.is_large and not math.isnan(c.ours.gpu_us)]
    plots = {
        "large": (_large, large),
        "small": (_small, [contest for contest in found if not contest.ours.is_large]),
        "rows": (_row_sweep, ours_in(rows, "rows")),
        "scatter": (_scatter_sweep, ours_in(rows, "scatter")),
    }
    paths = []
    with mpl.rc_context(_STYLE):
        for name, (draw, data) in plots.items():
            if data:
                folder.mkdir(parents=True, exist_ok=True)
                paths.append(folder / f"{name}.png")
                draw(data).savefig(paths[-1], dpi=130)
    return paths


def draw_heads(figures: Path, path: Path) -> None:
    """Draw time against memory from the CSV file of `asv_bench.heads`, a panel for each model."""
    marks = {
        "PyTorch eager": (_ORANGE, "s"),
        "torch.compile": (_RED, "D"),
        "Liger": (_PINK, "X"),
        "Liger, chunk_mem_const=16": (_PINK, "P"),
        "cut-cross-entropy": (_GREEN, "^"),
    }
    models: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for row in csv.DictReader(figures.read_text().splitlines()):
        models[row["job"]][row["peer"]] = (
            max(float(row["megabytes"]), 1),
            float(row["milliseconds"]),
        )
    models = {job: own for job, own in models.items() if "the products alone" in own}
    if not models:
        return
    with mpl.rc_context(_STYLE):
        figure = Figure((_WIDTH, 5.6))
        panels = figure.subplots(2, -(-len(models) // 2), squeeze=False).flat
        for axes, (job, own) in zip(panels, models.items(), strict=False):
            ours = sorted(v for k, v in own.items() if re.fullmatch("cupyloss( in .*)?", k))
            axes.plot(*zip(*ours, strict=True), "o-", color=_BLUE, label="cupyloss, by max_memory")
            for peer in filter(own.__contains__, marks):
                axes.scatter(*own[peer], color=marks[peer][0], marker=marks[peer][1], label=peer)
            floor = own["the products alone"][1]
            axes.axhline(floor, color=_GREY, linewidth=0.8, label="the three products alone")
            axes.set(title=job, xscale="log", xlabel="extra memory, MB", ylim=(0, None))
            axes.set_xticks([1, 100, 10_000])
            _plain_ticks(axes)
        figure.supylabel("forward and backward, ms", fontsize="medium")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig(path, dpi=130)


def _large(found: Sequence[Contest]) -> Figure:
    figure, axes = _by_case(found, f"Large cases on {found[0].ours.device}: longer is faster")
    shares = [contest.ours.share for contest in found]
    axes.barh(range(len(found)), shares, 0.66, color=_BLUE, alpha=0.3, label="cupyloss")
    _mark_peers(axes, found, lambda c, peer: getattr(c.best("gpu_us", peer), "share", math.nan))
    axes.axvline(1, color=_GREY, linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("share of floor speed")
    _finish(figure, axes, [contest.speedup("gpu_us") for contest in found])
    return figure


def _small(found: Sequence[Contest]) -> Figure:
    figure, axes = _by_case(found, f"Small cases on {found[0].ours.device}: left is faster")
    ours = [contest.ours.call_us for contest in found]
    axes.scatter(ours, range(len(found)), 55, _BLUE, label="cupyloss", zorder=4)
    _mark_peers(axes, found, lambda c, peer: getattr(c.best("call_us", peer), "call_us", math.nan))
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    _plain_ticks(axes)
    axes.grid(axis="y")
    axes.set_xlabel("time per call, µs")
    _finish(figure, axes, [contest.speedup("call_us") for contest in found])
    return figure


def _by_case(found: Sequence[Contest], title: str) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, max(3, 1.3 + 0.21 * len(found))))
    axes = figure.subplots()
    axes.set_yticks(range(len(found)), [str(contest.case) for contest in found], fontsize=8)
    axes.set_ylim(len(found) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    axes.set_title(title)
    return figure, axes


def _mark_peers(
    axes: Axes, found: Sequence[Contest], value: Callable[[Contest, str], float]
) -> None:
    for peer, (label, colour, marker) in _PEERS.items():
        values = [value(contest, peer) for contest in found]
        if not all(map(math.isnan, values)):
            axes.scatter(
                values, range(len(found)), 20, colour, marker=marker, label=label, zorder=3
            )


def _finish(figure: Figure, axes: Axes, speedups: Sequence[float]) -> None:
    labels = ["" if math.isnan(s) else f"{s:.2f}\N{MULTIPLICATION SIGN}" for s in speedups]
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(labels)), labels, fontsize=8)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    right.set_ylabel("speed-up over the best peer")
    figure.legend(loc="outside lower center", ncols=7, columnspacing=1.2, handletextpad=0.4)


def _row_sweep(rows: Sequence[Row]) -> Figure:
    def style(case: Case) -> tuple[str, str, str]:
        label, dashes = ("forward", "-") if case.pass_ == "fwd" else ("with gradient", "--")
        return f"{case.dtype}, {label}", _BLUE if case.dtype == "bf16" else _RED, dashes

    return _sweep(rows, lambda case: case.function, style, "row length")


def _scatter_sweep(rows: Sequence[Row]) -> Figure:
    skews = sorted({row.parsed.skew for row in rows})

    def style(case: Case) -> tuple[str, str, str]:
        label = f"Zipf, exponent {case.skew:g}" if case.skew else "uniform indices"
        return label, (_BLUE, _GREEN, _ORANGE, _RED)[skews.index(case.skew) % 4], "-"

    return _sweep(rows, lambda case: f"getitem_backward, {case.dtype}", style, "elements in a row")


def _sweep(
    rows: Sequence[Row],
    title: Callable[[Case], str],
    style: Callable[[Case], tuple[str, str, str]],
    xlabel: str,
) -> Figure:
    """Draw a panel for each title, and in it a line for each (label, colour, dashes)."""
    panels: dict[str, dict[tuple[str, str, str], list[Row]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for row in rows:
        panels[title(row.parsed)][style(row.parsed)].append(row)
    figure = Figure((_WIDTH, 0.9 + 2.2 * len(panels)))
    grid = figure.subplots(len(panels), sharex=True, sharey=True, squeeze=False)[:, 0]
    legend = {}
    for axes, (name, lines) in zip(grid, panels.items(), strict=True):
        for (label, colour, dashes), points in lines.items():
            x, y = [row.parsed.row_length for row in points], [row.share for row in points]
            (legend[label],) = axes.plot(x, y, dashes, color=colour, marker=".", linewidth=1.2)
        axes.axhline(1, color=_GREY, linewidth=0.8)
        axes.set(title=name, xscale="log", ylabel="share of floor speed")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
    grid[0].set_title(rows[0].device, loc="right", color=_GREY)
    grid[-1].set(xlabel=f"{xlabel}, at constant total size", ylim=(0, None))
    _plain_ticks(grid[-1])
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    return figure


def _plain_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
