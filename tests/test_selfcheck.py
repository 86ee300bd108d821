"""``python -m cupyloss`` passes where all is well, and says so where it is not."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import call, patch

import numpy as np
import pytest

import cupyloss
from cupyloss import _selfcheck
from cupyloss._plan.device import Device
from cupyloss._plan.tuning import CDNA
from cupyloss._selfcheck import machine, rocm
from cupyloss._selfcheck.cases import CASES, F32, Case, Known, Lookup
from tests.arrays import FLOATS
from tests.backends import EMULATOR, NUMPY, only
from tests.toolchain import CHECKOUT

SMALL = [
    Case("sigmoid_focal_loss", F32, (37, 24)),
    Lookup("getitem_backward", F32, (37, 24), {"shape": (5, 24)}),
]
KNOWN = [case for case in CASES if isinstance(case, Known)]


def run_module(*setup):
    code = "; ".join([*setup, "import runpy", "runpy.run_module('cupyloss', run_name='__main__')"])
    return subprocess.run(
        [sys.executable, "-c", code], cwd=CHECKOUT, capture_output=True, text=True
    )


@pytest.fixture
def small_check_on_cpu(monkeypatch):
    def no_gpu():
        raise RuntimeError("no GPU")

    monkeypatch.setattr(_selfcheck, "require_gpu", no_gpu)
    monkeypatch.setattr(_selfcheck, "CASES", SMALL)
    monkeypatch.setattr(rocm, "prepare", list)


def test_cases_cover_every_dtype():
    assert {case.dtype for case in CASES} == set(FLOATS)


def test_without_cupy_it_passes_on_the_cpu_and_says_why():
    finished = run_module("import sys", "sys.modules['cupy'] = None")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "CuPy is not installed" in finished.stdout
    assert finished.stdout.endswith(f"All {len(CASES)} checks passed on the CPU.\n")


@pytest.mark.gpu
def test_it_passes_on_the_gpu_and_names_it(gpu):
    finished = run_module()
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert gpu.runtime.device(0).name in finished.stdout
    assert finished.stdout.endswith("passed on the GPU.\n")


@pytest.mark.gpu
def test_it_launches_on_a_tensor(cuda, gpu):
    assert machine.describe_pytorch(gpu.runtime)[1]
    assert _selfcheck.check(_selfcheck.ON_TENSORS, gpu.runtime, copies=2, calls=1).is_right


@pytest.mark.usefixtures("small_check_on_cpu")
@pytest.mark.parametrize("has_card", [False, True])
def test_a_cupy_that_cannot_reach_the_card_fails_the_check(monkeypatch, capsys, tmp_path, has_card):
    (tmp_path / "cupy.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(machine, "_DRIVERS", [tmp_path if has_card else tmp_path / "absent"])
    assert _selfcheck.main([]) == has_card
    assert "NO GPU WAS CHECKED" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("case", [*SMALL, KNOWN[0]], ids=lambda case: case.operator)
@only(NUMPY, EMULATOR)
def test_copies_of_an_input_are_checked_against_one(case, backend):
    outcome = _selfcheck.check(case, getattr(backend, "runtime", None), copies=3, calls=1)
    assert outcome.is_right


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_one_wrong_element_in_the_last_copy_is_found(factor):
    class Spoiled(Case):
        def run(self, arrays):
            value, gradient = super().run(arrays)
            if gradient.dtype == F32:
                gradient[-1, np.abs(gradient[-1]).argmax()] *= factor
            return value, gradient

    case = Spoiled(*dataclasses.astuple(SMALL[0]))
    assert not _selfcheck.check(case, None, copies=3, calls=1).is_right


@pytest.mark.usefixtures("small_check_on_cpu")
def test_a_fault_that_float64_shares_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(_selfcheck, "CASES", [SMALL[0], KNOWN[-1]])
    monkeypatch.setattr(cupyloss, KNOWN[-1].operator, cupyloss.mse_loss)
    assert _selfcheck.main([]) == 1
    output = capsys.readouterr().out
    assert output.count("MISMATCH") == 1
    assert "1 of 2 checks FAILED" in output


@pytest.mark.usefixtures("small_check_on_cpu")
def test_an_exception_fails_the_check_and_the_rest_still_runs(monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise RuntimeError("the compiler's message")

    monkeypatch.setattr(cupyloss.sigmoid_focal_loss, "value_and_grad", refuse)
    assert _selfcheck.main([]) == 1
    output = capsys.readouterr().out
    assert "RuntimeError: the compiler's message" in output
    assert output.count("  ok\n") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for hipcc is a shell script")
@pytest.mark.parametrize(
    ("script", "described"),
    [("echo HIP version: 7.0.2", "HIP version: 7.0.2"), ("exit 3", "does not run"), ("", "PATH")],
)
def test_an_amd_report_has_the_card_and_the_compiler(script, described, tmp_path, monkeypatch):
    if script:
        (tmp_path / "hipcc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "hipcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    api = SimpleNamespace(
        getDeviceProperties=lambda _: {"gcnArchName": b"gfx942:xnack-", "totalGlobalMem": 2**37},
        getDeviceCount=lambda: 8,
        runtimeGetVersion=lambda: 70051831,
        driverGetVersion=lambda: 70051832,
    )
    runtime = SimpleNamespace(
        is_hip=True,
        cupy=SimpleNamespace(__version__="14.2.0", cuda=SimpleNamespace(runtime=api)),
        current_device=lambda: 0,
        device=lambda _: Device("MI300X", CDNA, 64, 304, 1024, 2**16, 2**16),
    )
    facts = machine.describe_gpu(runtime)
    assert facts["Device"].startswith("MI300X (gfx942:xnack-)")
    assert facts["ROCm"] == "runtime 70051831, driver 70051832"
    assert "wave size 64" in facts["Figures"]
    assert described in facts["Compiler"]


# Each maps a file in place of a HIP runtime. CuPy takes PyTorch's, if that is there and suits it.
MAP = """import mmap, sys, types
def load(name):
    with open({folder!r} + "/" + name, "w+b") as file:
        file.truncate(1)
        return mmap.mmap(file.fileno(), 1)
