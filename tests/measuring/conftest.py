import cv2
import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.measuring.perf_analyzer import find_perf_analyzer
from tests.support.graphs import blob_detector, blob_picture
from tests.support.server import serving, with_serving


@pytest.fixture(scope="session")
def perf_analyzer():
    try:
        return find_perf_analyzer()
    except BoxwrightError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three pictures of different sizes, in a folder whose name needs quoting."""
    folder = tmp_path_factory.mktemp("my fotos é $x")
    for index, name in enumerate(["a.jpg", "B.JPG", "c d.png"]):
        picture = blob_picture(90 + index, 120, ((10, 10, 60, 50), (204, 0, 0)))
        (folder / name).write_bytes(cv2.imencode(name[-4:].lower(), picture)[1].tobytes())
    return folder


@pytest.fixture(scope="package")
def server(perf_analyzer, tmp_path_factory):
    models = {layout: with_serving(blob_detector(), layout=layout) for layout in ("fused", "ensemble")}
    with serving(tmp_path_factory.mktemp("repo"), models) as running:
        yield running
