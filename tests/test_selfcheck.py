"""``python -m cupyloss`` passes where all is well, and says so where it is not."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cupyloss
from cupyloss import _selfcheck
from cupyloss._plan.device import Device
from cupyloss._plan.tuning import CDNA
from cupyloss._selfcheck import machine, rocm
from cupyloss._selfcheck.cases import CASES, F32, Case, Lookup
from tests.arrays import FLOATS
from tests.backends import EMULATOR, NUMPY, only

SMALL = [
    Case("sigmoid_focal_loss", F32, (37, 24)),
    Lookup("getitem_backward", F32, (37, 24), {"shape": (5, 24)}),
]


def run_module(*setup):
    code = "; ".join([*setup, "import runpy", "runpy.run_module('cupyloss', run_name='__main__')"])
    root = Path(__file__).parent.parent
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


@pytest.fixture
def small_check_on_cpu(monkeypatch):
    def no_gpu():
        raise RuntimeError("no GPU")

    monkeypatch.setattr(_selfcheck, "require_gpu", no_gpu)
    monkeypatch.setattr(_selfcheck, "CASES", SMALL)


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


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.operator)
@only(NUMPY, EMULATOR)
def test_copies_of_an_input_are_checked_against_one(case, backend):
    outcome = _selfcheck.check(case, getattr(backend, "runtime", None), copies=3, calls=1)
    assert outcome.is_right


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_one_wrong_element_in_the_last_copy_is_found(factor):
    class Spoiled(Case):
        def run(self, arrays):
            value, gradient = super().run(arrays)
            gradient[-1, np.abs(gradient[-1]).argmax()] *= factor
            return value, gradient

    case = Spoiled(*dataclasses.astuple(SMALL[0]))
    assert not _selfcheck.check(case, None, copies=3, calls=1).is_right


@pytest.mark.usefixtures("small_check_on_cpu")
def test_a_mismatch_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(cupyloss, "getitem_backward", lambda _, shape, index: np.ones(shape))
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


# It loses the GPU to a CuPy that came first if it is `shy`, as some of PyTorch's ROCm builds do.
PYTORCH = """import sys, types
version = types.SimpleNamespace(hip={hip!r})
cuda = types.SimpleNamespace(is_available=lambda: {hip!r} is not None and is_first)
is_first = not ({shy} and "cupy" in sys.modules)
"""


@pytest.mark.parametrize(
    ("build", "home", "hip", "shy", "words"),
    [
        ("cupy_rocm_7_0", "rocm", "7.0.51831", False, []),
        ("cupy_cuda13x", "elsewhere", None, False, []),
        ("cupy_rocm_7_0", "elsewhere", "7.1.2", False, ["ROCM_HOME is"]),
        ("cupy_rocm_7_0", "rocm", None, False, ["not a ROCm build"]),
        ("cupy_rocm_7_0", "rocm", "6.3.42131", True, ["for ROCm 6.3", "Import torch before"]),
    ],
)
def test_the_faults_of_an_amd_installation_are_named(
    tmp_path, monkeypatch, build, home, hip, shy, words
):
    (tmp_path / "rocm" / "bin").mkdir(parents=True)
    (tmp_path / "rocm" / "bin" / "hipcc").touch(0o755)
    (tmp_path / "torch.py").write_text(PYTORCH.format(hip=hip, shy=shy))
    (tmp_path / "cupy.py").write_text("class cuda:\n    is_available = bool")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "rocm" / "bin"))
    monkeypatch.setenv("ROCM_HOME", str(tmp_path / home))
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"cupy": [build]})
    for sentence, word in zip(rocm.advice(), words, strict=True):
        assert word in sentence
