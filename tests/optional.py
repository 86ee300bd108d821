"""Libraries that only some tests need."""

import importlib
import importlib.util
import os
import sys
from functools import cache
from types import ModuleType
from unittest.mock import patch

import pytest

from tests.toolchain import CHECKOUT, unavailable


def library(name):
    """Import `name`, or skip the test or module; in CI, which installs everything, fail it."""
    if os.environ.get("CI") != "true" and importlib.util.find_spec(name.partition(".")[0]) is None:
        pytest.skip(f"{name} is not installed", allow_module_level=True)
    return importlib.import_module(name)


@cache
def torchvision_ops():
    """Its losses are plain Python, but the package does not import beside a CPU-only PyTorch."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision.ops")
    package = ModuleType("torchvision")
    package.__path__ = [str(folder := CHECKOUT / ".toolchains/torchvision/torchvision")]
    if not folder.exists():
        unavailable("torchvision is missing: run `.ci/install-toolchains torchvision`")
    library("torch._dynamo")
    with patch.dict(sys.modules, torchvision=package):
        return importlib.import_module("torchvision.ops")
