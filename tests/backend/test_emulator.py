"""The emulator shows the mistakes that it is trusted to show."""

from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from boxwright.cuda.driver import CudaError
from boxwright.cuda.kernels import compiler
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.stream import CudaStream
from tests.support.emulator import emulated_gpu


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(compiler, "SOURCES", Path(__file__).parent)
    with emulated_gpu():
        yield CudaStream()


def launch(stream, name, *arguments, grid=(1,)):
    compiler.Kernel(stream, "faulty", name, threads=64).launch(grid, *arguments)


@pytest.mark.parametrize(
    ("kernel", "harmless", "harmful", "message"),
    [
        ("write_at", 4, 5, "just outside an allocation of 20 bytes"),
        ("write_at", 0, -1, "just outside"),
        ("read_at", 16, 32, "read_at met an illegal address in block"),
        ("read_at", 4, 2, "misaligned"),
        ("overrun_shared", 3, 4, "past an array's end"),
        ("split_barrier", 64, 40, "different barriers"),
        ("split_warp", 32, 20, "a lane that never comes"),
    ],
)
def test_a_kernels_mistake_is_a_lasting_fault(stream, kernel, harmless, harmful, message):
    values = DeviceArray((5,), np.int32)
    launch(stream, kernel, values, harmless)
    stream.synchronize()
    launch(stream, kernel, values, harmful)
    with pytest.raises(CudaError, match=message):
        stream.synchronize()
    assert not stream.is_usable()


def test_a_missing_barrier_gives_a_wrong_result(stream):
    values = DeviceArray((64,), np.int32)
    for waits in (1, 0):
        launch(stream, "reverse", values, waits)
        assert np.array_equal(stream.download(values), np.arange(64)[::-1]) == waits


def test_warps_and_blocks_exchange_values_as_cuda_documents(stream):
    values, own = stream.zeros((6, 64), np.int32), np.arange(64)
    launch(stream, "cooperate", values, 40)
    down, up, fifth, votes_of_warp, votes_of_block, (largest, *_) = stream.download(values)
    assert np.array_equal(down, np.where(own % 32 < 29, own + 3, own))
    assert np.array_equal(up, np.where(own % 8, own - 1, own))
    assert np.array_equal(fifth, own // 32 * 32 + 5)
    assert np.array_equal(votes_of_warp, np.where(own < 32, 32, 8))
    assert (set(votes_of_block), largest) == ({40}, 63)


def test_memory_is_junk_until_the_host_has_waited_for_its_writer(stream):
    values = PinnedArray((1,), np.int32)
    launch(stream, "write_at", values, 0)
    assert values.array[0] > 1e9
    stream.synchronize()
    assert values.array[0] == 1


def test_a_graph_keeps_the_arguments_that_it_was_captured_with(stream):
    values, kernel = stream.zeros((3,), np.int32), compiler.Kernel(stream, "faulty", "write_at", threads=1)
    replay = stream.capture(lambda: kernel.launch((1,), values, 0))
    kernel.launch((1,), values, 2)
    assert stream.download(values).tolist() == [0, 0, 1]
    replay()
    assert stream.download(values).tolist() == [1, 0, 1]


@pytest.mark.parametrize("rest", [(), (0.0,), (np.int32(0),), (0, 0)])
def test_arguments_must_fit_the_kernels_parameters(stream, rest):
    with pytest.raises(AssertionError, match="write_at takes Q i, and is given"):
        launch(stream, "write_at", DeviceArray((1,), np.int32), *rest)


def test_an_empty_grid_is_refused(stream):
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        launch(stream, "write_at", DeviceArray((1,), np.int32), 0, grid=(0,))
