"""A shop from nothing to its first alert, against real Triton, mediamtx and mosquitto."""

import base64
import io
import json
import stat

import av
import numpy as np
import pytest
import urllib3
from PIL import Image

from tests.cameras.shop import (
    AT_THE_TILL,
    BROKER_PASSWORD,
    BROKER_USER,
    OUTSIDE,
    PLACES,
    RED,
    Broker,
    Visitor,
    Watching,
    webhook,
)
from tests.support.certificates import self_signed
from tests.support.graphs import blob_picture
from tests.support.waiting import wait_until
from tests.video.cameras import PASSWORD
from tests.video.clips import add_encoder

FILE = """\
# The shop
model: blobs
notify:
  home: {{mqtt: "mqtts://{user}:${{MQTT_PASSWORD}}@127.0.0.1:{port}", ca: broker.pem, home_assistant: true}}
  ops: {{webhook: "{hook}", events: [cross, linger]}}  # the pager
  asleep: {{webhook: "{slow}"}}
"""


def red_middle(pixels):
    red, green, _ = np.asarray(pixels, int).transpose(2, 0, 1)
    return np.median(np.nonzero((red > 180) & (green < 70))[1])


def pictured(jpeg):
    return Image.open(io.BytesIO(jpeg))


def test_a_visitor_crosses_and_lingers_and_everyone_hears(tmp_path, clients_server, camera, boxwright):
    watch = Watching(tmp_path, clients_server.grpc_url, MQTT_PASSWORD=BROKER_PASSWORD)
    with Broker(tmp_path, self_signed(tmp_path, "broker")) as broker, webhook() as hook, webhook() as slow:
        address = hook.url.replace("://", "://ops:h%40sh@")
        text = FILE.format(user=BROKER_USER, port=broker.tls_port, hook=address, slow=slow.url)
        watch.file.write_text(text)
        slow.awake.clear()
        with watch:
            stream = watch.call("GET", "/events/stream?event=linger", preload_content=False)
            watch.put("till", {"url": camera.url, **PLACES})
            wait_until(lambda: watch.events("event=appear"))
            camera.scene.goal = AT_THE_TILL
            wait_until(lambda: len(hook.events) == 2)
            cross, linger = hook.events
            assert (cross["event"], cross["line"], cross["direction"]) == ("cross", "door", "forward")
            assert (linger["event"], linger["zone"], linger["label"]) == ("linger", "queue", "red")
            assert hook.logins == {"Basic " + base64.b64encode(b"ops:h@sh").decode()}
            streamed = next(line for line in io.TextIOWrapper(stream) if line.startswith("data: "))
            assert json.loads(streamed[6:]) == linger

            check_pictures(watch, linger)
            check_clip(watch.get(linger["clip"]))
            wait_until(lambda: linger in broker.events())
            stored = broker.events()
            assert [each["event"] for each in stored] == ["online", "appear", "cross", "enter", "linger"]
            assert watch.events() == sorted(stored, key=lambda each: each["clock"])
            check_topics(broker, watch.get(linger["snapshot"]))
            assert not slow.events
            slow.awake.set()
            wait_until(lambda: [*{each["id"]: each for each in slow.events}.values()] == stored)

            counted = json.loads(boxwright("counts", "--state", watch.state, "--json").out)
            found = {
                (row["place"], row["direction"], row["label"], row["count"])
                for row in counted
                if row["count"]
            }
            assert found == {("door", "forward", "red", 1), ("queue", "enter", "red", 1)}
            assert sum(row["count"] for row in watch.get("/counts?by=day")) == 2
            assert 3 < sum(row["watched_seconds"] for row in counted if row["place"] == "queue") < 300
            assert b'counted_total{camera="till",direction="forward",place="door"} 1.0' in watch.get(
                "/metrics"
            )
            check_privacy(watch)
            assert watch.file.read_text().startswith(text)

            # The visitor stays at the till through a crash, and is the same visitor afterwards.
            watch.kill()
            wait_until(lambda: broker.latest("boxwright/available") == b"offline")
            watch.start()
            watch.wait_until_online("till")
            camera.scene.goal = OUTSIDE
            wait_until(lambda: hook.events[-1].get("direction") == "backward")
            assert hook.events[-1]["track_id"] == cross["track_id"]
            counts = {"door": {"forward": 1, "backward": 1}, "queue": {"inside": 0, "entered": 1}}
            assert watch.get("/cameras/till")["counts"] == counts
            assert [each["event"] for each in watch.events()[5:]] == ["offline", "online", "exit", "cross"]

            assert watch.call("DELETE", "/cameras/till").status == 204
            wait_until(lambda: broker.retained() == {"boxwright/available": b"online"})
        assert broker.retained() == {"boxwright/available": b"offline"}
    assert json.loads(boxwright("counts", "--state", watch.state, "--json", "--by", "day").out)


