import http.client
import os
import select
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from boxwright_tools.server.supervisor import free_ports
from boxwright_tools.web import settings
from tests.support.processes import is_gone
from tests.support.waiting import wait_until
from tests.web.gateways import photo

KEY = {"X-API-Key": "s3cret"}
WAITING_UPLOAD = (
    b"POST /detect/masks HTTP/1.1\r\nHost: localhost\r\nX-API-Key: s3cret\r\n"
    b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(photo())
)


@contextmanager
def two_workers(server):
    command = [sys.executable, "-m", "boxwright_tools", "web", "--workers=2", f"--url={server.grpc_url}"]
    (port,) = free_ports(1)
    environment = os.environ | {settings.API_KEY_VARIABLE: "s3cret"}
    with psutil.Popen(
        [*command, f"--port={port}"],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stderr.readline().startswith("ready")
            yield process, port
        finally:
            if process.poll() is None:
                process.kill()


def status(connection, headers):
    connection.request("POST", "/detect/masks", photo(), headers)
    with connection.getresponse() as reply:
        reply.read()
        return reply.status


def holders(first, port):
    """The number of callers that each process has."""
    return Counter(
        process
        for process in (first, *first.children())
        if not is_gone(process)
        for each in process.net_connections("tcp")
        if each.laddr.port == port and each.status == psutil.CONN_ESTABLISHED
    )


def test_workers_share_callers_and_limits_are_replaced_and_die_with_the_first(web_server):
    with two_workers(web_server) as (first, port), ExitStack() as stack:

        def connect():
            return stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)))

        callers = [connect() for _ in range(4)]
        for headers, wanted in ((KEY, 200), ({}, 401), (KEY | {"Host": "elsewhere.example"}, 403)):
            assert [status(caller, headers) for caller in callers] == [wanted] * 4

        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(70)]
        for upload in uploads:
            upload.sendall(WAITING_UPLOAD)
        wait_until(lambda: len(select.select(uploads, [], [], 0)[0]) >= settings.MOST_UPLOADS)
        assert [status(connect(), {}) for _ in range(2)] == [401, 401]  # so each has seen all of its own
        assert len(select.select(uploads, [], [], 0)[0]) == settings.MOST_UPLOADS
        (worker,) = (held := holders(first, port)).keys() - {first}
        assert min(held.values()) >= 35
        stack.close()

        worker.kill()
        wait_until(lambda: is_gone(worker))
        wait_until(lambda: status(connect(), KEY) == 200 and len(holders(first, port)) == 2)

        children = first.children()
        first.kill()
        wait_until(lambda: all(map(is_gone, children)))


def test_ctrl_c_lets_each_worker_finish_its_uploads(web_server):
    with two_workers(web_server) as (first, port), ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(2)]
        for upload in uploads:
            upload.sendall(WAITING_UPLOAD)
            assert upload.recv(99).startswith(b"HTTP/1.1 100")
        os.killpg(first.pid, signal.SIGINT)
        wait_until(lambda: all(each.status != psutil.CONN_LISTEN for each in first.net_connections("tcp")))
        for upload in uploads:
            upload.sendall(photo())
            assert upload.recv(99).startswith(b"HTTP/1.1 200")
        assert (first.communicate(timeout=60)[1], first.returncode) == ("", 0)


@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (4, 1), (8, 2), (16, 5), (128, 5)])
def test_most_cores_are_left_to_the_server(monkeypatch, cores, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert settings.default_workers() == workers
