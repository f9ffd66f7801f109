import pytest

from boxwright.manifest import Serving
from boxwright_client import Client
from tests.support.graphs import blob_detector
from tests.support.server import serving


@pytest.fixture(scope="session")
def video_server(tmp_path_factory):
    models = {
        "blobs": blob_detector(serving=Serving(layout="fused", max_batch=8)),
    }
    with serving(tmp_path_factory.mktemp("video_repo"), models) as running:
        yield running


@pytest.fixture(params=["client decodes"])
def client(request, video_server):
    """Compressed video goes over gRPC only."""
    url = video_server.grpc_url if request.param == "server decodes" else f"http://{video_server.http_url}"
    with Client(url) as connected:
        yield connected
