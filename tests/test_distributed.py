"""Real processes, joined by gloo through a file: a sharded vocabulary, DDP, FSDP2 and DTensor."""

import copy
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

from tests import test_heads
from tests.optional import library

torch, ct = library("torch"), library("cupyloss.torch")
distributed = torch.distributed


def sharded_vocabulary(rank, size):
    # With three ranks, one holds no word at all.
    ends = [0, 100, 139] if size == 2 else [0, 3, 3, 139]
    own = slice(*ends[rank : rank + 2])
    for case in ("plain", "everything", "policy"):
        problem = test_heads.CASES[case]
        arrays = problem.inputs | problem.options
        names = [name for name in ("linear_weight", "linear_bias") if name in arrays]
        expected = test_heads.reference(problem)
        expected[-len(names) :] = [x[own] for x in expected[-len(names) :]]
        function = partial(getattr(ct, problem.operator), process_group=distributed.group.WORLD)
        for limit in (2**32, 400_000):
            shard = problem.but(**{name: arrays[name][own] for name in names}, max_memory=limit)
            test_heads.assert_all_close(test_heads.differentiate(function, shard), expected)


def smoothing_is_over_the_whole_vocabulary(rank, size):
    weight = torch.tensor([[2.0], [0], [-1], [-5]])[2 * rank : 2 * rank + 2]
    loss = ct.linear_cross_entropy(
        torch.ones(1, 1), weight, [0], label_smoothing=0.2, process_group=distributed.group.WORLD
    )
    np.testing.assert_allclose(loss, 0.770615165, rtol=2e-6)


def data_parallel(rank, size):
    from torch.distributed.fsdp import fully_shard

    from cupyloss.transformers import fuse_loss
    from tests.test_transformers import tiny

    mesh = distributed.init_device_mesh("cpu", (size,))

    def by_layers(model):
        for module in (*model.model.layers, model.lm_head):
            fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    stock, tokens = tiny("llama"), torch.randint(5, 90, (size, 9))
    fused = [fuse_loss(copy.deepcopy(stock)) for _ in range(3)]
    stock(input_ids=tokens, labels=tokens).loss.backward()
    wrappers = (
        torch.nn.parallel.DistributedDataParallel,
        partial(fully_shard, mesh=mesh),
        by_layers,
    )
    for model, wrap in zip(fused, wrappers, strict=True):
        wrapped = wrap(model)
        wrapped(input_ids=tokens[rank, None], labels=tokens[rank, None]).loss.backward()
        for own, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            gradient = own.grad.full_tensor() if hasattr(own.grad, "full_tensor") else own.grad
            torch.testing.assert_close(gradient, theirs.grad)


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
                data_parallel,
                dtensors_go_to_pytorch,
            ],
        ),
        (3, [sharded_vocabulary, smoothing_is_over_the_whole_vocabulary]),
    ],
    ids=["two", "three"],
)
def test_processes(tmp_path, monkeypatch, size, checks):
    library("transformers")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(serve, (size, tmp_path / "store", checks), size)
