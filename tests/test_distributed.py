"""Real processes, joined by gloo through a file: a sharded vocabulary, and DTensors."""

from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import product

import numpy as np
import pytest

from tests import test_heads
from tests.optional import library
from tests.problems import leaves

torch, ct = library("torch"), library("cupyloss.torch")
distributed = torch.distributed


def sharded_vocabulary(rank, size):
    # With three ranks, one holds no word at all.
    ends = [0, 100, 139] if size == 2 else [0, 3, 3, 139]
    own = slice(*ends[rank : rank + 2])
    for case in ("plain", "everything", "policy", "frozen policy", "several ids"):
        problem = test_heads.CASES[case]
        arrays = problem.inputs | problem.options
        names = [name for name in ("linear_weight", "linear_bias") if name in arrays]
        expected = [x[own] if x.shape[:1] == (139,) else x for x in test_heads.reference(problem)]
        function = partial(getattr(ct, problem.operator), process_group=distributed.group.WORLD)
        shard = problem.but(**{name: arrays[name][own] for name in names})
        for how in (
            nullcontext(),
            *map(test_heads.PLANS.get, ("slices of chunks", "early slices")),
        ):
            with how:
                test_heads.assert_all_close(test_heads.differentiate(function, shard), expected)
        # The ranks must choose the same chunks, however their slices differ.
        least = test_heads.least_memory(partial(function, **test_heads.as_tensors(shard)[0]))
        results = test_heads.differentiate(partial(function, max_memory=least), shard)
        test_heads.assert_all_close(results, expected)


def smoothing_is_over_the_whole_vocabulary(rank, size):
    weight = torch.tensor([[2.0], [0], [-1], [-5]])[2 * rank : 2 * rank + 2]
    loss = ct.linear_cross_entropy(
        torch.ones(1, 1), weight, [0], label_smoothing=0.2, process_group=distributed.group.WORLD
    )
    np.testing.assert_allclose(loss, 0.770615165, rtol=2e-6)


def dtensor_weights(rank, size):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh, split, copied = distributed.init_device_mesh("cpu", (size,)), Shard(0), Replicate()
    layouts = [
        {"linear_weight": split, "linear_bias": split, "teacher_weight": split},
        {"linear_weight": split, "hidden": copied, "labels": copied},
        {"linear_weight": copied, "linear_bias": split},
    ]
    problems = [test_heads.CASES[case] for case in ("everything", "policy", "distillation")]
    # With three ranks, one holds neither of these two words.
    for problem, layout in product([*problems, test_heads.draw(words=2)], layouts):
        given, _, upstream = test_heads.as_tensors(problem)
        wrt = [name for name, x in given.items() if getattr(x, "requires_grad", False)]
        for name in filter(given.__contains__, layout):
            own = distribute_tensor(given[name].detach(), mesh, [layout[name]])
            given[name] = own.requires_grad_(name in wrt)
        values = leaves(getattr(ct, problem.operator)(**given))
        assert all(isinstance(x, DTensor) == ("hidden" in layout) for x in values)
        values = list(map(whole, values))
        factors = leaves(1.0 if upstream is None else upstream)
        sum((x * factor).sum() for x, factor in zip(values, factors, strict=True)).backward()
        for name in layout.keys() & wrt:
            assert given[name].grad.placements == (layout[name],)
        results = [*values, *(whole(given[name].grad) for name in wrt)]
        test_heads.assert_all_close(
            [x.detach().numpy() for x in results], test_heads.reference(problem)
        )

    hidden, weight, labels = torch.ones(4, 6), torch.ones(9, 6), torch.arange(4)
    if size == 2:
        compiled = torch.compile(ct.linear_cross_entropy, backend="eager")
        loss = compiled(hidden, distribute_tensor(weight, mesh, [split]), labels)
        np.testing.assert_allclose(loss, np.log(9), rtol=1e-6)
    with pytest.raises(ValueError, match=r"linear_weight is a DTensor .* or Shard\(0\)"):
        ct.linear_cross_entropy(hidden, distribute_tensor(weight, mesh, [Shard(1)]), labels)
    with pytest.raises(ValueError, match=r"hidden is a DTensor .* must be replicated"):
        ct.linear_cross_entropy(distribute_tensor(hidden, mesh, [split]), weight, labels)
    with pytest.raises(ValueError, match="labels differ"):
        ct.linear_cross_entropy(hidden, distribute_tensor(weight, mesh, [split]), labels.roll(rank))


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def dtensors_go_to_pytorch(rank, size):
    from torch.distributed.tensor import Shard, distribute_tensor

    from cupyloss.torch.nn import functional

    mesh, logits, labels = (
        distributed.init_device_mesh("cpu", (size,)),
        torch.randn(6, 4),
        torch.arange(6) % 4,
    )
    loss = functional.cross_entropy(
        *(distribute_tensor(x, mesh, [Shard(0)]) for x in (logits, labels))
    )
    torch.testing.assert_close(loss.full_tensor(), functional.cross_entropy(logits, labels))


def serve(rank, size, store, checks):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    for check in checks:
        torch.manual_seed(0)
        check(rank, size)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (
            2,
            [
                sharded_vocabulary,
                smoothing_is_over_the_whole_vocabulary,
                dtensor_weights,
                dtensors_go_to_pytorch,
            ],
        ),
        (3, [sharded_vocabulary, smoothing_is_over_the_whole_vocabulary, dtensor_weights]),
    ],
    ids=["two", "three"],
)
def test_processes(tmp_path, monkeypatch, size, checks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(serve, (size, tmp_path / "store", checks), size)
