import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from boxwright_client.errors import BoxwrightError

pytest.importorskip("cuda.bindings")

from boxwright.cuda.lockers import Collector, Lockers, Ticket
from boxwright.cuda.stream import Stream

SIZE = 1000


def collect(ticket):
    stream, collector, values = Stream(), Collector(), np.empty(SIZE, np.uint8)
    stream.copy(values.ctypes.data, collector.address(ticket, SIZE), SIZE)
    stream.synchronize()
    collector.release()
    return values


def collect_in_another_process(ticket):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(collect, ticket).result()


@pytest.mark.gpu
def test_a_locker_is_taken_until_another_process_collects_it():
    stream, values = Stream(), np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    lockers = Lockers(2, SIZE, lease_seconds=600)
    _, ticket = lockers.rent(2)
    stream.upload(lockers.address(ticket), values)
    stream.synchronize()
    assert lockers.rent(1) is None
    assert np.array_equal(collect_in_another_process(ticket), values)
    assert [again.locker for again in lockers.rent(1)] == [ticket.locker]


@pytest.mark.gpu
def test_a_ticket_whose_locker_was_reused_is_an_error_and_not_another_picture():
    Stream()
    lockers = Lockers(1, SIZE, lease_seconds=0)
    (stale,), _ = lockers.rent(1), lockers.rent(1)
    with pytest.raises(BoxwrightError, match="dropped"):
        collect_in_another_process(stale)


def test_a_forged_ticket_cannot_open_an_ordinary_file(tmp_path):
    with (tmp_path / "file").open("wb") as file, pytest.raises(BoxwrightError, match="does not come from"):
        Collector().address(Ticket(os.getpid(), file.fileno(), 0, 1), SIZE)
