"""How long the clients wait for a slow server, and how they tell it that they no longer do."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

import pytest

from boxwright_client import AsyncClient, Client, RequestTimeoutError
from tests.clients.relay import relay
from tests.clients.scenes import numbered_box, numbered_file
from tests.web.gateways import running_gateway


def many(url, pictures, **options):
    with Client(url, **options) as client:
        return list(client.detect_many("blobs", pictures))


def many_with_asyncio(url, pictures, **options):
    async def gather():
        async with AsyncClient(url, **options) as client:
            return [found async for found in client.detect_many("blobs", pictures)]

    return asyncio.run(gather())


both_clients = pytest.mark.parametrize("detect_many", [many, many_with_asyncio])


@both_clients
def test_a_server_that_slows_down_with_a_full_window_still_gives_every_answer(server, detect_many):
    turn, is_slow = threading.Lock(), threading.Event()

    def slow_down(_):
        if is_slow.is_set():
            with turn:
                time.sleep(0.3)

    def pictures():
        yield from map(numbered_file, range(20))
        is_slow.set()  # the rest go out together, and the last waits for longer than the timeout
        yield from map(numbered_file, range(20, 28))

    with relay(server, slow_down) as address:
        found = detect_many(f"http://{address}", pictures(), timeout_s=2)
    assert [each.boxes[0].tolist() for each in found] == list(map(numbered_box, range(28)))


def test_a_slow_server_is_sent_one_picture_at_a_time(server):
    inside, most = [], []

    def take_long(request):
        inside.append(request)
        most.append(len(inside))
        time.sleep(0.8)
        inside.remove(request)

    with relay(server, take_long) as address:
        assert len(many(f"http://{address}", [numbered_file(0)] * 3, timeout_s=3)) == 3
    assert most == [1, 1, 1]


class Stall:
    """Holds every request until its sender hangs up."""

    def __init__(self):
        self.arrived, self.hung_up = threading.Event(), threading.Event()

    def __call__(self, request):
        self.arrived.set()
        request.connection.settimeout(30)
        with suppress(ConnectionError):
            request.connection.recv(1)
        self.hung_up.set()


@both_clients
def test_a_server_that_stops_answering_is_a_timeout_and_is_hung_up_on(server, detect_many):
    with relay(server, stall := Stall()) as address:
        with pytest.raises(RequestTimeoutError, match="no answer in 1 s"):
            detect_many(f"http://{address}", [numbered_file(0)] * 3, timeout_s=1)
        assert stall.hung_up.wait(20)


def test_the_gateway_cancels_the_request_of_a_caller_who_has_gone(server):
    picture = numbered_file(0)
    head = b"POST /detect/blobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(picture)
    with relay(server, stall := Stall()) as address, running_gateway(f"http://{address}") as gateway:
        with socket.create_connection(("127.0.0.1", gateway.port)) as caller:
            caller.sendall(head + picture)
            assert stall.arrived.wait(20)
            assert not stall.hung_up.is_set()
        assert stall.hung_up.wait(20)
