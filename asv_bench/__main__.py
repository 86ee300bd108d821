"""The command line: ``python -m asv_bench <command>``."""

from __future__ import annotations

import argparse
import sys
import time

from asv_bench import floor, suites
from asv_bench.cases import Case
from asv_bench.devices import get_device


def _floor(arguments: argparse.Namespace) -> int:
    cases, kind = _cases(arguments), arguments.device
    start = time.perf_counter()
    failed = {} if arguments.no_warm else floor.warm(cases, jobs=arguments.jobs, kind=kind)
    warmed = time.perf_counter()
    device = get_device(kind)
    print(f"{device.name}, copy {device.bandwidth / 1e9:.0f} GB/s")
    print("case, GPU us, share of floor speed, call us, [us of each kernel]")
    rows = floor.measure(cases, csv=arguments.csv, failed=failed, kind=kind, quiet=arguments.quiet)
    print(floor.summary(rows))
    print(f"warmed in {warmed - start:.1f} s, timed in {time.perf_counter() - warmed:.1f} s")
    return 0


def _cases(arguments: argparse.Namespace) -> list[Case]:
    names = arguments.suite or ([] if arguments.case else ["headline"])
    return suites.select(names, arguments.match) + arguments.case


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("floor")
    command.set_defaults(run=_floor)
    command.add_argument("--suite", nargs="+", choices=suites.SUITES)
    command.add_argument("--case", nargs="+", type=Case.parse, default=[])
    command.add_argument("--match", default="")
    command.add_argument("--csv")
    command.add_argument("--jobs", type=int)
    command.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    command.add_argument("--no-warm", action="store_true")
    command.add_argument("--quiet", action="store_true")
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
