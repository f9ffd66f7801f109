"""What a worker keeps of its cameras' past connections."""

import gc
import weakref
from contextlib import closing

import pytest

from boxwright_client import Camera, Client
from boxwright_client.transport import Query
from boxwright_client.video import multiplexer
from boxwright_client.video.cameras import CameraDefaults
from boxwright_client.video.news import Problem, Status
from boxwright_client.video.packets import RecentPackets
from boxwright_client.video.worker_pool import WorkerPool
from tests.support.waiting import wait_until
from tests.video.cameras import mjpeg_camera


@pytest.fixture
def held_videos(monkeypatch):
    """A weak reference to each connection's video. Python does not collect by itself, as in a steady run."""
    references = []

    def noted(*arguments):
        references.append(weakref.ref(video := RecentPackets(*arguments)))
        return video

    monkeypatch.setattr(multiplexer, "RecentPackets", noted)
    gc.disable()
    yield references
    gc.enable()


@pytest.mark.parametrize("ending", ["removal", "change", "outages"])
def test_the_video_of_a_past_connection_is_freed(ending, held_videos, clients_server):
    def until(condition):
        wait_until(lambda: any(map(condition, pool.poll())), 20)

    def until_online():
        until(lambda each: isinstance(each, Status) and each.entry["state"] == "online")

    with (
        mjpeg_camera() as camera,
        Client(clients_server.grpc_url) as client,
        closing(pool := WorkerPool(client, None, 0)),
    ):
        plan = CameraDefaults(Query("blobs")).plan(Camera(camera.url), client.describe("blobs"))
        pool.set("door", plan._replace(stream=plan.stream._replace(keep_s=5)))
        until_online()
        if ending == "removal":
            pool.remove("door")
        elif ending == "change":
            pool.set("door", plan)
        else:
            for _ in range(2):  # the last error is kept, and with it the connection that it ended
                camera.is_off = True
                until(lambda each: isinstance(each, Problem))
                camera.is_off = False
                until_online()
        wait_until(lambda: (pool.poll(), held_videos[0]() is None)[1], 20)
