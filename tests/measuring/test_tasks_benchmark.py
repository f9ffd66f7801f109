import numpy as np

from benchmarks.tasks import without_fields
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import Parameters
from boxwright_tools.building.precision.cpu_inference import saved
from tests.support.graphs import blob_picture
from tests.support.task_exports import pose_export, prepared_from


def test_the_box_detector_that_pose_is_held_to_finds_the_same_boxes():
    picture = blob_picture(128, 128, ((10, 20, 60, 90), (0, 204, 0)))

    with saved(without_fields(prepared_from(pose_export()))) as folder, open_pipeline(folder) as pipeline:
        (found,) = pipeline.detect([picture], Parameters())

    assert (found.boxes.tolist(), found.fields) == ([[10, 20, 60, 90]], {})
    np.testing.assert_allclose(found.scores, [0.8], atol=1e-6)
