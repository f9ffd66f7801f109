"""Arrays reach a server on this machine through the client's own memory, which no one else can use."""

import asyncio
import fcntl
import gc
import os
from contextlib import closing, contextmanager

import numpy as np
import pytest

from boxwright.refusal import RefusalError
from boxwright.serving import client_frames
from boxwright_client import AsyncClient, Client, InvalidInputError, frame_memory
from boxwright_client.frame_memory import MEMORY_BYTES, FrameMemory, FrameReference, memory_name
from boxwright_client.memory_files import ADD_SEALS, SEAL_SHRINK, create_memory_file
from boxwright_client.server_urls import is_this_machine
from tests.clients.relay import relay
from tests.clients.scenes import BLUE, RED, encoded, numbered_box, numbered_frame
from tests.support.graphs import blob_picture

SHAPE = (40, 50, 3)


@pytest.fixture
def memory():
    with closing(FrameMemory()) as opened:
        yield opened


@contextmanager
def measured_client(server):
    """With the size of each request that it has sent."""
    sizes = []
    with (
        relay(server, lambda request: sizes.append(int(request.headers["Content-Length"]))) as address,
        Client(f"http://{address}") as client,
    ):
        yield client, sizes


@pytest.mark.parametrize(("model", "tile_size"), [("blobs", 0), ("seg", 0), ("seg", 256)])
def test_an_array_does_not_travel_and_gets_the_same_answer(server, model, tile_size):
    picture = blob_picture(401, 613, ((30, 50, 190, 170), RED), ((400, 200, 600, 390), BLUE))
    with measured_client(server) as (client, sizes):
        lent, whole = (
            client.detect(model, each, tile_size=tile_size) for each in (picture, encoded(picture))
        )
    assert len(lent) >= 2 and lent.to_dicts() == whole.to_dicts()
    assert len(sizes) == 2 and sizes[0] < 1000


def test_a_server_that_cannot_read_the_memory_is_sent_whole_arrays(server, monkeypatch):
    monkeypatch.setattr(frame_memory, "memory_name", lambda _: "of-another-release")
    with measured_client(server) as (client, sizes):
        assert client.detect("blobs", numbered_frame(1)).boxes.tolist() == [numbered_box(1)]
        assert client.detect("blobs", numbered_frame(2)).boxes.tolist() == [numbered_box(2)]
    assert [size > 1000 for size in sizes] == [False, True, True]


def test_a_bad_parameter_is_not_blamed_on_the_memory(server):
    with measured_client(server) as (client, sizes):
        with pytest.raises(InvalidInputError, match="purple"):
            client.detect("blobs", numbered_frame(1), classes="purple")
        client.detect("blobs", numbered_frame(1))
    assert sizes[-1] < 1000


def test_only_a_whole_true_reference_is_read(server, memory):
    pixels, packed = memory.take(numbered_frame(7).shape)
    pixels[:] = numbered_frame(7)
    true = FrameReference.unpack(packed)
    wrong = [
        true._replace(secret=bytes(16)),
        true._replace(descriptor=0),
        true._replace(start=MEMORY_BYTES - 1),
        true._replace(height=2**32 - 1, width=2**32 - 1),
    ]
    with Client(server.grpc_url) as client:
        assert client.detect("blobs", packed).boxes.tolist() == [numbered_box(7)]
        for data in (*map(FrameReference.pack, wrong), packed[:-1]):
            with pytest.raises(InvalidInputError, match="memory that the server cannot read"):
                client.detect("blobs", data)


def test_memory_that_can_shrink_or_is_another_users_is_refused(monkeypatch):
    secret, user = os.urandom(16), os.geteuid()
    with os.fdopen(create_memory_file(memory_name(secret)), "wb") as file:
        file.truncate(MEMORY_BYTES)
        reference = FrameReference(secret, os.getpid(), file.fileno(), 0, 2, 2).pack()
        with pytest.raises(RefusalError):
            client_frames.read_picture(reference)
        fcntl.fcntl(file, ADD_SEALS, SEAL_SHRINK)
        with monkeypatch.context() as patch, pytest.raises(RefusalError):
            patch.setattr(os, "geteuid", lambda: user + 1)
            client_frames.read_picture(reference)
        assert client_frames.read_picture(reference).shape == (2, 2, 3)


def test_a_closed_client_is_forgotten_and_its_arrays_stay_whole(memory):
    pixels, reference = memory.take(SHAPE)
    pixels[:] = 9
    assert (client_frames.read_picture(reference) == 9).all()
    memory.take(SHAPE)
    memory.close()
    client_frames.forget_closed_clients()
    with pytest.raises(RefusalError):
        client_frames.read_picture(reference)
    assert (pixels == 9).all() and memory.take(SHAPE) is None


def test_a_place_is_used_again_only_once_every_view_of_it_has_gone(memory):
    pixels, first = memory.take(SHAPE)
    view = np.frombuffer(pixels.data.cast("B"), np.uint8)[5:]
    del pixels
    second = memory.take(SHAPE)
    assert second[1] != first
    del view
    assert memory.take(SHAPE)[1] == first


def test_answered_arrays_free_their_places_without_the_garbage_collector(url):
    async def from_a_task():
        async with AsyncClient(url) as client:
            for _ in range(30):
                await client.detect("blobs", picture)
            return client._session._frame_memory._end

    picture = np.zeros((128, 128, 3), np.uint8)
    gc.disable()
    try:
        with Client(url) as client:
            for _ in range(30):
                client.detect("blobs", picture)
            assert sum(map(len, client.detect_many("blobs", [picture] * 30, max_in_flight=2))) == 0
            used = [client._session._frame_memory._end, asyncio.run(from_a_task())]
    finally:
        gc.enable()
    assert max(used) < 15 * picture.nbytes


def test_a_forked_child_and_a_full_memory_lend_nothing(memory, monkeypatch):
    held = [memory.take((13_000, 13_000, 3)) for _ in range(3)]
    assert [each is None for each in held] == [False, False, True]
    held.clear()
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert memory.take((13_000, 13_000, 3)) is None


def test_only_this_machines_addresses_are_tried():
    assert all(map(is_this_machine, ["localhost:8001", "[::1]:8001", "http://me:secret@127.0.0.1:8000/a"]))
    assert not any(map(is_this_machine, ["server:8001", "127.0.0.1.example.com:1", "http://localhost@far:1"]))
