import itertools

import onnx
import pytest

from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import Parameters
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions
from tests.families.exports import NAMES


@pytest.fixture
def labels_file(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text("\n".join(NAMES))
    return str(path)


@pytest.fixture
def saved(tmp_path):
    def save(model, name="export.onnx", **options):
        onnx.save(model, tmp_path / name, **options)
        return str(tmp_path / name)

    return save


@pytest.fixture
def prepare(saved, labels_file):
    return lambda model, **options: sources.prepare(
        saved(model), SourceOptions(**{"labels": labels_file} | options)
    )


@pytest.fixture
def detect(tmp_path):
    numbers = itertools.count()

    def run(prepared, pictures, masks=False, **thresholds):
        folder = tmp_path / f"prepared{next(numbers)}"
        folder.mkdir()
        prepared.save(folder)
        with open_pipeline(folder, "cpu") as pipeline:
            return pipeline.detect(pictures, Parameters(**thresholds), masks)

    return run
