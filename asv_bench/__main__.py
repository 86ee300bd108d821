"""The command line: ``python -m asv_bench <command>``."""

from __future__ import annotations

import argparse
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asv_bench import coldstart, floor, miopen, suites
from asv_bench.cases import Case
from asv_bench.devices import get_device, has_gpu
from asv_bench.peers import GPU_PEERS
from asv_bench.report import markdown
from asv_bench.results import OURS, Row, csv_writer, read_rows
from asv_bench.timing import QUICK
from asv_bench.workers import default_jobs

Arguments = argparse.Namespace


def _floor(arguments: Arguments) -> list[Row]:
    """Time cupyloss alone, against the memory floor."""
    cases, kind = _cases(arguments, "headline"), arguments.device
    start = time.perf_counter()
    failed = {} if arguments.no_warm else floor.warm(cases, jobs=arguments.jobs, kind=kind)
    warmed = time.perf_counter()
    device = get_device(kind)
    print(f"{device.name}, copy {device.bandwidth / 1e9:.0f} GB/s")
    print("case, GPU us, share of floor speed, call us, [us of each kernel]")
    rows = floor.measure(cases, csv=arguments.csv, failed=failed, kind=kind, quiet=arguments.quiet)
    print(floor.summary(rows))
    print(f"warmed in {warmed - start:.1f} s, timed in {time.perf_counter() - warmed:.1f} s")
    return rows


def _compare(arguments: Arguments) -> list[Row]:
    """Time cupyloss beside the peers that are installed, and check that the results agree."""
    peers = [p for p in arguments.peers if arguments.device == "gpu" or p not in ("cupy", "liger")]
    cases = _cases(arguments, "jobs")
    rows = _contest(arguments, cases, peers, compile_seconds=arguments.compile_seconds)
    _draw(rows, arguments.plots or Path(arguments.csv).parent)
    return rows


def _miopen(arguments: Arguments) -> list[Row]:
    """Time MIOpen's published cases, beside PyTorch eager."""
    cases = _matching(list(miopen.published()), arguments.match)
    # Little needs compiling, and processes that take turns on the GPU slow each other down.
    arguments.jobs = arguments.jobs or min(default_jobs(), 6)
    return _contest(arguments, cases, ["eager"], effort=QUICK)


def _numpy(arguments: Arguments) -> list[Row]:
    """Time the NumPy path beside the plain NumPy expression. Needs no GPU."""
    arguments.jobs = 1
    return _contest(arguments, _cases(arguments, "cpu"), ["numpy"])


def _coldstart(arguments: Arguments) -> list[Row]:
    """Time the first call of a new process, with an empty and a filled disk cache."""
    cases = _matching(coldstart.CASES, arguments.match)
    rows = coldstart.cold_starts(cases, arguments.device, arguments.jobs or default_jobs())
    with csv_writer(arguments.csv) as write:
        for row in rows:
            write(row)
    print(markdown(rows, brief=True))
    return rows


def _report(arguments: Arguments) -> list[Row]:
    """Turn CSV files into Markdown and plots. Needs no GPU."""
    rows = read_rows(arguments.files)
    print(markdown(rows, brief=arguments.brief), end="")
    if arguments.plots:
        _draw(rows, arguments.plots)
    return []


def _contest(arguments: Arguments, cases: list[Case], peers: list[str], **more: Any) -> list[Row]:
    from asv_bench.compare import compare

    rows = compare(
        cases,
        peers,
        run=arguments.command,
        csv=arguments.csv,
        kind=arguments.device,
        processes=arguments.jobs,
        **more,
    )
    print(markdown(rows, brief=True))
    return rows


def _draw(rows: Sequence[Row], folder: Path) -> None:
    from asv_bench.plots import draw_all

    for path in draw_all(rows, folder):
        print(f"wrote {path}", file=sys.stderr)


def _cases(arguments: Arguments, *default_suites: str) -> list[Case]:
    names = arguments.suite or ([] if arguments.case else default_suites)
    return _matching(suites.select(names) + arguments.case, arguments.match)


def _matching(cases: list[Case], pattern: re.Pattern[str]) -> list[Case]:
    if matching := [case for case in dict.fromkeys(cases) if pattern.search(str(case))]:
        return matching
    sys.exit(f"no case matches {pattern.pattern!r}")


def _explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make argparse show why `parse` refused an argument."""

    def wrapper(text: str) -> Any:
        try:
            return parse(text)
        except (ValueError, re.error) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return wrapper


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m asv_bench")
    commands = parser.add_subparsers(dest="command", required=True)
    add = {}
    for function in (_floor, _compare, _miopen, _numpy, _coldstart, _report):
        name = function.__name__.lstrip("_")
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(function=function, device="cpu")
        add[name] = command.add_argument

    for name in ("floor", "compare", "numpy"):
        add[name]("--suite", nargs="+", choices=suites.SUITES)
        add[name]("--case", nargs="+", type=_explained(Case.parse), default=[], help="by name")
    for name in ("floor", "compare", "miopen", "numpy", "coldstart"):
        add[name]("--match", type=_explained(re.compile), default="", help="a regular expression")
        add[name]("--csv", default="compare.csv" if name == "compare" else None, metavar="FILE")
    for name in ("floor", "compare", "miopen", "coldstart"):
        add[name]("--jobs", type=int, help="processes that compile side by side")
        add[name]("--device", choices=["gpu", "cpu"], default="gpu", help="cpu tries the harness")
    for name in ("compare", "report"):
        add[name]("--plots", type=Path, metavar="FOLDER", help="where to draw")
    add["floor"]("--no-warm", action="store_true", help="skip the pool that compiles and tries")
    add["floor"]("--quiet", action="store_true", help="print only the summary")
    add["compare"]("--peers", nargs="+", choices=GPU_PEERS, default=GPU_PEERS)
    add["compare"](
        "--compile-seconds", type=float, default=math.inf, help="skip peers not compiled by then"
    )
    add["report"]("files", nargs="+", metavar="CSV")
    add["report"]("--brief", action="store_true", help="leave out the long tables")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if cupyloss itself failed on a case."""
    arguments = _parser().parse_args(argv)
    if arguments.device == "gpu" and not has_gpu():
        sys.exit(f"{arguments.command} needs CuPy and a GPU; numpy and report run without")
    rows = arguments.function(arguments)
    return int(any(row.error for row in rows if row.peer == OURS))


if __name__ == "__main__":
    sys.exit(main())
