import asyncio
import socket
import threading

import pytest

from boxwright_client import AsyncClient, InvalidInputError
from tests.clients.scenes import numbered_box, numbered_file, numbered_frame
from tests.support.waiting import wait_until


def run(url, work):
    async def connected():
        async with AsyncClient(url) as client:
            return await work(client)

    return asyncio.run(connected())


def test_concurrent_calls_get_their_own_answers(url):
    async def work(client):
        assert "det_masks" in (await client.describe("seg")).outputs
        return await asyncio.gather(*(client.detect("seg", numbered_file(n)) for n in range(30)))

    assert [found.boxes[0].tolist() for found in run(url, work)] == [numbered_box(n) for n in range(30)]


def test_many_keep_their_order_and_a_bad_one_fails_alone(url):
    pictures = [b"" if number == 120 else numbered_file(number) for number in range(150)]

    async def work(client):
        return [outcome async for outcome in client.detect_many("blobs", pictures, return_errors=True)]

    outcomes = run(url, work)
    assert isinstance(outcomes.pop(120), InvalidInputError)
    assert [found.boxes[0].tolist() for found in outcomes] == [
        numbered_box(n) for n in range(150) if n != 120
    ]


def test_answers_come_while_the_source_waits_and_its_failure_comes_last(server):
    boxes = []

    async def work(client):
        answered = asyncio.Event()

        async def camera():
            for number in range(80):
                yield numbered_frame(number)
                await asyncio.wait_for(answered.wait(), 30)
                answered.clear()
            raise OSError("unplugged")

        async for found in client.detect_many("blobs", camera()):
            boxes.append(found.boxes[0].tolist())
            answered.set()

    with pytest.raises(OSError, match="unplugged"):
        run(server.grpc_url, work)
    assert boxes == [numbered_box(number) for number in range(80)]


def test_cancelling_a_task_ends_its_request():
    async def cancel_soon(client):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.detect("blobs", b"picture"), 0.2)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        before = set(threading.enumerate())
        client = AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout_s=600)
        asyncio.run(cancel_soon(client))
        # gRPC keeps a thread of its own only while a request is open.
        wait_until(
            lambda: all(t.name.startswith("boxwright") for t in set(threading.enumerate()) - before), 10
        )
        asyncio.run(client.close())
