"""The extras that the README's commands install."""

import tomllib

from packaging.requirements import Requirement

from tests.toolchain import CHECKOUT


def test_installing_the_tests_cannot_replace_a_rocm_pytorch():
    """pip keeps what is installed only while every requirement admits its version."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = map(Requirement, (*project["dependencies"], *extras["rocm"], *extras["test"]))
    bringing_pytorch = [str(x) for x in wanted if x.name.startswith(("torch", "cupyloss"))]
    assert bringing_pytorch == ["torch"]
