"""A restart with other code, which cannot use the last run's pickles."""

import json
import pickle
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from boxwright_client.counting import Zone
from boxwright_client.video.camera_record import CameraRecord
from boxwright_tools.cameras.checkpoints import checkpoint_of, resumed
from boxwright_tools.cameras.history import Checkpoint
from tests.cameras.shop import AT_THE_TILL, OUTSIDE, PLACES, Visitor, Watching
from tests.clients import test_monitor
from tests.clients.scenes import objects
from tests.clients.test_monitor import PARKED, brief, monitor_of, play
from tests.support.graphs import blob_picture
from tests.support.waiting import wait_until
from tests.video.clips import write_clip

BAY = Zone(test_monitor.PLACES.zones["bay"].coordinates, linger_seconds=2, crowd=0)
ALERTING = replace(test_monitor.PLACES, zones={"bay": BAY})
# Every later release must read this, so never edit it.
FROZEN_HANDOVER = b"""{"type": "live", "source": "camera",
"last_frame": {"number": 29, "time": 2.9, "clock": 1000.0, "seen_at": 1000.1},
"objects": [
  {"frame_rate": 10, "last_id": 7, "time": 2.9, "image_size": [1080, 1920], "ids": [7], "class_ids": [0],
   "boxes": [[880, 460, 920, 540]], "velocities": [[0, 0]], "still_s": [2.7], "unseen_s": [0]},
  {"time": 2.9, "size": [1920, 1080], "first_size": [1920, 1080], "crowded_at": {"bay": 2.9}, "objects": [
    {"box": [880, 460, 920, 540], "score": 0.9, "is_part": false, "votes": [[7, "c0", 27]], "first_time": 0,
     "last_time": 2.9, "still_s": 2.9, "unseen_s": 0,
     "visits": {"bay": {"since": 0, "track_id": 7, "label": "c0", "has_lingered": true}}}]}]}"""


def walking(numbers):
    return [objects([[900, 500], [400 + 5 * number, 100]], classes=[0, 1]) for number in numbers]


HALF_SIZE = replace(PARKED, boxes=PARKED.boxes / 2, image_size=(540, 960))
# The frames before the restart, the seconds that it takes, the frames after it, and what they then give.
STORIES = {
    "stays": ([PARKED] * 30, 20, [PARKED] * 30, []),
    "stays until it lingers": ([PARKED] * 10, 3, [PARKED] * 30, ["linger"]),
    "stays in a smaller picture": ([PARKED] * 30, 8, [HALF_SIZE] * 30, []),
    "stays behind a bus": ([PARKED] * 400 + [objects([])] * 30, 8, [objects([])] * 90 + [PARKED], []),
    "has gone": ([PARKED] * 30, 8, [objects([])] * 60, ["exit", "leave"]),
    "is back too late": ([PARKED] * 30, 31, [PARKED], ["exit", "leave", "appear", "enter", "crowd"]),
    "another is elsewhere": ([PARKED] * 30, 8, [objects([700, 900])], ["appear", "enter"]),
    "walks over the line meanwhile": (walking(range(15)), 2, walking(range(35, 38)), ["forward", "linger"]),
    "nobody was there": ([objects([])], 8, [PARKED], ["appear", "enter", "crowd"]),
}


@pytest.mark.parametrize(("before", "away_s", "after", "kinds"), STORIES.values(), ids=STORIES)
def test_an_upgrade_gives_the_events_that_a_restart_does(before, away_s, after, kinds):
    play(monitor := monitor_of("a", places=ALERTING, appearances=True), before)
    pickled = map(pickle.dumps, (CameraRecord("a", is_camera=True), monitor.state("a")))
    checkpoint = checkpoint_of("camera", *pickled)

    def events_from(given):
        state = resumed("a", "camera", given).objects
        successor = monitor_of("a", places=ALERTING, appearances=True, state=state)
        return play(successor, after, len(before) / 10 + away_s)

    events = events_from(checkpoint._replace(code_version="older", objects=b"unreadable"))
    assert [each.kind for each in events] == kinds
    assert events == events_from(checkpoint)


def test_the_first_releases_handover_is_read_but_only_for_its_own_source():
    checkpoint = Checkpoint("older", FROZEN_HANDOVER, b"")
    record, state = resumed("a", "camera", checkpoint)
    successor = monitor_of("a", places=ALERTING, state=state)
    assert not play(successor, [PARKED] * 11, 10)
    (left,) = successor.end("a")
    assert (brief([left]), left.seconds) == ([("exit", 7, 11)], 11)
    assert record.object_event(left).clock == pytest.approx(1008.1)
    assert resumed("a", "another camera", checkpoint).objects is None
    recording = b"""{"type": "recording", "source": "a.mp4", "has_ended": false, "told_frames": 9,
    "told_events": 2}"""
    assert resumed("a", "a.mp4", Checkpoint("older", recording, b"")).record.told_events == 2


def test_neither_a_visitor_nor_a_recording_is_counted_again(tmp_path, clients_server, camera):
    visitor = Visitor()
    visitor.goal = camera.scene.goal = camera.scene.x = AT_THE_TILL
    write_clip(tmp_path / "walk.mp4", [blob_picture(96, 128, *visitor(number)) for number in range(50)])
    cameras = {"till": {"url": camera.url, **PLACES}, "walk": {"url": "walk.mp4", **PLACES}}
    watch = Watching(tmp_path, clients_server.grpc_url)
    watch.file.write_text(json.dumps({"model": "blobs", "cameras": cameras}))

    def wait_for_the_recording():
        wait_until(lambda: watch.get("/cameras/walk")["health"]["state"] == "ended")

    with watch:
        wait_for_the_recording()
        wait_until(lambda: watch.events("camera=till&event=linger"))
    with closing(sqlite3.connect(watch.state / "history.sqlite")) as database, database:
        database.execute("UPDATE checkpoints SET fingerprint = 'older', objects = x'00'")
    with watch:
        wait_for_the_recording()
        watch.wait_until_online("till")
        camera.scene.goal = OUTSIDE
        wait_until(lambda: watch.events("camera=till&event=cross"))
        events = [each for each in watch.events("camera=till") if "track_id" in each]
        assert [each["event"] for each in events] == ["appear", "enter", "linger", "exit", "cross"]
        assert len({each["track_id"] for each in events}) == 1
        assert watch.get("/cameras/till")["counts"]["queue"] == {"inside": 0, "entered": 1}
        assert watch.get("/cameras/walk")["counts"]["door"] == {"forward": 1, "backward": 0}
