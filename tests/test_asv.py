"""The suites of asv leave out no operator, and name no job that their scripts lack."""

import numpy as np
import pytest

from asv_bench import operators
from asv_bench.benchmarks import cpu, gpu, pytorch, xla
from asv_bench.devices import get_device
from asv_bench.inputs import make_inputs
from asv_bench.peers.ours import bind
from tests.optional import library


def arrays_in(results):
    is_nested = isinstance(results, tuple)
    return [x for part in results for x in arrays_in(part)] if is_nested else [results]


@pytest.mark.parametrize(
    "suite", [cpu.Operators, cpu.Memory, gpu.SmallOperators, gpu.LargeOperators]
)
def test_every_operator_has_its_series(suite):
    assert list(suite.params[0]) == operators.exported(), "add it to OPERATORS in cases.py"


def test_the_gpu_suite_measures_every_operator_small_and_large():
    large = {x.function for x in gpu.all_cases() if x.input_bytes > 3e7}
    small = {x.function for x in gpu.all_cases() if x.input_bytes < 1e5}
    assert large == small == set(operators.exported())


@pytest.mark.parametrize("function", operators.SHORT_NAMES)
def test_a_case_has_valid_inputs_and_knows_the_size_of_its_results(function):
    case = operators.case_of(function, "small", "f32", "both")
    results = arrays_in(bind(case, make_inputs(case, get_device("cpu"))[0])())
    assert all(np.isfinite(x).all() and x.any() for x in results)
    assert sum(x.nbytes for x in results) == case.output_bytes


@pytest.mark.parametrize(
    ("suite", "script", "jobs", "columns"),
    [
        (pytorch.ChangingSizes, "changing", lambda m: m.JOBS, lambda m: m.COLUMNS),
        (pytorch.Sparse, "sparse", lambda m: m.JOBS, lambda m: m.COLUMNS),
        (pytorch.Ssim, "ssim", lambda m: m.JOBS, lambda m: m.COLUMNS),
        (pytorch.Heads, "heads", lambda m: m.SHAPES, lambda m: [m.OURS, *m.OTHERS]),
        (pytorch.Transducer, "speech", lambda m: m.OF_LOGITS | m.OF_HIDDEN, None),
        (pytorch.Formulas, "formulas", lambda m: [x.loss.__name__ for x in m.JOBS], None),
        (pytorch.DropIn, "torch_adapter", lambda m: [*m.FUNCTIONS, "every loss"], None),
        (xla.Jit, "xla", lambda m: m.JOBS, None),
    ],
)
def test_a_series_names_the_jobs_of_its_script(suite, script, jobs, columns):
    library("optax" if suite is xla.Jit else "cupyloss.torch")
    module = library(f"asv_bench.{script}")
    assert set(suite.params[0]) <= set(jobs(module))
    assert not columns or set(suite.params[1]) <= set(columns(module))
