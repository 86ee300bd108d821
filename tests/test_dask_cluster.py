"""Real worker processes on loopback: more data than they can hold, and the loss of one."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import cupyloss as cl
from tests.optional import library

dask = library("dask")
da = library("dask.array")
distributed = library("distributed")

MEMORY_LIMIT = 400 * 2**20
ROWS, CLASSES, BLOCKS = 16384, 128, 104
OPTIONS = {"weight": np.linspace(1, 2, CLASSES), "ignore_index": 0, "reduction": "mean"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # Without spilling, a graph that holds on to its chunks gets its worker killed.
    settings = {f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")}
    settings["distributed.scheduler.http.routes"] = settings["distributed.worker.http.routes"] = []
    # Given a host and processes, distributed looks for no address but this one.
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            host="127.0.0.1",
            protocol="tcp://",
            processes=True,
            n_workers=2,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("workers")),
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@cache
def one_block():
    rng = np.random.default_rng(0)
    return rng.random((ROWS, CLASSES), np.float32), rng.integers(CLASSES, size=ROWS)


def load_logits(fuse=None, block_id=None):
    if fuse and block_id[0] == 8 and not os.path.exists(fuse):
        Path(fuse).touch()
        os._exit(1)
    return one_block()[0].copy()


def assert_as_one_block(client, blocks, fuse=None):
    """Copies of one block have its mean, and their gradients add up to its gradient."""
    block, block_labels = one_block()
    chunks = ((ROWS,) * blocks, (CLASSES,))
    logits = da.map_blocks(load_logits, fuse=fuse, chunks=chunks, meta=block[:0, :0])
    labels = da.concatenate([da.from_array(block_labels)] * blocks)
    value, gradient = cl.sparse_softmax_cross_entropy.value_and_grad(logits, labels, **OPTIONS)
    table = cl.getitem_backward(gradient, (CLASSES, CLASSES), labels)
    # Asked for both at once, Dask may keep every gradient until it has the value.
    value, table = value.compute(scheduler=client), table.compute(scheduler=client)

    expected, gradient = cl.sparse_softmax_cross_entropy.value_and_grad(
        block, block_labels, **OPTIONS
    )
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    expected = cl.getitem_backward(gradient, table.shape, block_labels)
    np.testing.assert_allclose(table, expected, rtol=1e-4, atol=1e-9)


def test_more_data_than_the_workers_can_hold(client):
    assert 2 * MEMORY_LIMIT < BLOCKS * ROWS * CLASSES * 4
    workers = client.run(os.getpid)
    assert_as_one_block(client, BLOCKS)
    assert client.run(os.getpid) == workers


def test_a_worker_is_lost_midway(client, tmp_path):
    assert_as_one_block(client, 16, str(tmp_path / "fuse"))
    assert (tmp_path / "fuse").exists()
    # A nanny that is still restarting its worker would hold up the cluster's end.
    client.wait_for_workers(2, timeout=120)


def test_a_loss_from_a_notebook_and_its_redefinition(client):
    x = da.from_array(np.arange(8.0), 2)
    for factor in (2, 3):

        @cl.elementwise_loss
        def scaled(predictions):
            return factor * predictions**2  # noqa: B023 (it is read at the definition)

        value, gradient = dask.compute(*scaled.value_and_grad(x, reduction="sum"), scheduler=client)
        assert value == factor * 140
        np.testing.assert_array_equal(gradient, 2 * factor * np.arange(8))
