import os
import subprocess
import sys
from pathlib import Path

import pytest

from boxwright_tools.building.source_options import SourceOptions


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


@pytest.fixture(scope="package")
def shapes(request, tmp_path_factory):
    from benchmarks import train_shapes

    if given := os.environ.get("BOXWRIGHT_SHAPES"):
        return Path(given)
    if not request.config.getoption("--slow"):
        pytest.skip("needs a trained model: set BOXWRIGHT_SHAPES, or train one with --slow")
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run([sys.executable, train_shapes.__file__, folder], check=True)
    return folder