"""
PYTORCH = """version = types.SimpleNamespace(hip={hip!r})
runtime = version.hip and load({pytorchs!r})
"""
CUPY = """if not ("torch" in sys.modules and "{hip}".startswith("7.")):
    assert {has_system}, "libamdhip64.so.7: cannot open shared object file"
    runtime = load("libamdhip64.so.7")
"""
SOUND = {
    "build": "cupy_rocm_7_0",
    "home": "rocm",
    "hip": "7.0.51831",
    "pytorchs": "libamdhip64.so.7",
    "has_system": True,
}
AMD_MACHINES = {
    "one ROCm for both": ({}, True, []),
    "not AMD": ({"build": "cupy_cuda13x", "home": "elsewhere", "hip": None}, False, []),
    "wrong ROCM_HOME": ({"home": "elsewhere"}, True, ["ROCM_HOME is"]),
    "PyPI's PyTorch": ({"hip": None}, False, ["not a ROCm build"]),
    "PyTorch's own ROCm": ({"pytorchs": "libamdhip64.so"}, True, ["Import torch before"]),
    "PyTorch for ROCm 6": ({"hip": "6.3.4", "pytorchs": "libamdhip64.so"}, False, ["ROCm 7 or"]),
    "pip's ROCm": ({"has_system": False}, True, ["Import torch before"]),
    "pip's ROCm alone": ({"has_system": False, "hip": None}, False, ["not a ROCm", "by pip"]),
}


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy has ROCm on Linux only")
@pytest.mark.parametrize("name", AMD_MACHINES)
def test_the_faults_of_an_amd_installation_are_named(tmp_path, monkeypatch, name):
    changes, imports_pytorch, words = AMD_MACHINES[name]
    facts = SOUND | changes | {"folder": str(tmp_path)}
    (tmp_path / "rocm" / "bin").mkdir(parents=True)
    (tmp_path / "rocm" / "bin" / "hipcc").touch(0o755)
    for module, text in {"torch": PYTORCH, "cupy": CUPY, "rocm_sdk": ""}.items():
        (tmp_path / f"{module}.py").write_text((MAP + text).format(**facts))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{CHECKOUT}")
    monkeypatch.setenv("PATH", str(tmp_path / "rocm" / "bin"))
    monkeypatch.setenv("ROCM_HOME", str(tmp_path / facts["home"]))
    monkeypatch.setattr(
        "importlib.metadata.packages_distributions", lambda: {"cupy": [facts["build"]]}
    )
    with patch("importlib.import_module") as import_module:
        advice = rocm.prepare()
    assert import_module.call_args_list == [call("torch")] * imports_pytorch
    for sentence, word in zip(advice, words, strict=True):
        assert word in sentence
