"""Name the known causes of trouble in an installation for AMD GPUs."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_ROCM = "7"
_PROBE = "import torch; print(torch.version.hip, torch.cuda.is_available())"
_START_CUPY = "import cupy; cupy.cuda.is_available()"


def advice() -> list[str]:
    """Return a sentence or two for each fault found. There is none unless CuPy is ROCm's build."""
    builds = importlib.metadata.packages_distributions().get("cupy", [])
    if not any("rocm" in name for name in builds):
        return []
    return [*_about_rocm(), *_about_pytorch()]


def _about_rocm() -> Iterator[str]:
    home, hipcc = os.environ.get("ROCM_HOME"), shutil.which("hipcc")
    if home and not Path(home, "bin", "hipcc").exists():
        yield (
            f"ROCM_HOME is {home}, which has no bin/hipcc. Set it to the folder of ROCm {_ROCM}, "
            f"such as /opt/rocm."
        )
    elif hipcc is None:
        yield (
            "CuPy needs hipcc to compile. Install rocm-hip-sdk, set ROCM_HOME to its folder, such "
            "as /opt/rocm, and add $ROCM_HOME/bin to PATH."
        )


def _about_pytorch() -> Iterator[str]:
    if importlib.util.find_spec("torch") is None:
        return
    version, sees_gpu = _ask(_PROBE)
    remedy = f"Install PyTorch's build for ROCm {_ROCM}, as the manual's install page shows."
    if version is None:
        yield f"PyTorch is not a ROCm build, or does not load, so it cannot use this GPU. {remedy}"
    elif version.split(".")[0] != _ROCM:
        yield f"PyTorch is built for ROCm {version}, but CuPy for ROCm {_ROCM}. {remedy}"
    if sees_gpu and not _ask(f"{_START_CUPY}; {_PROBE}")[1]:
        yield (
            "PyTorch sees no GPU once CuPy has started (PyTorch issue 152941). Import torch before "
            "cupy in every program that uses both."
        )


def _ask(program: str) -> tuple[str | None, bool]:
    """What matters is which library starts first, so each question needs a new process."""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    version, sees_gpu = finished.stdout.split()[-2:] if finished.returncode == 0 else ("None", "")
    return None if version == "None" else version, sees_gpu == "True"
