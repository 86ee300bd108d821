"""The emulator finds planted faults, and passes the same kernels without them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cupyloss._core.workspace import Workspace
from cupyloss._plan.launches import Kernel, Launch, Plan
from tests import emulator
from tests.emulator import Emulator, EmulatorError

pytestmark = pytest.mark.emulator

PLANTED = str(Path(emulator.__file__).with_name("planted.hip"))
VALUES = np.arange(1, 129, dtype=np.float32)


@pytest.fixture(autouse=True)
def _compiler():
    emulator.require()


def run(gpu, skeleton, values, *, bug=False, blocks=1, threads=128, shared=0):
    """Launch a kernel of planted.hip as the library launches its own."""
    kernel = Kernel("planted", (PLANTED,), skeleton, (("kBug", bug),), 256, 8, 16)
    launch = Launch("test", kernel, blocks, (threads, 1), shared, struct.pack("q", values.size))
    source = gpu.asarray(values)
    result = gpu.runtime.array_type(values.shape, values.dtype)
    program = gpu.runtime.load(Plan("test", (), (launch,), Workspace({})))
    program(struct.pack("2Q", source.data.ptr, result.data.ptr))
    return gpu.asnumpy(result)


def test_finds_a_read_out_of_bounds_and_recovers():
    values = VALUES[:101]
    with pytest.raises(EmulatorError, match=r"(?s)READ of size 4.*planted\.hip:\d+"):
        run(Emulator(), "Copy", values, bug=True)
    assert_array_equal(run(Emulator(), "Copy", values), values)


def test_finds_a_misaligned_vector_load():
    values = np.arange(257, dtype=np.float32)[1:]
    assert_array_equal(run(Emulator(), "VectorCopy", values, threads=64), values)
    with pytest.raises(EmulatorError, match="misaligned address"):
        run(Emulator(), "VectorCopy", values, threads=64, bug=True)


@pytest.mark.parametrize("bug", [False, True])
def test_finds_a_missing_barrier_in_one_thread_order(bug):
    # Equal blocks: what an earlier block left in shared memory must not pass for the answer.
    values = np.tile(VALUES, 2)
    forward, backward = (
        run(Emulator(reverse=reverse), "Broadcast", values, blocks=2, bug=bug) == 1
        for reverse in (False, True)
    )
    assert forward.all()
    assert backward.sum() == (2 if bug else values.size)


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize("wave", [32, 64])
def test_finds_a_wave_size_fixed_at_32(wave, bug):
    counts = run(Emulator(wave), "CountPositive", VALUES - 28, bug=bug)
    assert (counts == 100).all() == (wave == 32 or not bug)


@pytest.mark.parametrize("wave", [32, 64])
def test_finds_a_shuffle_that_a_lane_skips(wave):
    sums = VALUES.reshape(-1, wave).sum(axis=1).repeat(wave)
    assert_array_equal(run(Emulator(wave), "WaveSum", VALUES), sums)
    with pytest.raises(EmulatorError, match="thread 5 is at the kernel's end"):
        run(Emulator(wave), "WaveSum", VALUES, bug=True)


def test_finds_an_overrun_of_dynamic_shared_memory():
    assert_array_equal(run(Emulator(), "Reverse", VALUES, shared=VALUES.nbytes), VALUES[::-1])
    with pytest.raises(EmulatorError, match="WRITE of size 4"):
        run(Emulator(), "Reverse", VALUES, shared=VALUES.nbytes, bug=True)


@pytest.mark.parametrize(
    ("launch", "limit"),
    [
        ({"blocks": 0}, "a grid"),
        ({"blocks": 2**25}, "a grid"),
        ({"threads": 512}, "launch bounds"),
        ({"threads": 96}, "whole waves"),
        ({"shared": 64 * 1024}, "shared memory"),
    ],
)
def test_refuses_a_launch_beyond_the_limits(launch, limit):
    with pytest.raises(EmulatorError, match=limit):
        run(Emulator(), "Copy", VALUES, **launch)


def test_results_that_no_thread_wrote_hold_garbage():
    assert np.isnan(run(Emulator(), "Copy", VALUES, threads=64)[64:]).all()


def test_flushes_denormals():
    values = VALUES * np.finfo(np.float32).tiny
    assert_array_equal(run(Emulator(), "Halve", values), [0, *values[1:] / 2])


@pytest.mark.parametrize("index", [np.s_[1:, ::-2], np.s_[2, 3, ...], np.s_[None, :, 1], np.s_[:0]])
def test_arrays_keep_their_layout(index):
    gpu = Emulator()
    whole = np.arange(35, dtype=np.int16).reshape(5, 7).T
    expected = whole[index]
    for array in (gpu.asarray(expected), gpu.asarray(whole)[index]):
        assert array.strides == expected.strides
        assert not array.size or array.data.ptr % 16 == expected.ctypes.data % 16
        assert_array_equal(gpu.asnumpy(array), expected, strict=True)
