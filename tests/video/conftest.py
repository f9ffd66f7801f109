import shutil

import pytest

from boxwright.manifest import Limits, Recipe, Serving
from boxwright_client import Client
from tests.support.field_graphs import CORNER_POINTS, with_fields, with_shade_classifier
from tests.support.graphs import blob_detector
from tests.support.programs import CHECKOUT
from tests.support.server import serving

STRICT = Limits(max_image_pixels=128 * 128, max_image_bytes=100_000, max_streams=2, stream_idle_seconds=2)


@pytest.fixture(scope="session")
def video_server(tmp_path_factory):
    repo = tmp_path_factory.mktemp("video_repo")
    shutil.copytree(CHECKOUT / "tests/repository/format-1/fused", repo / "fused")
    segmenter = blob_detector(masks=True, serving=Serving(layout="ensemble", max_batch=8))
    models = {
        "blobs": blob_detector(serving=Serving(layout="fused", max_batch=8)),
        "seg": with_shade_classifier(with_fields(segmenter, CORNER_POINTS)),
        "heavy": blob_detector(Recipe(height=1024, width=1024), serving=Serving(layout="fused", max_batch=2)),
        "strict": blob_detector(serving=Serving(layout="fused", limits=STRICT)),
    }
    with serving(repo, models, drain=False) as running:
        yield running


@pytest.fixture(params=["server decodes", "client decodes"])
def client(request, video_server):
    """Compressed video goes over gRPC only."""
    url = video_server.grpc_url if request.param == "server decodes" else f"http://{video_server.http_url}"
    with Client(url) as connected:
        yield connected


@pytest.fixture
def grpc_client(video_server):
    with Client(video_server.grpc_url) as connected:
        yield connected
