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

_ONE_RUNTIME = (
    "from cupyloss._gpu.hip_runtimes import loaded_copies; assert not loaded_copies()[1:]"
)
_SEE_THE_MANUAL = "as the manual's page on installing shows"


def prepare() -> list[str]:
    """Import PyTorch if CuPy can share its ROCm, and return a sentence or two for each fault found.

    Nothing is done unless CuPy is ROCm's build.
    """
    builds = importlib.metadata.packages_distributions().get("cupy", [])
    if not any("rocm" in name for name in builds):
        return []
    return [*_about_hipcc(), *_about_libraries()]


def _about_hipcc() -> Iterator[str]:
    home, hipcc = os.environ.get("ROCM_HOME"), shutil.which("hipcc")
    if home and not Path(home, "bin", "hipcc").exists():
        yield (
            f"ROCM_HOME is {home}, which has no bin/hipcc. Set it to ROCm's folder, such as "
            f"/opt/rocm."
        )
    elif hipcc is None:
        yield (
            "CuPy needs hipcc to compile. Install amdrocm-core-sdk, or rocm-hip-sdk up to ROCm "
            "7.2, and add /opt/rocm/bin to PATH."
        )


def _about_libraries() -> Iterator[str]:
    has_pytorch = importlib.util.find_spec("torch") is not None
    if has_pytorch and _runs("import torch; assert torch.version.hip"):
        if _runs(f"import torch, cupy; {_ONE_RUNTIME}"):
            importlib.import_module("torch")
            if not _runs(f"import cupy, torch; {_ONE_RUNTIME}"):
                yield (
                    "Import torch before cupy in every program, as this check has done. In the "
                    "other order, CuPy does not find PyTorch's copy of ROCm."
                )
            return
        yield (
            f"CuPy cannot use the ROCm that PyTorch loads. Install PyTorch's build for ROCm 7 or "
            f"later, {_SEE_THE_MANUAL}."
        )
    elif has_pytorch:
        yield (
            f"PyTorch is not a ROCm build, or does not load, so it cannot use this GPU. For "
            f"cupyloss.torch, install its build for ROCm, {_SEE_THE_MANUAL}."
        )
    if importlib.util.find_spec("rocm_sdk") and not _runs("import cupy"):
        yield (
            f"ROCm was installed by pip, where CuPy does not look. Add its libraries to "
            f"LD_LIBRARY_PATH, {_SEE_THE_MANUAL}."
        )


def _runs(program: str) -> bool:
    """What matters is which library is imported first, so each question needs a new process."""
    return subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
