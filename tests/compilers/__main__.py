"""Print the registers, scratch memory and loops of the kernels that some calls launch.

AMD's instruction counts are all that can be known of its speed without a card.
"""

import argparse
from fnmatch import fnmatch

from cupyloss._plan.launches import Kernel
from tests.cases import CASES
from tests.compilers.binaries import read_amd, read_nvidia
from tests.compilers.recorder import record, record_case
from tests.compilers.targets import TARGETS, Target
from tests.compilers.workloads import WORKLOADS


def main(arguments: list[str] | None = None) -> None:
    targets = {str(target): target for target in TARGETS}
    parser = argparse.ArgumentParser(prog="python -m tests.compilers", description=__doc__)
    parser.add_argument("pattern", nargs="?", help="names of calls, with * and ?; none lists them")
    parser.add_argument(
        "-t",
        "--target",
        action="append",
        choices=targets,
        help="may be repeated (default: hiprtc-gfx942 and nvrtc12-sm_90)",
    )
    parser.add_argument("-S", "--assembly", action="store_true", help="print the instructions too")
    options = parser.parse_args(arguments)
    if options.pattern is None:
        print(*WORKLOADS, *(case.id for case in CASES), sep="\n")
        return
    for name in options.target or ("hiprtc-gfx942", "nvrtc12-sm_90"):
        target = targets[name]
        kernels = _launched(options.pattern, target)
        if not kernels:
            parser.error(f"no call that matches {options.pattern!r} launches a kernel")
        for kernel, call in kernels.items():
            print(f"{target}  {kernel.name}  {call}")
            _report(kernel, target, options.assembly)


def _launched(pattern: str, target: Target) -> dict[Kernel, str]:
    records = []
    for name, run in WORKLOADS.items():
        if fnmatch(name, pattern):
            records += record(name, run, target.device)
    for case in CASES:
        if fnmatch(case.id, pattern):
            records += record_case(case, target.device)
    return {each.launch.kernel: f"{each.call}: {each.launch.purpose}" for each in records}


def _report(kernel: Kernel, target: Target, with_assembly: bool) -> None:
    path = target.compile(kernel)
    binary = read_amd(path)[0] if target.is_amd else read_nvidia(path)
    print(
        f"  {binary.registers} registers, {binary.scratch} bytes of scratch, "
        f"{len(binary.code.instructions)} instructions"
    )
    for start, loop in binary.code.loops():
        print(
            f"  loop at {start:5}: {len(loop.instructions):5} instructions, "
            f"{len(loop.loads):2} global loads ({len(loop.wide_loads)} of 16 bytes)"
        )
    if with_assembly:
        for position, instruction in enumerate(binary.code.instructions):
            print(f"  {position:5}  {instruction}")


if __name__ == "__main__":
    main()
