"""The client behind real TLS and a real balancer."""

import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from boxwright.manifest import Serving
from boxwright_client import Client, InvalidInputError, ServerError, ServerUnavailableError, Tls
from boxwright_tools.server.settings import ServerTls
from tests.clients.scenes import (
    free_port,
    numbered_box,
    numbered_file,
    numbered_frame,
)
from tests.support.certificates import self_signed
from tests.support.graphs import blob_detector
from tests.support.programs import is_listening
from tests.support.server import serving, statistics
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Self-signed certificates, so that each is its own authority."""
    folder = tmp_path_factory.mktemp("pems")
    for name in ("server", "client", "stranger"):
        self_signed(folder, name)
    return folder


def tls(pems, ca="server", identity=None):
    own = (pems / f"{identity}.pem", pems / f"{identity}.key") if identity else ()
    return Tls(pems / f"{ca}.pem", *own)


@pytest.fixture(scope="module")
def secure_server(pems, tmp_path_factory):
    models = {"blobs": blob_detector(serving=Serving(layout="fused"))}
    files = ServerTls(pems / "server.pem", pems / "server.key", pems / "client.pem")
    with serving(tmp_path_factory.mktemp("secure"), models, tls=files) as server:
        yield server


@contextmanager
def proxy(nginx, folder, port, sections):
    temporary = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "user root; "  # ignored for others; for root, nginx would look up a group that may not exist
        f"daemon off; master_process off; pid nginx.pid; events {{}}\n"
        f"http {{ access_log off; {temporary} {sections} }}"
    )

    def listening():
        assert process.poll() is None, (folder / "error.log").read_text()
        return is_listening(port)

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            wait_until(listening)
            yield
        finally:
            process.terminate()


def assert_only_the_known_client_is_served(url, pems):
    with Client(url, tls=tls(pems, identity="client")) as client:
        assert client.detect("blobs", numbered_file(3)).boxes.tolist() == [numbered_box(3)]
    for refused in (None, tls(pems), tls(pems, identity="stranger"), tls(pems, "stranger", "client")):
        with (
            Client(url, tls=refused, retries=0) as client,
            pytest.raises((ServerUnavailableError, ServerError)),
        ):
            client.detect("blobs", numbered_file(3))


def test_mutual_tls_over_grpc(secure_server, pems):
    assert_only_the_known_client_is_served(secure_server.grpc_url, pems)


def test_mutual_tls_over_https_through_a_proxy(nginx, server, pems, tmp_path):
    port = free_port()
    sections = f"""server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {pems}/server.pem; ssl_certificate_key {pems}/server.key;
        ssl_client_certificate {pems}/client.pem; ssl_verify_client on;
        location / {{ proxy_pass http://{server.http_url}; }}
    }}"""
    with proxy(nginx, tmp_path, port, sections):
        assert_only_the_known_client_is_served(f"https://127.0.0.1:{port}", pems)


def test_detect_takes_the_tls_files(boxwright, secure_server, pems, tmp_path):
    (tmp_path / "a.png").write_bytes(numbered_file(0))
    files = [
        "--tls-ca",
        pems / "server.pem",
        "--tls-cert",
        pems / "client.pem",
        "--tls-key",
        pems / "client.key",
    ]
    assert (
        boxwright("detect", "blobs", "a.png", "--url", secure_server.grpc_url, *files).stdout
        == "a.png: 1 red\n"
    )


def test_wrong_tls_settings_are_refused_before_connecting(pems):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(InvalidInputError, match="not encrypted"):
        Client(f"http://{address}", tls=tls(pems))
    with pytest.raises(InvalidInputError, match=r"server\.key as a PEM certificate"):
        Client(address, tls=Tls(pems / "server.key"))
    with pytest.raises(InvalidInputError, match="its unencrypted key"):
        Client(address, tls=Tls(None, pems / "client.pem", pems / "stranger.key"))


def test_shared_memory_that_the_server_forbids_says_how_to_allow_it(secure_server, pems):
    client = Client(secure_server.grpc_url, tls=tls(pems, identity="client"), shared_memory=True)
    with client, pytest.raises(ServerError, match="--allow-shared-memory"):
        client.detect("blobs", numbered_frame(0))


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_proxys_size_limit_fails_only_the_picture_that_passes_it(nginx, server, tmp_path, scheme):
    port, small = free_port(), numbered_file(0) + bytes(3000)
    listen, forward = (
        ("http2", f"grpc_pass {server.grpc_url}")
        if scheme == "grpc"
        else ("", f"proxy_pass http://{server.http_url}")
    )
    sections = (
        f"server {{ listen 127.0.0.1:{port} {listen}; client_max_body_size 6k; location / {{ {forward}; }} }}"
    )
    with proxy(nginx, tmp_path, port, sections), Client(f"{scheme}://127.0.0.1:{port}") as client:
        *fitting, large = client.detect_many("blobs", [small] * 80 + [small * 3], return_errors=True)
    assert [found.labels for found in fitting] == [["red"]] * 80
    assert isinstance(large, InvalidInputError) and "413" in str(large)


def test_no_request_is_lost_when_one_of_two_balanced_servers_stops(nginx, server, tmp_path):
    port, stopped, files = free_port(), threading.Event(), [numbered_file(number) for number in range(20)]
    expected = [[numbered_box(number)] for number in range(20)]

    def load(detect_all):
        """Until a whole round has run after the stop."""
        last_round = False
        while not last_round:
            last_round = stopped.is_set()
            assert [found.boxes.tolist() for found in detect_all()] == expected

    with serving(tmp_path / "repo", {"seg": blob_detector(masks=True)}) as leaving:
        # nginx's own retries are off, so that every failure reaches the client.
        sections = f"""
            upstream detectors {{
                server {server.grpc_url} max_fails=0;
                server {leaving.grpc_url} max_fails=0;
            }}
            server {{
                listen 127.0.0.1:{port} http2;
                client_max_body_size 0;
                location / {{ grpc_pass grpc://detectors; grpc_next_upstream off; }}
            }}"""
        with (
            proxy(nginx, tmp_path, port, sections),
            Client(f"127.0.0.1:{port}") as client,
            ThreadPoolExecutor() as threads,
        ):
            loads = [
                threads.submit(load, lambda: [client.detect("seg", file) for file in files]) for _ in range(4)
            ]
            loads.append(threads.submit(load, lambda: client.detect_many("seg", files)))
            try:
                wait_until(lambda: statistics(leaving, "seg").inference_count > 100)
                leaving.stop()
                errors = tmp_path / "error.log"
                wait_until(lambda: "Connection refused" in errors.read_text() or any(map(Future.done, loads)))
            finally:
                stopped.set()
            for finished in loads:
                finished.result()
