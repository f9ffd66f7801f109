"""Counts and health when a camera, a worker or the server goes away, with something parked in a zone."""

import json
import select
import signal
import socket
import socketserver
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from boxwright_client import Camera, CameraEvent, Client
from boxwright_client.counting import Event
from boxwright_client.transport import Query
from boxwright_client.video import worker_pool
from boxwright_client.video.camera_record import CameraRecord
from boxwright_client.video.cameras import CameraDefaults
from boxwright_client.video.news import Finished, Status
from boxwright_client.video.updates import Frame
from boxwright_client.video.worker_pool import WorkerPool, WorkerReplaced
from boxwright_tools.detecting import result_writer
from boxwright_tools.detecting.video import coordinator
from tests.clients.scenes import free_port
from tests.detecting.files import lines
from tests.detecting.test_counts import BAY, EMPTY, PARKED
from tests.detecting.test_live_sources import detecting, workers_of
from tests.detecting.test_video_files import PLACES, passing
from tests.support.waiting import wait_until
from tests.video.cameras import mjpeg_camera
from tests.video.clips import loop_clip, write_clip

WORDS = ["--sources", "s.yaml", *PLACES, "--summary", "s.json", "--events", "e.jsonl"]


@contextmanager
def parked_camera():
    """It shows its `picture`."""
    with mjpeg_camera() as camera:
        numbered, camera.picture = camera.frames, PARKED
        camera.frames = lambda: ((number, camera.picture) for number, _ in numbered())
        yield camera


