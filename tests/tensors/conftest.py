import pytest

from boxwright.cuda.engines import tensorrt_api
from boxwright.cuda.probe import find_gpus
from boxwright_client.errors import BoxwrightError
from tests.tensors.models import end_to_end, plan_of, with_header


@pytest.fixture(scope="session")
def plan():
    """A real engine of `end_to_end`, for batches of 1 and 2."""
    try:
        if not tensorrt_api.is_rtx():
            find_gpus()
    except BoxwrightError as error:
        pytest.skip(f"needs a TensorRT that can build here: {error}")
    return plan_of(end_to_end())


@pytest.fixture
def engine_file(plan, tmp_path):
    """As Ultralytics saves it."""
    path = tmp_path / "colours.engine"
    path.write_bytes(with_header(plan))
    return path
