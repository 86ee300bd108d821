"""Run a loss of each family here, compare it with float64, and print what a bug report needs."""

from __future__ import annotations

import argparse
import importlib.util
import math
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cupyloss._core.blocks import NDArray
from cupyloss._gpu.runtime import Runtime, require_gpu
from cupyloss._selfcheck import machine, rocm
from cupyloss._selfcheck.cases import BF16, CASES, F16, F32, F64, ON_TENSORS, Case

# The documented bounds. A 16-bit result may be off by one rounding.
_TOLERANCES = {F16: 2.0**-11, BF16: 2.0**-8, F32: 2e-6, F64: 1e-12}
# A GPU shows its speed only on inputs for which float64 on the CPU would take too long. So the GPU
# gets several copies of a small input, and the CPU gets one.
_GPU_COPIES = 32
_GPU_CALLS = 20
_ROW = "{:<33}{:<9}{:<17}{:>8}{:>9}{:>8}  {}"


class Outcome(NamedTuple):
    error: float
    """The largest norm-wise relative error among the results."""
    is_right: bool
    seconds: float
    nbytes: int
    """Of the inputs and the results."""


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 if every result is right, and no GPU was passed over."""
    argparse.ArgumentParser(prog="python -m cupyloss", description=__doc__).parse_args(argv)
    # On ROCm this may import PyTorch, which has to come before CuPy.
    advice = rocm.prepare()
    facts, runtime, cases = machine.describe_host(), None, list(CASES)
    try:
        runtime = require_gpu()
    except RuntimeError as reason:
        facts["Device"] = f"the CPU, through NumPy. {reason}"
    else:
        facts |= machine.describe_gpu(runtime)
        facts["PyTorch"], shares_gpu = machine.describe_pytorch(runtime)
        if shares_gpu:
            cases.append(ON_TENSORS)
    for name, fact in (*facts.items(), *(("Advice", sentence) for sentence in advice)):
        print(f"{name:<10}{fact}")

    print("\nValue and gradient against float64, and the time of a whole call:")
    print(_ROW.format("operator", "dtype", "shape", "error", "ms", "GB/s", "").rstrip())
    failures = sum(not _report(case, runtime) for case in cases)
    where = "the CPU" if runtime is None else "the GPU"
    if failures:
        print(f"\n{failures} of {len(cases)} checks FAILED on {where}. Please report this output.")
        return 1
    print(f"\nAll {len(cases)} checks passed on {where}.")
    if runtime is None and importlib.util.find_spec("cupy"):
        print("NO GPU WAS CHECKED, although CuPy is installed. The line `Device` above says why.")
        return int(machine.has_gpu_driver())
    return 0


def _report(case: Case, runtime: Runtime | None) -> bool:
    copies, calls = (1, 1) if runtime is None else (_GPU_COPIES, _GPU_CALLS)
    shape = "x".join(map(str, (copies * case.shape[0], *case.shape[1:])))
    what = (case.title, case.dtype.name, shape)
    try:
        error, is_right, seconds, nbytes = check(case, runtime, copies, calls)
    except Exception:
        # One kernel that does not compile should not hide how the others fare.
        print(_ROW.format(*what, "", "", "", "FAILED"), traceback.format_exc(), sep="\n")
        return False
    figures = (f"{error:.1e}", f"{seconds * 1e3:.3f}", f"{nbytes / seconds / 1e9:.1f}")
    print(_ROW.format(*what, *figures, "ok" if is_right else "MISMATCH"), flush=True)
    return is_right


def check(case: Case, runtime: Runtime | None, copies: int, calls: int) -> Outcome:
    """Run `case` on `copies` of its samples: once for the results, then `calls` times to time."""
    inputs = case.inputs(np.random.default_rng(0))
    arrays = [np.concatenate([array] * copies) for array in inputs]
    if runtime is not None:
        arrays = [runtime.upload(array) for array in arrays]
    results = case.run(arrays)
    if runtime is not None:
        results = [runtime.download(result) for result in results]
    seconds = _seconds_per_call(lambda: case.run(arrays), runtime, calls)

    pairs = zip(results, case.expected(inputs), strict=True)
    errors = [_relative_error(result, expected, copies) for result, expected in pairs]
    is_right = all(e <= _TOLERANCES[x.dtype] for e, x in zip(errors, results, strict=True))
    nbytes = copies * sum(x.nbytes for x in inputs) + sum(x.nbytes for x in results)
    return Outcome(float(np.max(errors)), is_right, seconds, nbytes)


def _seconds_per_call(call: Callable[[], object], runtime: Runtime | None, calls: int) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if runtime is not None:
            runtime.cupy.cuda.get_current_stream().synchronize()
        return time.perf_counter() - start

    # The first batch also pays for growing the memory pool.
    return min(batch(), batch()) / calls


def _relative_error(result: NDArray, expected: NDArray, copies: int) -> float:
    if result.shape == expected.shape:
        # This result is a sum over the samples, and so over the copies.
        expected, parts = copies * expected, [result]
    else:
        parts = np.split(result, copies)
    squares = sum(np.square(part.astype(np.float64) - expected).sum() for part in parts)
    return math.sqrt(squares / len(parts) / np.square(expected).sum())
