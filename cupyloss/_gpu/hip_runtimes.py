"""Refuse to share streams between two copies of the HIP runtime.

PyTorch's ROCm wheels bring a `libamdhip64` of their own, and load it by its path. CuPy asks for the
library by name, so it shares PyTorch's copy if that is loaded, and loads the system's if not. A
stream of one copy is a wild pointer to the other, and not even their default streams are ordered.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from cupyloss._gpu.runtime import Runtime

_MAPPED = re.compile(r" (/.*/libamdhip64[^/\s]*)")


def loaded_copies() -> list[str]:
    """Return the path of each HIP runtime in this process. CuPy has ROCm on Linux only."""
    return sorted(set(_MAPPED.findall(Path("/proc/self/maps").read_text(errors="replace"))))


@cache
def require_shared(runtime: Runtime, library: str) -> None:
    """Raise unless CuPy and `library`, which has made a GPU array, use one HIP runtime."""
    if runtime.is_hip and len(copies := loaded_copies()) > 1:
        raise RuntimeError(
            f"CuPy and {library} cannot share arrays or streams, because this process has loaded "
            f"more than one HIP runtime ({', '.join(copies)}): put `import {library}` at the top "
            f"of the program, before anything that imports cupy. If it is there already, the two "
            f"are built for different versions of ROCm, which `python -m cupyloss` will show"
        )
