"""CuPy's real ROCm wheel on a stand-in for the HIP runtime. One process can hold only one CuPy."""

import os
import subprocess
import sys

import pytest

from tests import emulator
from tests.compilers.toolchains import HIPRTC
from tests.optional import library
from tests.rocm.build import HEADERS, WHEEL
from tests.toolchain import CHECKOUT, unavailable

pytestmark = pytest.mark.rocm

# CuPy asks it for its folders of headers, and the self-check for its version.
HIPCC = f"""#!/bin/sh
echo "HIP version: 7.0 (a stand-in)"
printf '#include <...> search starts here:\\n {HEADERS}\\nEnd of search list.\\n' >&2
"""
# An architecture, CuPy's variables, and the checks that depend on those.
MACHINES = {
    "MI300X": ("gfx942", {}, "not xla"),
    "JAX": ("gfx942", {"JAX_PLATFORMS": "cpu"}, "xla"),
    "Radeon": ("gfx1100", {}, "so_is_the_plan or readme or bfloat16 or index or every_launch"),
    "per-thread-streams": (
        "gfx942",
        {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"},
        "stream or graph or dlpack",
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_real_wheel(tmp_path, machine):
    if machine == "JAX":
        library("jax")
    emulator.require()
    HIPRTC.require()
    if not (WHEEL.exists() and HEADERS.exists()):
        unavailable("CuPy's ROCm wheel is missing: run `.ci/install-toolchains cupy-rocm`")
    arch, variables, chosen = MACHINES[machine]
    (tmp_path / "hipcc").touch(0o755)
    (tmp_path / "hipcc").write_text(HIPCC)
    environment = (
        os.environ
        | variables
        | {
            "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(WHEEL),
            "CUPY_CACHE_DIR": str(tmp_path / "cache"),
            "CUPYLOSS_TEST_ARCH": arch,
        }
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        # It would import PyTorch, whose ROCm build brings the real runtime.
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "tests/rocm/checks.py",
    ]
    finished = subprocess.run(
        [*command, "-k", chosen], cwd=CHECKOUT, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
