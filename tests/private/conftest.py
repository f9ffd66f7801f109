import pytest

from boxwright.cache import CACHE_VARIABLE
from tests.support.stand_in import save_photo, save_yolov8


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    save_yolov8(folder / "yolov8n.onnx")
    save_photo(folder / "street.jpg")
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(files, monkeypatch):
    """The tests share one cache, so the model is built once."""
    monkeypatch.chdir(files)
    monkeypatch.setenv(CACHE_VARIABLE, str(files / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("BOXWRIGHT_URL", raising=False)