@contextmanager
def forwarding(port, address):
    """Makes a running server appear at another port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(address.rsplit(":", 1)) as upstream, suppress(OSError):
                others = {self.request: upstream, upstream: self.request}
                while content := (ready := select.select(list(others), [], [])[0][0]).recv(1 << 16):
                    others[ready].sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", port), Handler) as forwarder:
        forwarder.daemon_threads = True
        threading.Thread(target=forwarder.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            forwarder.shutdown()


def events_in(folder, name):
    text = (folder / "e.jsonl").read_text() if (folder / "e.jsonl").exists() else ""
    return [each for each in lines(text.rpartition("\n")[0]) if each["source"] == name]


def summary_in(folder):
    return json.loads((folder / "s.json").read_text())


def unix_time(text):
    return datetime.fromisoformat(text).timestamp()


def test_whoever_is_inside_exits_at_their_last_sighting(server, tmp_path):
    with parked_camera() as steady, parked_camera() as emptied:
        kept = f"emptied: {emptied.url}\nstopped: {steady.url}\n"
        (tmp_path / "s.yaml").write_text(f"{kept}removed: {steady.url}")
        with detecting(server, tmp_path, *WORDS, "--processes", "1") as run:
            run.until(lambda: all(events_in(tmp_path, name) for name in ("emptied", "stopped", "removed")))
            emptied.picture, emptied_at = EMPTY, time.time()
            (tmp_path / "s.yaml").write_text(kept)
            run.until(lambda: len(events_in(tmp_path, "emptied")) == 2)
            written_at, emptied.is_off = time.time(), True
            run.until(lambda: summary_in(tmp_path)["emptied"]["state"] == "offline")
            offline = summary_in(tmp_path)["emptied"]
            assert run.end(signal.SIGTERM) == 0
    summary = summary_in(tmp_path)
    assert offline["reason"] and written_at < unix_time(offline["since"]) + 0.001 < time.time()
    assert (summary["stopped"]["state"], summary["removed"]["state"]) == ("stopped", "removed")
    for name, entry in summary.items():
        enter, leave = events_in(tmp_path, name)
        last_seen = max(frame["time"] for frame in run.frames(name) if frame["detections"])
        assert (enter["event"], leave["event"], leave["time"]) == ("enter", "exit", last_seen)
        assert entry["zones"]["bay"]["inside"] == {} and sum(entry["latency_ms"].values()) == entry["frames"]
    # It is written 5 s after it happened.
    clock = unix_time(events_in(tmp_path, "emptied")[1]["clock"])
    assert abs(clock - emptied_at) < abs(clock - written_at)


@pytest.mark.slow
def test_whoever_is_inside_exits_when_the_camera_stays_dead(server, tmp_path):
    with parked_camera() as camera:
        (tmp_path / "s.yaml").write_text(f"door: {camera.url}")
        with detecting(server, tmp_path, *WORDS) as run:
            run.more()
            camera.is_off = True
            run.until(lambda: len(events_in(tmp_path, "door")) == 2)
            run.until(lambda: summary_in(tmp_path)["door"]["zones"]["bay"]["inside"] == {})
    assert events_in(tmp_path, "door")[1]["time"] == run.frames()[-1]["time"]
    assert summary_in(tmp_path)["door"]["state"] == "offline"


def test_a_killed_worker_is_replaced_and_a_stopped_one_does_not_hold_up_the_end(server, tmp_path):
    with parked_camera() as camera:
        (tmp_path / "s.yaml").write_text(f"door: {camera.url}")
        with detecting(server, tmp_path, *WORDS, "--processes", "2") as run:
            run.until(lambda: events_in(tmp_path, "door"))
            workers_of(run)[0].kill()
            run.until(lambda: "a worker process ended with status -9" in run.said())
            run.more()
            (worker,) = workers_of(run)
            worker.suspend()
            assert run.end(signal.SIGTERM) == 0
    entry, frames = summary_in(tmp_path)["door"], run.frames()
    assert [(each["event"], each["track_id"]) for each in events_in(tmp_path, "door")] == [
        ("enter", 1),
        ("exit", 1),
    ]
    assert (entry["frames"], entry["tracks"], entry["state"]) == (len(frames), {"red": 1}, "stopped")
    assert [each["frame"] for each in frames] == sorted({each["frame"] for each in frames})
    assert not worker.is_running()


def test_a_worker_that_hangs_is_replaced_and_events_tell_the_cameras_health(server, monkeypatch):
    monkeypatch.setattr(worker_pool, "_PATIENCE_S", 2)
    connect, news = partial(Client, server.grpc_url), []

    def until(condition):
        wait_until(lambda: news.extend(pool.poll()) or any(map(condition, news)))

    with parked_camera() as camera, connect() as client:
        defaults = CameraDefaults(Query("blobs"), appearances=True)
        plan = defaults.plan(Camera(camera.url, zones={"bay": BAY}), client.describe("blobs"))
        with closing(pool := WorkerPool(client, connect, 1)):
            pool.set("door", plan)
            until(lambda each: isinstance(each, CameraEvent) and each.kind == "enter")
            psutil.Process(pool._processes[0].process.pid).suspend()
            until(lambda each: each == WorkerReplaced("stopped answering", ["door"]))
            until(lambda each: isinstance(each, Status) and each.entry["reconnects"])
            pool.remove("door")
            until(lambda each: isinstance(each, Finished))
    kinds = [each.kind for each in news if isinstance(each, CameraEvent)]
    assert kinds == ["online", "appear", "enter", "exit", "leave", "offline"]


def test_a_camera_that_kills_its_workers_is_set_apart_and_paused(server, monkeypatch):
    monkeypatch.setattr(worker_pool, "_FIRST_PAUSE_S", 1000)
    connect, news = partial(Client, server.grpc_url), []

    def crash():
        """Gives the cameras that carry on at once."""
        pool._assignments["bad"].worker.process.kill()
        news.clear()
        wait_until(lambda: news.extend(pool.poll()) or any(type(each) is WorkerReplaced for each in news))
        return next("".join(each.names) for each in news if type(each) is WorkerReplaced)

    with parked_camera() as camera, connect() as client:
        plan = CameraDefaults(Query("blobs")).plan(Camera(camera.url), client.describe("blobs"))
        with closing(pool := WorkerPool(client, connect, 1)):
            for name in ("A", "B", "bad", "C"):
                pool.set(name, plan)
            assert [crash() for _ in range(4)] == ["ABbadC", "ABbadC", "Abad", ""]
            (offline,) = [each for each in news if isinstance(each, CameraEvent) and each.source == "bad"]
            assert offline.kind == "offline" and "keeps dying" in offline.reason
            pool.poll()
            assert [name for name in ("A", "B", "bad", "C") if not pool._assignments[name].worker] == ["bad"]
            pool._assignments["bad"].started_at -= 1000
            pool.poll()
            assert crash() == "" and len(pool._processes) == 2
            pool.remove("bad")
            assert Finished("bad", was_stopped=True) in pool.poll()
            for worker in pool._processes:  # which spares them the rest of their start
                worker.process.kill()


@pytest.mark.slow
def test_a_file_whose_worker_is_killed_gives_each_frame_and_event_once(server, tmp_path):
    loop_clip(write_clip(tmp_path / "short.mp4", passing()), tmp_path / "a.mp4", 12)
    (tmp_path / "s.yaml").write_text("a: a.mp4")
    with detecting(server, tmp_path, *WORDS, "--processes", "2") as run:
        run.until(lambda: events_in(tmp_path, "a"))
        workers_of(run)[0].kill()
        assert run.process.wait(60) == 0 and "a worker process ended" in run.said()
    assert [each["frame"] for each in run.frames()] == list(range(300))
    forward = [each["frame"] for each in events_in(tmp_path, "a") if each.get("direction") == "forward"]
    assert len(set(forward)) == len(forward) >= 12
    assert sum(summary_in(tmp_path)["a"]["lines"]["gate"]["forward"].values()) == len(forward)


def test_a_sources_file_waits_for_the_server(server, tmp_path):
    write_clip(tmp_path / "a.mp4", 3)
    (tmp_path / "s.yaml").write_text("a: a.mp4")
    port = free_port()
    with detecting(SimpleNamespace(grpc_url=f"127.0.0.1:{port}"), tmp_path, "--sources", "s.yaml") as run:
        run.until(lambda: "waiting for it" in run.said())
        with forwarding(port, server.grpc_url):
            assert run.process.wait(60) == 0
    assert len(run.frames()) == 3


def test_an_events_clock_is_when_it_happened_even_if_its_frame_came_late():
    record, nothing = CameraRecord("door", is_camera=True), SimpleNamespace(capped=False)
    record.note_health("online")
    # It stalls from 13 s to 20 s, and then catches up.
    for index in range(180):
        seconds = index / 10
        clock = 1000 + (20 if seconds > 13 else seconds)
        record.note_frame(Frame(None, index, seconds, clock, nothing, None), clock)
    event = record.object_event(Event("exit", "bay", 1, "red", 17.0, 4.4, (0, 0, 9, 9), 0.9))
    assert event.to_dict()["clock"] == "1970-01-01T00:16:57.000+00:00"


def test_a_run_that_cannot_keep_up_says_once_what_limits_it(boxwright, tmp_path, monkeypatch):
    """A slow stdout stands in for busy cores."""
    looks, look = [], coordinator.VideoCoordinator._warn_of_overload

    def look_and_stop_later(self):
        look(self)
        looks.append(self._entries_before is None)
        if sum(looks) == 3:
            signal.raise_signal(signal.SIGTERM)  # a background job ignores SIGINT

    monkeypatch.setattr(coordinator, "_OVERLOAD_S", 0.3)
    monkeypatch.setattr(coordinator.VideoCoordinator, "_warn_of_overload", look_and_stop_later)
    monkeypatch.setattr(result_writer, "write_stdout", lambda text: time.sleep(0.1 * text.count("\n")))
    with mjpeg_camera() as camera:
        result = boxwright("detect", "blobs", camera.url, "--summary", "s.json")
    (entry,) = summary_in(tmp_path).values()
    assert result.returncode == 0 and entry["dropped"] and entry["limited_by"] == "cores"
    assert result.stderr.count("are being dropped, because the CPU cores") == 1
    assert "dropped; limited by the cores" in result.stderr