@pytest.mark.slow
def test_a_crowd_is_all_marked_and_a_recording_is_counted_once(tmp_path, clients_server, camera):
    camera.scene = lambda _: [((10, 30, 40, 70), RED), ((80, 30, 110, 70), (20, 20, 230))]
    with av.open(str(tmp_path / "walk.mp4"), "w") as container:
        stream, visitor = add_encoder(container, (96, 128)), Visitor()
        visitor.goal = AT_THE_TILL
        for number in range(50):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(blob_picture(96, 128, *visitor(number)), "rgb24"))
            )
        container.mux(stream.encode(None))
    hall = {"url": camera.url, "zones": {"all": {"points": [0, 0, 128, 0, 128, 96, 0, 96], "crowd": 1}}}
    watch = Watching(tmp_path, clients_server.grpc_url)
    watch.file.write_text(
        json.dumps({"model": "blobs", "cameras": {"hall": hall, "walk": {"url": "walk.mp4", **PLACES}}})
    )
    for _ in range(2):
        with watch:
            watch.wait_until_online("hall")
            wait_until(lambda: watch.get("/cameras/walk")["health"]["state"] == "ended")
            assert watch.get("/cameras/walk")["counts"]["door"] == {"forward": 1, "backward": 0}
            wait_until(lambda: watch.events("event=crowd"))
            marked = np.asarray(pictured(watch.get(watch.events("event=crowd")[0]["snapshot"])), int)
            plain = np.asarray(pictured(watch.get("/cameras/hall/latest.jpg")), int)
            changed = np.abs(marked - plain).max(axis=2) > 60
            assert changed[66:73, 15:35].sum() >= 15 and changed[66:73, 85:105].sum() >= 15


def test_a_camera_whose_answers_are_capped_says_so(tmp_path, clients_server, camera):
    camera.scene = lambda _: [((10, 30, 40, 70), RED), ((80, 30, 110, 70), (20, 20, 230))]
    cameras = {"hall": {"url": camera.url, "max_detections": 1}, "yard": {"url": camera.url}}
    watch = Watching(tmp_path, clients_server.grpc_url)
    watch.file.write_text(json.dumps({"model": "blobs", "cameras": cameras}))
    with watch:
        wait_until(lambda: watch.get("/cameras/yard")["health"]["frames"])
        wait_until(lambda: "capped" in str(watch.get("/status")["problems"]))
        assert watch.get("/status")["problems"] == ["hall: answers are capped, so objects may go uncounted"]
        assert watch.get("/cameras/hall")["health"]["capped_frames"] > 0
        metrics = watch.get("/metrics")
        assert b'capped_frames_total{camera="yard"} 0.0' in metrics
        assert b'capped_frames_total{camera="hall"} 0.0' not in metrics


def check_pictures(watch, linger):
    x1, _, x2, _ = linger["box"]
    assert abs(red_middle(pictured(watch.get(linger["snapshot"]))) - (x1 + x2) / 2) < 4
    assert abs(red_middle(pictured(watch.get("/cameras/till/latest.jpg"))) - AT_THE_TILL) < 2
    assert pictured(watch.get("/cameras/till/latest.jpg?width=64&quick=true")).size == (64, 48)
    live = watch.call("GET", "/cameras/till/live", preload_content=False)
    with av.open(io.BufferedReader(live), format="mpjpeg", options={"probesize": "32"}) as container:
        for _, frame in zip(range(3), container.decode(video=0), strict=False):
            assert abs(red_middle(frame.to_ndarray(format="rgb24")) - AT_THE_TILL) < 4
    live.close()


def check_clip(clip):
    with av.open(io.BytesIO(clip)) as container:
        frames = [
            (each.time, red_middle(each.to_ndarray(format="rgb24"))) for each in container.decode(video=0)
        ]
    times, places = zip(*frames, strict=True)
    assert list(times) == sorted(times)
    assert 7 < times[-1] - times[0] < 11
    assert abs(places[0] - OUTSIDE) < 3 and abs(places[-1] - AT_THE_TILL) < 3


def check_topics(broker, snapshot):
    wait_until(lambda: broker.latest("boxwright/till/snapshot") == snapshot)
    retained = broker.retained()
    assert retained["boxwright/available"] == retained["boxwright/till/status"] == b"online"
    assert json.loads(retained["boxwright/till/door/state"]) == {"forward": 1, "backward": 0}
    assert json.loads(retained["boxwright/till/queue/state"]) == {"inside": 1, "entered": 1}
    assert json.loads(broker.latest("boxwright/till/alert"))["event_type"] == "linger"
    entities = [
        json.loads(payload) for topic, payload in retained.items() if topic.startswith("homeassistant/")
    ]
    assert len({each["unique_id"] for each in entities}) == 7
    assert all(broker.latest(each.get("state_topic") or each["image_topic"]) for each in entities)


def check_privacy(watch):
    for path in ("/cameras", "/events", "/counts", "/metrics", "/status", "/cameras/till/live", "/models"):
        assert urllib3.request("GET", watch.url + path).status == 401
    assert urllib3.request("GET", watch.url + "/ready").json() == {"ready": True}
    shown = str([watch.get(path) for path in ("/cameras", "/events", "/metrics", "/status", "/openapi.json")])
    assert not any(secret in shown + watch.log for secret in (PASSWORD, "br0ker", "h%40sh"))
    for path in (watch.state, *watch.state.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path
    assert not watch.file.stat().st_mode & stat.S_IROTH
