"""What lines and zones count of a chain's things, and of the parts that a stage finds inside them."""

import pytest

from boxwright.manifest import Recipe, Serving
from boxwright_client import Camera, Client
from boxwright_client.counting import TrackCounter, Zone
from tests.clients.scenes import RED
from tests.support.field_graphs import with_stage
from tests.support.graphs import blob_detector, blob_picture, known_detector
from tests.support.server import serving
from tests.video.cameras import relay, wait_until_playing
from tests.video.clips import write_clip

EVERYWHERE = [-1, -1, 129, -1, 129, 129, -1, 129]
PLATE = ((40, 40, 70, 60), RED)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A car that is always there, and the blobs inside it. The stage has the label `green` too."""
    cars = known_detector(
        [[8, 8, 56, 56, 0.9, 0]], labels=("car", "green"), serving=Serving(layout="fused", max_batch=8)
    )
    chain = with_stage(cars, blob_detector(Recipe(height=64, width=64)), name="plate")
    with (
        serving(tmp_path_factory.mktemp("chain"), {"traffic": chain}, drain=False) as server,
        Client(server.grpc_url) as connected,
    ):
        yield connected


@pytest.mark.parametrize(
    ("asked", "named", "counted"),
    [
        (None, None, {"car": 1}),
        ("car,red", None, {"car": 1}),
        ("green", None, {}),
        ("red", None, {"red": 1}),
        (None, "red", {"red": 1}),
        (None, "car,red", {"car": 1, "red": 1}),
    ],
)
def test_parts_count_only_where_they_are_named_or_all_that_is_asked_for(
    client, tmp_path, asked, named, counted
):
    clip = write_clip(
        tmp_path / "a.mp4", [blob_picture(128, 128, PLATE, ((80, 70, 100, 90), (0, 204, 0)))] * 6
    )
    zones = {"all": Zone(EVERYWHERE, classes=named)}
    own_counter = TrackCounter(zones=zones)
    with client.detect_video("traffic", {"a": Camera(clip, zones=zones, classes=asked)}) as run:
        for frame in run:
            own_counter.update(frame.detections, frame.time)
        summary = run.summary()["a"]
    assert summary["tracks"].keys() == set((asked or "car,red,green").split(","))
    assert summary["zones"]["all"]["entered"] == own_counter.summary()["zones"]["all"]["entered"] == counted


def test_live_cameras_each_go_by_their_own_classes(client, tmp_path):
    with relay(tmp_path) as camera_of, camera_of("rtsp") as camera:
        camera.scene = lambda _: [PLATE]
        wait_until_playing(camera.url)
        cameras = {
            name: Camera(camera.url, zones={"all": EVERYWHERE}, classes=name) for name in ("car,red", "red")
        }
        with client.detect_video("traffic", cameras) as run:
            for _ in run:
                if all("red" in each["tracks"] for each in run.summary().values()):
                    break
            entered = {name: each["zones"]["all"]["entered"] for name, each in run.summary().items()}
    assert entered == {"car,red": {"car": 1}, "red": {"red": 1}}
