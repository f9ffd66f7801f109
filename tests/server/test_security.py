"""What a client can and cannot reach on our own test servers."""

import stat
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import publish
from boxwright_tools.server.arguments import plain_arguments
from boxwright_tools.server.diagnostics import serving_warnings
from boxwright_tools.server.settings import ServerSettings, ServerTls
from tests.server.exposure import (
    assert_command_line_opens_nothing,
    headers_in,
    loads_over_grpc,
    shared_memory_modes,
)
from tests.server.serve_process import http_status
from tests.support.certificates import self_signed
from tests.support.graphs import blob_detector, blob_picture
from tests.support.programs import require
from tests.support.server import picture_input, serving, with_serving
from tests.support.waiting import wait_until

FUSED = with_serving(blob_detector(), layout="fused")


def test_tritons_only_port_is_grpcs_on_loopback(shared_server):
    connections = psutil.Process(shared_server.pid).net_connections()
    addresses = [each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == "LISTEN"]
    assert addresses == ["127.0.0.1"]


def test_no_other_user_can_open_the_servers_files_or_sockets(shared_server):
    assert shared_memory_modes(shared_server.pid) == {0o600}
    triton = psutil.Process(shared_server.pid)
    options = dict(word.partition("=")[::2] for word in triton.cmdline())
    for option in ("--http-address", "--metrics-address"):
        socket = Path(options[option].replace("unix:/proc/self", f"/proc/{triton.pid}"))
        assert socket.is_socket() and stat.S_IMODE(socket.parent.stat().st_mode) == 0o700


def test_nothing_in_tritons_command_line_opens_a_closed_route(shared_server):
    assert_command_line_opens_nothing(shared_server.pid, shared_server.http_url, shared_server.grpc_url)


def test_the_key_that_loads_over_grpc_is_in_tritons_environment(shared_server):
    require("cc")
    (header,) = headers_in([psutil.Process(shared_server.pid).environ()["BOXWRIGHT_KEYED_RULE"]])
    assert loads_over_grpc(shared_server.grpc_url, *header)


@pytest.mark.parametrize(
    "route",
    [
        "repository/index",
        "repository/models/blobs_fused/load",
        "repository/models/blobs_fused/unload",
        "logging",
        "trace/setting",
        "models/blobs_fused/trace/setting",
        "systemsharedmemory/unregister",
        "cudasharedmemory/unregister",
    ],
)
def test_control_routes_are_closed_over_http(shared_server, route):
    assert http_status(shared_server.http_url, f"/v2/{route}", "POST", "{}") == 403


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("load_model", ["blobs_fused"]),
        ("unload_model", ["blobs_fused"]),
        ("update_log_settings", [{"log_info": False}]),
        ("get_trace_settings", []),
        ("get_system_shared_memory_status", []),
    ],
)
def test_control_routes_are_closed_over_grpc(shared_server, method, arguments):
    with (
        tritonclient.grpc.InferenceServerClient(shared_server.grpc_url) as client,
        pytest.raises(InferenceServerException, match="restricted"),
    ):
        getattr(client, method)(*arguments)


def test_a_wide_address_warns_without_tls_and_keeps_http_local_with_it(tmp_path):
    def warns(settings):
        return any("no TLS" in warning for warning in serving_warnings(settings))

    secured = ServerSettings(tmp_path, host="0.0.0.0", tls=ServerTls(*self_signed(tmp_path, "server")))
    assert warns(ServerSettings(tmp_path, host="0.0.0.0"))
    assert not warns(ServerSettings(tmp_path, host="localhost"))
    assert not warns(secured)
    assert {"--http-address=127.0.0.1", "--grpc-address=0.0.0.0"} <= set(plain_arguments(secured, tmp_path))


def test_a_key_that_does_not_match_its_certificate_is_refused(tmp_path):
    (certificate, key), (_, other_key) = (self_signed(tmp_path, name) for name in ("one", "other"))
    with pytest.raises(BoxwrightError, match="not a PEM certificate and its plain key"):
        ServerTls(certificate, other_key)
    with pytest.raises(BoxwrightError, match="holds no PEM certificate"):
        ServerTls(certificate, key, client_ca=key)


def test_mutual_tls_admits_only_known_clients_and_versions_still_switch(tmp_path):
    own, known, stranger = (self_signed(tmp_path, name) for name in ("server", "known", "stranger"))
    repo = tmp_path / "repo"
    with serving(
        repo, {"blobs": FUSED}, tls=ServerTls(*own, client_ca=known[0]), allow_shared_memory=True
    ) as server:

        def version(identity=(None, None), ssl=True):
            files = {
                "root_certificates": own[0],
                "certificate_chain": identity[0],
                "private_key": identity[1],
            }
            with tritonclient.grpc.InferenceServerClient(server.grpc_url, ssl=ssl, **files) as client:
                reply = client.infer("blobs", [picture_input([blob_picture(8, 8)])], client_timeout=30)
                return reply.get_response().model_version

        assert version(known) == "1"
        for refused in ({"identity": stranger}, {}, {"ssl": False}):
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                version(**refused)
        publish(repo, "blobs", FUSED)
        wait_until(lambda: version(known) == "2")
        assert http_status(server.http_url, "/v2/systemsharedmemory/status") == 200
