"""YOLOv8n on two real clips. The expected counts are model-labelled: a model read them from the frames."""

import json
from functools import partial

import pytest

from boxwright_client import Client
from boxwright_client.contract import Parameters
from boxwright_client.counting import Line, Zone
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.detecting.run import RunOutputs, run
from boxwright_tools.detecting.video.roster import VideoOptions
from boxwright_tools.server.supervisor import running_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def summary_of(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    build_model(str(data_dir / "models" / "yolov8n.onnx"), "yolo", folder / "repo", BuildOptions())

    def summarise(name, classes, lines, zones):
        video = VideoOptions(lines=lines, zones=zones, summary=folder / "summary.json")
        clip, output = str(data_dir / "video" / name), RunOutputs(False, None, None, None)
        assert run(
            partial(Client, server.grpc_url), "yolo", [clip], Parameters(classes=classes), output, video
        )
        return json.loads(video.summary.read_text())[clip]

    with running_server(folder / "repo") as server:
        yield summarise


def test_two_cars_go_up_and_two_come_down(summary_of):
    """From above, the network mostly takes them for phones, so every label is added up."""
    lines = {str(y): Line([0, y, 768, y]) for y in range(90, 400, 42)}
    summary = summary_of("car-detection.mp4", None, lines, {})
    totals = [[sum(counts.values()) for counts in line.values()] for line in summary["lines"].values()]
    assert (summary["frames"], totals) == (377, [[2, 2]] * 8)


def test_six_people_stand_at_the_table_and_leave_to_the_right(summary_of):
    table = Zone([340, 300, 560, 300, 560, 410, 340, 410])
    summary = summary_of(
        "one-by-one-person-detection.mp4", "person", {"out": Line([600, 0, 600, 432])}, {"table": table}
    )
    assert summary["lines"]["out"] == {"forward": {"person": 6}, "backward": {}}
    # Read from one frame a second: 11, 20, 17, 9, 24 and 9 s.
    assert summary["zones"]["table"] == {
        "entered": {"person": 6},
        "mean_seconds": pytest.approx(15, abs=1),
        "inside": {},
    }
    assert summary["frames"] == 1394
