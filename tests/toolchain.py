"""What the emulator and the compile gates share: missing compilers, and a cache of builds."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from uuid import uuid4

import pytest

CHECKOUT = Path(__file__).parents[1]


def unavailable(reason: str) -> NoReturn:
    """Skip the calling test; in CI, which installs everything, fail it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def cached_build(folder: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """Return the file that `build` writes, calling it only for `inputs` not seen before."""
    path = CHECKOUT / ".cache" / folder / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another test process may be building the same file, so it appears whole or not at all.
        partial = path.with_name(f"{uuid4()}.partial")
        try:
            build(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path
