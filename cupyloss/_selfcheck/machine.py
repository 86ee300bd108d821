"""Describe the software and the device, as fully as a bug report needs."""

from __future__ import annotations

import platform
import shutil
import subprocess

import ml_dtypes
import numpy as np

import cupyloss
from cupyloss._gpu.runtime import Runtime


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


def _hipcc() -> str:
    path = shutil.which("hipcc")
    if path is None:
        return "hipcc is not on PATH"
    try:
        banner = subprocess.check_output([path, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        return f"{path} does not run: {error}"
    return ", ".join([path, *banner.splitlines()[:2]])
