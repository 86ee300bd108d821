"""The benchmark harness: a wrong floor, input or verdict would make every figure wrong."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cupyloss
from asv_bench import agreement, floor, miopen, suites, timing
from asv_bench.__main__ import main
from asv_bench.cases import OPERATORS, Case
from asv_bench.devices import get_device, has_gpu
from asv_bench.inputs import make_inputs
from asv_bench.peers import PEERS, is_installed
from asv_bench.report import markdown
from asv_bench.results import OURS, Row, csv_writer, read_rows
from asv_bench.workers import Worker, WorkerError
from tests import emulator
from tests.compilers.recorder import Recorder
from tests.compilers.targets import CARDS

ON_GPU = pytest.param(
    "gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no GPU")]
)
LARGE = "ce 8192x50257 bf16 c mean both"


def test_every_case_is_given_back_by_its_name() -> None:
    cases = [*suites.select(suites.SUITES), *miopen.published()]
    assert all(Case.parse(str(case)) == case for case in cases)
    assert len(miopen.published()) == 1482


@pytest.mark.parametrize(
    "name", ["ce 4x4 f32 c mean", "ce 4x4 f8 c mean fwd", "ce 4xa f32 c sum fwd"]
)
def test_a_bad_name_is_refused(name: str) -> None:
    with pytest.raises(ValueError):
        Case.parse(name)


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("focal 10x100 f32 c none both", 4 * 4000),
        ("focal 10x100 f16 t sum fwd targets=bool", 2000 + 1000 + 4),
        ("ce 10x100 bf16 s none bwd", 2000 + 80 + 20 + 2000),
        ("ce 2x5x10 f32 c mean fwd axis=1 weight", 400 + 160 + 20 + 4),
        ("triplet 10x100 f32 c mean both", 6 * 4000 + 4),
        ("getitem 10x100 f16 c 30 bwd", 6000 + 240 + 2000),
    ],
)
def test_the_floor_reads_and_writes_everything_once(name: str, nbytes: int) -> None:
    assert Case.parse(name).floor_us(1e6) == pytest.approx(nbytes)


@pytest.mark.parametrize("kind", ["cpu", ON_GPU])
@pytest.mark.parametrize(
    ("layout", "first", "second"),
    [
        ("c", (60, 12, 2), (60, 12, 2)),
        ("t", (2, 8, 40), (2, 8, 40)),
        ("m", (2, 8, 40), (60, 12, 2)),
        ("s", (120, 12, 2), (120, 12, 2)),
    ],
)
def test_layouts(kind: str, layout: str, first: tuple[int, ...], second: tuple[int, ...]) -> None:
    device = get_device(kind)
    sets = make_inputs(Case.parse(f"focal 4x5x6 bf16 {layout} sum fwd"), device, 2)
    assert (sets[1]["x"].strides, sets[1]["targets"].strides) == (first, second)
    one, other = (device.take(inputs["x"], np.arange(120)).astype(float) for inputs in sets)
    assert 0.7 < one.std() < 1.3
    assert not np.array_equal(one, other)
    assert set(device.take(sets[0]["targets"], np.arange(120)).astype(float)) == {0, 1}


@pytest.mark.parametrize("kind", ["cpu", ON_GPU])
@pytest.mark.parametrize(("layout", "first_row"), [("c", 0.01), ("zipf", 0.505)])
def test_indices_cover_their_range_with_the_skew(kind: str, layout: str, first_row: float) -> None:
    device = get_device(kind)
    (inputs,) = make_inputs(Case.parse(f"getitem 100 f32 {layout} 90000 bwd skew=2"), device)
    counts = np.bincount(device.take(inputs["index"], np.arange(90000)))
    assert counts.size == 100
    assert counts[0] / 90000 == pytest.approx(first_row, rel=0.15)


def test_a_profile_is_divided_among_cases_and_calls() -> None:
    mark = (timing.MARK, 1.0)
    three_calls = [event for us in (5, 90, 6) for event in (("a", us), ("b", 1), ("b", 2))]
    spans = timing.split_at_marks([("stale", 9), mark, *three_calls, mark, ("c", 6), mark])
    assert [timing.per_call(span, 3) for span in spans] == [{"a": 6, "b": 3}, {"c": 2}]


@pytest.mark.parametrize("stalled", range(3))
def test_one_stall_of_the_host_does_not_count(stalled):
    runs = itertools.count()
    loop = SimpleNamespace(run=lambda count: count * 2e-5 + (next(runs) == stalled))
    assert timing.call_times([loop], timing.QUICK) == [pytest.approx(20)]


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{start} {pass_}"
            for start in (
                "focal 6x5x4 f32 t none",
                "ce 30x7 bf16 c mean",
                "margin 30x7 f32 s sum",
                "triplet 30x7 f32 m none",
            )
            for pass_ in ("fwd", "bwd", "both")
        ),
        "ce 30x7 f32 c mean both weight ignore_index=0 label_smoothing=0.1",
        "triplet 30x7 f32 o mean both swap p=inf",
        "getitem 30x7 f32 zipf 50 bwd",
        *(
            f"{op} {'30x4' if 'iou' in op else '30x7'} f32 c mean {pass_}"
            for op in sorted(OPERATORS.keys() - {"dice", "ctc", "getitem", "rnnt", "ssim"})
            if "layer" not in OPERATORS[op].inputs
            for pass_ in ("fwd", "both")
        ),
        *(f"dice 2x3x4x5 f32 c mean {pass_} axis=1" for pass_ in ("fwd", "both")),
        "ctc 9x3x5 f32 c mean both labels=3",
    ],
)
@pytest.mark.parametrize("kind", ["cpu", ON_GPU])
def test_peers_compute_what_cupyloss_does(name: str, kind: str, request) -> None:
    case = Case.parse(name)
    ours = agreement.sample_results(case, OURS, kind)
    for peer in ("numpy" if kind == "cpu" else "cupy", "eager", "index_add"):
        if is_installed(peer) and PEERS[peer].supports(case):
            if kind == "gpu" and PEERS[peer].package == "torch":
                request.getfixturevalue("cuda")
            theirs = agreement.sample_results(case, peer, kind)
            assert agreement.difference(theirs, ours) < agreement.TOLERANCE[case.dtype], peer


def test_nan_and_missing_results_never_agree() -> None:
    ones = np.ones(3)
    assert agreement.difference([ones, ones * np.nan], [ones, ones]) == math.inf
    assert agreement.difference([ones], [ones, ones]) == math.inf


def test_a_worker_outlives_errors_crashes_and_hangs() -> None:
    worker = Worker()
    try:
        with pytest.raises(WorkerError, match="ValueError"):
            worker.call(int, "x")
        with pytest.raises(WorkerError, match="status 3"):
            worker.call(os._exit, 3)
        with pytest.raises(WorkerError, match="no result"):
            worker.call(time.sleep, 60, timeout=0.1)
        assert worker.call(int, "7") == 7
    finally:
        worker.close()


@pytest.mark.parametrize("kind", ["cpu", ON_GPU])
def test_a_failing_case_is_recorded_and_the_rest_are_timed(kind: str, tmp_path: Path) -> None:
    cases = ["margin 30x7 f32 c mean fwd p=3", "margin 30x7 f32 c mean fwd"]
    floor.measure(cases, csv=tmp_path / "rows.csv", kind=kind)
    bad, good = read_rows([tmp_path / "rows.csv"])
    assert bad.error.startswith("ValueError")
    assert not good.error
    assert good.call_us > 0
    assert (good.gpu_us > 0) == (kind == "gpu")


@pytest.mark.emulator
def test_retuning_reaches_a_call_that_was_planned_before(monkeypatch: pytest.MonkeyPatch) -> None:
    emulator.require()
    device = Recorder(CARDS["sm_90"])
    logits = device.array_type((100_000, 3), np.float32)
    labels = device.array_type((100_000,), np.int64)
    monkeypatch.setattr("cupyloss._gpu.runtime.require_gpu", lambda: device.runtime)
    with device.registered():
        for threads in (64, 256):
            floor.retune({"small_block_threads": threads})
            cupyloss.sparse_softmax_cross_entropy(logits, labels)
    assert [launch.threads for launch, _ in device.runtime.launched] == [(64, 1), (256, 1)]


def test_the_numpy_command(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    pytest.importorskip("tqdm")
    path = tmp_path / "rows.csv"
    assert main(["numpy", "--case", "ce 30x7 f32 c mean fwd", "--csv", str(path)]) == 0
    ours, plain = read_rows([path])
    assert (ours.peer, plain.peer) == (OURS, "numpy")
    assert plain.difference < 1e-5
    assert "NumPy path" in capsys.readouterr().out


def test_a_pattern_that_matches_nothing_is_refused() -> None:
    with pytest.raises(SystemExit, match="no case matches"):
        main(["numpy", "--match", "nothing"])


def test_the_harness_leaves_the_import_of_cupyloss_to_the_cold_start() -> None:
    code = "import sys, asv_bench.coldstart; sys.exit('cupyloss' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def _contest() -> list[Row]:
    return [
        Row(LARGE, OURS, "compare", "card", 400, 500, 510),
        Row(LARGE, "eager", "compare", "card", 400, 2000, 2010, difference=0.5),
        Row(LARGE, "jax", "compare", "card", 400, 1500, 1510),
        Row(LARGE, "jax/onehot", "compare", "card", 400, 450, 600),
        Row(LARGE, "liger", "compare", "card", error="ImportError: no"),
    ]


def test_the_headline_is_against_the_best_form_of_the_best_peer() -> None:
    lines = markdown(_contest()).splitlines()
    assert any("share of floor speed | 80% | 1" in line for line in lines)
    assert any("against the best peer | 0.90" in line for line in lines)
    assert any("against PyTorch eager | 4.00" in line for line in lines)


def test_the_report_hides_nothing(tmp_path: Path) -> None:
    with csv_writer(tmp_path / "rows.csv") as write:
        for row in _contest():
            write(row)
    sections = markdown(read_rows([tmp_path / "rows.csv"])).split("## ")
    text = {section.partition("\n")[0]: section for section in sections}
    assert "jax/onehot" in text["Where a peer wins"]
    assert "eager" in text["Results that differ"]
    assert "ImportError" in text["Failures"]


def test_plots(tmp_path: Path) -> None:
    pytest.importorskip("matplotlib")
    from asv_bench.plots import draw_all

    swept = [*suites.rows()[:3], *suites.scatter()[:3]]
    rows = [
        *_contest(),
        Row("ce 237x80 f16 c none fwd", OURS, "compare", "card", 0.1, 2, 20),
        *(Row(str(case), OURS, "floor", "card", 40, 50, 60) for case in swept),
    ]
    assert [path.stem for path in draw_all(rows, tmp_path)] == ["large", "small", "rows", "scatter"]
