import pytest

from boxwright.cuda.engines import tensorrt_api
from boxwright_client.errors import BoxwrightError
from tests.precision.tiny import write_pictures


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture
def rtx():
    """The version of TensorRT-RTX, which builds engines with no GPU."""
    try:
        if not tensorrt_api.is_rtx():
            pytest.skip("only TensorRT-RTX builds with no GPU")
    except BoxwrightError as error:
        pytest.skip(str(error))
    return tuple(int(part) for part in tensorrt_api.version().split()[-1].split("."))
