"""`getitem_backward.sparse` and `cupyloss.torch.getitem(..., sparse=True)`."""

import pickle

import numpy as np
import pytest

import cupyloss as cl
from tests.arrays import BF16, F32, F64
from tests.cases import SMALL, WIDE, indices
from tests.checks import assert_close, assert_same_bits, download
from tests.operators import draw_getitem
from tests.optional import library
from tests.oracles import getitem_reference
from tests.test_docs import run_examples

sparse = cl.getitem_backward.sparse

PROBLEMS = {
    "few": (SMALL, (50, 24), indices(50, (9, 10), np.int32, "fortran", low=-50), BF16),
    "many": (SMALL, (30_000, 3, 4), indices(170, 9000) ** 2, F32),
    "numbers": (WIDE, (70_000,), indices(70_000, 7000), F64),
    "one-row": (SMALL, (4, 24), np.array(-1), F32),
    "no-entries": (SMALL, (4, 24), indices(4, 0), F32),
    "empty-rows": (SMALL, (4, 0), indices(3, 9), F32),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_is_the_dense_gradients_rows(backend, name):
    figures, shape, index, dtype = PROBLEMS[name]
    problem = draw_getitem(shape, index, dtype)
    with backend.shrunk(figures, 64 if name == "many" else 32) as device:
        rows, values = problem.results(device, "sparse")
        assert_same_bits(problem.results(device, "sparse"), [rows, values])
    assert_same_bits(rows, np.unique(index % shape[0]).astype(np.int64))
    assert values.dtype == dtype
    assert_close(values, getitem_reference(problem)["value"][rows])


def test_nothing_has_the_size_of_the_table(backend):
    values, index = backend.asarray(np.array([1, 2, 4.0])), [2**50, -1, 2**50]
    rows, sums = download(backend, sparse(values, 2**55, index))
    assert (rows.tolist(), sums.tolist()) == ([2**50, 2**55 - 1], [5, 2])


@pytest.mark.parametrize("count", [90, 9000])
def test_an_index_out_of_range_is_named(backend, count):
    index = indices(30_000, count)
    index[[5, 77]] = 30_000, -30_001
    with backend.shrunk(SMALL, 64) as device, pytest.raises(IndexError, match=r"30000 at pos.*\[5"):
        draw_getitem((30_000, 3, 4), index % 9).but(index=index).results(device, "sparse")


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (np.s_[:2], TypeError, "one array of integers"),
        (np.s_[[0, 1], [0, 1]], TypeError, "one array of integers"),
        ([True, False, True], TypeError, "one array of integers"),
        ([0.0, 1.0], TypeError, "float64"),
        ([0, 1, 2], ValueError, "must broadcast"),
    ],
)
def test_mistakes(backend, index, error, words):
    with pytest.raises(error, match=words):
        sparse(backend.asarray(np.ones((2, 4), F32)), (3, 4), index)


def test_it_is_published():
    assert pickle.loads(pickle.dumps(sparse)) is sparse
    run_examples(sparse.__doc__, "sparse")


@pytest.fixture
def torch():
    return library("torch")


@pytest.fixture
def getitem():
    return library("cupyloss.torch").getitem


def test_adagrad_sees_a_row_once(torch, getitem, device):
    table = torch.zeros(5, 1, device=device, requires_grad=True)
    optimiser = torch.optim.Adagrad([table], lr=0.1, initial_accumulator_value=1)
    rows = getitem(table, torch.tensor([2, -3], device=device), sparse=True)
    rows.backward(torch.tensor([[3.0], [-1.0]], device=device))
    assert table.grad.is_coalesced()
    assert (table.grad.indices().tolist(), table.grad.values().tolist()) == ([[2]], [[2]])
    with torch.sparse.check_sparse_tensor_invariants():
        optimiser.step()
    assert optimiser.state[table]["sum"][:, 0].tolist() == [1, 1, 5, 1, 1]
    assert table[:, 0].tolist() == pytest.approx([0, 0, -0.0894427191, 0, 0])


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_add_up_as_those_of_an_embedding_do(torch, getitem, device, is_compiled):
    """The table is used twice in each of two backward passes."""
    first, second = (torch.tensor(indices(50, (9, 10), seed=n), device=device) for n in (1, 2))

    def gradient(look_up):
        table = torch.arange(1200.0, device=device).view(50, 24).cos().requires_grad_()

        def loss():
            return (look_up(table, first) * look_up(table, second)).sum()

        for _ in range(2):
            (torch.compile(loss, backend="aot_eager") if is_compiled else loss)().backward()
        return table.grad

    ours = gradient(lambda table, index: getitem(table, index, sparse=True))
    theirs = gradient(lambda table, index: torch.nn.functional.embedding(index, table))
    assert ours.is_sparse
    torch.testing.assert_close(ours.coalesce().to_dense(), theirs)


def test_a_computed_table_gets_a_gradient_that_its_operator_takes(torch, getitem):
    table = torch.zeros(3, requires_grad=True)
    getitem(table.double(), [1, 1], sparse=True).sum().backward()
    assert table.grad.tolist() == [0, 2, 0]


def test_bfloat16_is_summed_in_float32(torch, getitem, device):
    table = torch.zeros(3, 24, dtype=torch.bfloat16, device=device, requires_grad=True)
    getitem(table, [1] * 1024, sparse=True).sum().backward()
    assert table.grad.values().tolist() == [[1024] * 24]


def test_pytorch_takes_one_tensor_of_integers(torch, getitem):
    for index in (slice(2), ([0], [1]), [True, False], 1):
        with pytest.raises(TypeError, match="one tensor of integers"):
            getitem(torch.zeros(2, 2), index, sparse=True)
