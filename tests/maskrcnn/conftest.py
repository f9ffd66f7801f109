import pytest

from boxwright_tools.prepared.source_options import SourceOptions


@pytest.fixture(scope="package")
def labels_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.txt"
    path.write_text("ellipse\nrectangle\ntriangle\n")
    return path


@pytest.fixture(scope="package")
def options(labels_file):
    return SourceOptions(size=(160, 224), labels=str(labels_file))


@pytest.fixture(scope="package")
def model():
    from tests.maskrcnn.models import small_v1

    return small_v1()
