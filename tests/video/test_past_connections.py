"""What is kept of a camera's past connections."""

import gc
import weakref
from contextlib import closing
from functools import partial
from itertools import product

import pytest

from boxwright_client import Camera, Client
from boxwright_client.transport import Query
from boxwright_client.video import multiplexer
from boxwright_client.video.cameras import CameraDefaults
from boxwright_client.video.news import Problem, Status
from boxwright_client.video.worker_pool import WorkerPool
from tests.support.waiting import wait_until
from tests.video.cameras import mjpeg_camera, relay


@pytest.fixture
def held_videos(monkeypatch):
    """A weak reference to each connection's video. Python does not collect by itself, as in a steady run."""
    references = []

    def noted(holder, *arguments):
        references.append(weakref.ref(video := holder(*arguments)))
        return video

    for name in ("Backlog", "RecentPackets", "PacketWindow"):
        monkeypatch.setattr(multiplexer, name, partial(noted, getattr(multiplexer, name)))
    gc.disable()
    yield references
    gc.enable()


@pytest.fixture
def camera(request, tmp_path):
    if request.param == "mjpeg":
        with mjpeg_camera() as made:
            yield made
    else:
        with relay(tmp_path) as camera_of, camera_of("rtsp") as made:
            yield made


@pytest.mark.parametrize(
    ("camera", "ending"),
    [*product(["mjpeg", "rtsp"], ["removal", "change", "is_off"]), ("rtsp", "is_frozen")],
    indirect=["camera"],
)
def test_the_video_of_a_past_connection_is_freed(camera, ending, held_videos, clients_server):
    def until(condition):
        wait_until(lambda: any(map(condition, pool.poll())), 20)

    def until_online():
        until(lambda each: isinstance(each, Status) and each.entry["state"] == "online")

    with Client(clients_server.grpc_url) as client, closing(pool := WorkerPool(client, None, 0)):
        plan = CameraDefaults(Query("blobs")).plan(Camera(camera.url), client.describe("blobs"))
        pool.set("door", plan._replace(stream=plan.stream._replace(keep_s=5)))
        until_online()
        first_connection = held_videos[:]
        assert len(first_connection) == 3
        if ending == "removal":
            pool.remove("door")
        elif ending == "change":
            pool.set("door", plan)
        else:
            setattr(camera, ending, True)
            until(lambda each: isinstance(each, Problem))
            setattr(camera, ending, False)
            until_online()
        wait_until(lambda: (pool.poll(), all(each() is None for each in first_connection))[1], 20)
