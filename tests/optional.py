"""Libraries that only some tests need."""

import importlib
import importlib.util
import os

import pytest


def library(name):
    """Import `name`, or skip the test or module; in CI, which installs everything, fail it."""
    if os.environ.get("CI") != "true" and importlib.util.find_spec(name.partition(".")[0]) is None:
        pytest.skip(f"{name} is not installed", allow_module_level=True)
    return importlib.import_module(name)
