"""Libraries that only some tests need."""

import importlib
import importlib.util
import sys
from functools import cache
from types import ModuleType

import pytest

from tests.toolchain import CHECKOUT, unavailable

_IN_THE_TEST_EXTRA = ("torch", "scipy", "pandas", "sklearn")
# The extra keeps any PyTorch that is installed, and an older one still gives the right answers.
_OLDEST_FOR_THE_ADAPTER = "2.9"


def library(name):
    """Import `name`. Skip the test or module if it is missing, unless the extra `test` has it."""
    __tracebackhide__ = True
    if (package := name.partition(".")[0]) not in _IN_THE_TEST_EXTRA:
        pytest.importorskip(package)
    if name.startswith(("cupyloss.torch", "cupyloss.transformers", "cupyloss.trl")):
        pytest.importorskip("torch", _OLDEST_FOR_THE_ADAPTER)
    return importlib.import_module(name)


def torchscript():
    """Return `torch.jit`, or skip the test where that can no longer script, as in PyTorch 2.16."""
    __tracebackhide__ = True
    if not hasattr(jit := library("torch").jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return jit


@cache
def torchvision_ops():
    """Its losses are plain Python, but the package does not import beside a CPU-only PyTorch."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision.ops")
    package = ModuleType("torchvision")
    package.__path__ = [str(folder := CHECKOUT / ".toolchains/torchvision/torchvision")]
    if not folder.exists():
        unavailable("torchvision is missing: run `.ci/install-toolchains torchvision`")
    library("PIL")
    library("torch._dynamo")
    # The stand-in must not stay, or transformers would take torchvision to be installed.
    sys.modules["torchvision"] = package
    try:
        return importlib.import_module("torchvision.ops")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
