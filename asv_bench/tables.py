"""Markdown tables of figures, printed row by row, so that a run that is cut short keeps them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def print_header(names: Sequence[str], figures: Sequence[str]) -> None:
    """The columns of `names` are aligned to the left, and those of `figures` to the right."""
    print(line([*names, *figures]), "|" + "---|" * len(names) + "--:|" * len(figures), sep="\n")


def print_row(*cells: str | float | None) -> None:
    """A number is rounded to a whole one, and None leaves its cell empty."""
    texts = (x if isinstance(x, str) else "" if x is None else f"{x:.0f}" for x in cells)
    print(line(texts), flush=True)
