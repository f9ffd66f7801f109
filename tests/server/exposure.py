"""What another user of the machine can see of one of our own test servers."""

import re
import stat
from pathlib import Path

import psutil
from tritonclient.grpc import service_pb2

from tests.server.raw_http import grpc_call, send


def shared_memory_modes(pid):
    paths = {Path(each.path) for each in psutil.Process(pid).memory_maps(grouped=False)}
    return {
        stat.S_IMODE(path.stat().st_mode)
        for path in paths
        if path.parent == Path("/dev/shm") and path.exists()
    }


def headers_in(words):
    """Those that Triton's rules for its closed routes ask for."""
    return re.findall(r"model-repository,[\w,-]+:(\S+)=(\S+)", " ".join(words))


def loads_over_grpc(url, name, value):
    """Whether the request gets as far as the search for its model."""
    request = service_pb2.RepositoryModelLoadRequest(model_name="absent").SerializeToString()
    reply = grpc_call(url, "RepositoryModelLoad", request, {f"triton-grpc-protocol-{name}": value})
    return b"absent" in reply or b"explicit model load" in reply


def assert_command_line_opens_nothing(pid, http_url, grpc_url):
    headers = headers_in(psutil.Process(pid).cmdline())
    assert len(headers) == 2
    for name, value in headers:
        assert not loads_over_grpc(grpc_url, name, value)
        for spelling in (name, name.upper()):
            for route in ("repository/models/absent/load", "logging"):
                assert send(http_url, f"/v2/{route}", b"{}", {spelling: value}).status == 403
