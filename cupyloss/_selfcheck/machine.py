"""Describe the software and the device, as fully as a bug report needs."""

from __future__ import annotations

import importlib
import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np

import cupyloss
from cupyloss._gpu.runtime import Runtime

_DRIVERS = (Path("/dev/kfd"), Path("/dev/nvidiactl"))


def has_gpu_driver() -> bool:
    """Whether Linux has AMD's or NVIDIA's driver for computing, whatever CuPy makes of it."""
    return any(path.exists() for path in _DRIVERS)


def describe_host() -> dict[str, str]:
    return {
        "cupyloss": cupyloss.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "NumPy": f"{np.__version__}, with ml_dtypes {ml_dtypes.__version__}",
    }


def describe_gpu(runtime: Runtime) -> dict[str, str]:
    api, device_id = runtime.cupy.cuda.runtime, runtime.current_device()
    device, properties = runtime.device(device_id), api.getDeviceProperties(device_id)
    if runtime.is_hip:
        toolkit, compiler = "ROCm", _hipcc()
        architecture = properties.get("gcnArchName", b"unknown architecture").decode()
    else:
        toolkit = "CUDA"
        compiler = "NVRTC {}.{}".format(*runtime.cupy.cuda.nvrtc.getVersion())
        architecture = "sm_{major}{minor}".format_map(properties)
    return {
        "CuPy": runtime.cupy.__version__,
        toolkit: f"runtime {api.runtimeGetVersion()}, driver {api.driverGetVersion()}",
        "Compiler": compiler,
        "Device": f"{device.name} ({architecture}), number {device_id} of {api.getDeviceCount()}",
        "Figures": (
            f"wave size {device.wave}, {device.multiprocessors} multiprocessors, "
            f"{device.shared_per_multiprocessor // 2**10} KiB shared, "
            f"{properties['totalGlobalMem'] / 2**30:.0f} GiB"
        ),
    }


def describe_pytorch(runtime: Runtime) -> tuple[str, bool]:
    """Return its version or what ails it, and whether its tensors can be on this GPU."""
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        return f"not checked: {error}", False
    if bool(torch.version.hip) == runtime.is_hip and torch.cuda.is_available():
        return torch.__version__, True
    return f"not checked: {torch.__version__} cannot use this GPU", False


def _hipcc() -> str:
    path = shutil.which("hipcc")
    if path is None:
        return "hipcc is not on PATH"
    try:
        banner = subprocess.check_output([path, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        return f"{path} does not run: {error}"
    return ", ".join([path, *banner.splitlines()[:2]])
