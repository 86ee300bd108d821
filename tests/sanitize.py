"""Run every kernel of the table, with good and bad labels, for a memory checker to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 python -m tests.sanitize

Use racecheck and initcheck likewise. ``--shard 2/8`` runs the second of eight parts.
"""

import argparse
import re

from tests.backends import GpuBackend
from tests.cases import CASES
from tests.problems import leaves
from tests.spoiling import with_bad_indices, with_bad_labels, with_bad_targets


def run(backend, case):
    """Make the case's calls, and return how many."""
    problem = case.problem()
    spoiled = with_bad_labels(problem) or with_bad_targets(problem) or with_bad_indices(problem)
    with backend.shrunk(case.device, case.wave) as device:
        results = case.run(device)
        if spoiled:
            results += [
                spoiled[0].but(check=False).on(device).call(method) for method in case.methods
            ]
        # Reading the results back waits for them, and shows initcheck any cell left unwritten.
        for array in leaves(tuple(results)):
            device.asnumpy(array)
    return len(results)


def select(shard, pattern):
    number, count = map(int, shard.split("/"))
    if not 1 <= number <= count:
        raise ValueError(f"--shard must be K/N with K from 1 to N, got {shard}")
    return [case for case in CASES if re.search(pattern, case.id)][number - 1 :: count]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shard", default="1/1", metavar="K/N")
    parser.add_argument("--match", default="", metavar="REGEX", help="only cases with such an id")
    parser.add_argument("--verbose", action="store_true", help="name each case before it runs")
    arguments = parser.parse_args()
    cases = select(arguments.shard, arguments.match)

    backend = GpuBackend()
    # The pool carves arrays out of larger blocks, inside which an overrun goes unseen.
    backend.cupy.cuda.set_allocator(None)
    calls = 0
    for case in cases:
        if arguments.verbose:
            print(case.id, flush=True)
        calls += run(backend, case)
    print(f"{len(cases)} cases, {calls} calls, {len(backend.runtime._functions)} kernels")


if __name__ == "__main__":
    main()
