"""What surrounds `watch` in a camera case: a broker, a subscriber, a viewer, and zones that alert."""

import json
import math
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import urllib3

from benchmarks.camera_rig import CameraRig
from benchmarks.footage import RATE, looped
from benchmarks.summaries import Recorder, Summary
from boxwright_client import BoxwrightError, Client
from boxwright_client.counting import Zone
from boxwright_client.video.cameras import Camera
from boxwright_client.video.news import CameraEvent
from boxwright_tools.server.supervisor import free_ports

# A second, of all cameras together. Only crowds get snapshots and clips.
_ALERT_RATES = {"linger": 10, "crowd": 1.2}
_ALERT_SETTINGS: dict[str, dict[str, Any]] = {"linger": {"linger_seconds": 0.5}, "crowd": {"crowd": 0}}
_CELLS = {"linger": 3, "crowd": 12}  # across and down


class WatchClient:
    """Calls a `watch` that keeps its state in `folder`, and may still be starting."""

    def __init__(self, folder: Path) -> None:
        (self._port,), self.state = free_ports(1), folder / "state"
        self.flags = [f"--state={self.state}", f"--port={self._port}"]

    def get(self, path: str, is_stream: bool = False) -> urllib3.BaseHTTPResponse:
        headers = {"Authorization": f"Bearer {(self.state / 'api-key').read_text().strip()}"}
        url = f"http://127.0.0.1:{self._port}{path}"
        reply = urllib3.request(
            "GET", url, headers=headers, preload_content=not is_stream, retries=False, timeout=20
        )
        if reply.status != 200:
            raise BoxwrightError(f"watch answered {path} with {reply.status}")
        return reply


class WatchRecorder(Recorder):
    """Its summaries come from GET /cameras each second, as the page's do."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        super().__init__(folder)
        shutil.rmtree(scratch / "state", ignore_errors=True)
        self.client, (self._broker_port,) = WatchClient(scratch), free_ports(1)
        self._messages: list[tuple[float, Any]] = []  # with when each came
        self._live_frames: list[float] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> "WatchRecorder":
        # Here, so that the other camera cases run without the `watch` extra.
        from paho.mqtt.client import Client as MqttClient
        from paho.mqtt.enums import CallbackAPIVersion

        self._cleanup.enter_context(_broker(self._folder, self._broker_port))
        subscriber = MqttClient(CallbackAPIVersion.VERSION2)
        subscriber.on_message = lambda _client, _data, message: self._messages.append((time.time(), message))
        subscriber.connect("127.0.0.1", self._broker_port)
        subscriber.subscribe("boxwright/events", 1)
        subscriber.loop_start()
        self._cleanup.callback(subscriber.disconnect)
        threading.Thread(target=self._view, daemon=True).start()
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._cleanup.close()

    def settings(self, model: str, cameras: Mapping[str, Any]) -> dict[str, Any]:
        broker = {"mqtt": f"mqtt://127.0.0.1:{self._broker_port}", "home_assistant": True}
        return {"model": model, "snapshots": ["crowd"], "notify": {"home": broker}, "cameras": cameras}

    def crossing_ages(self, start: float, end: float, rig: CameraRig) -> dict[str, Any]:
        """`alert_ms` is from when the frame was due at its camera until the subscriber has the message."""
        events = [(seen, json.loads(each.payload)) for seen, each in self._messages if start <= seen <= end]
        snapshots = self.client.state.glob("media/*/*.jpg")
        ages_ms = [
            1000 * rig.age_s(int(event["source"]), event["time"], seen)
            for seen, event in events
            if event["event"] in _ALERT_RATES
        ]
        counts = {
            "events": len(events),
            "alerts": len(ages_ms),
            "snapshots": sum(start <= each.stat().st_mtime <= end for each in snapshots),
            "live_frames": sum(start <= seen <= end for seen in self._live_frames),
        }
        ranks = (50, 99, 100) if ages_ms else ()
        return {
            **{f"{name}_a_second": round(count / (end - start), 1) for name, count in counts.items()},
            **{f"alert_p{rank}_ms": round(float(np.percentile(ages_ms, rank))) for rank in ranks},
            "clips": len(list(self.client.state.glob("media/*/*.mp4"))),
            "problems": self.client.get("/status").json()["problems"],
        }

    def _record(self) -> None:
        while not self._stopped.wait(1):
            with suppress(FileNotFoundError, urllib3.exceptions.HTTPError):
                cameras = self.client.get("/cameras").json()["cameras"]
                self.summaries.append(
                    Summary(time.time(), {each["name"]: each["health"] for each in cameras})
                )

    def _view(self) -> None:
        while not self._stopped.wait(1):
            with suppress(FileNotFoundError, urllib3.exceptions.HTTPError):
                for chunk in self.client.get("/cameras/0/live", is_stream=True).stream(None):
                    self._live_frames += [time.time()] * chunk.startswith(b"--frame")


def alert_zones(
    client: Client, model: str, clip: Path, clip_frames: int, height: int, cameras: int, scratch: Path
) -> list[dict[str, Any]]:
    """Each camera's. It plays the clip twice through grids of zones, and picks those that give few alerts."""
    zones = {}
    for kind, cells in _CELLS.items():
        across, down = height * 16 // 9 // cells, height // cells
        for x, y in product(range(0, cells * across, across), range(0, cells * down, down)):
            points = [x, y, x + across, y, x + across, y + down, x, y + down]
            zones[f"{kind}-{x}-{y}"] = points, _ALERT_SETTINGS[kind]
    (video,) = looped(clip, scratch / "twice.mp4", 2 * clip_frames)
    events: list[CameraEvent] = []
    camera = Camera(video, zones={name: Zone(points, **rest) for name, (points, rest) in zones.items()})
    for _ in client.detect_video(model, camera, on_event=events.append):
        pass
    chosen: list[dict[str, Any]] = [{} for _ in range(cameras)]
    for kind, rate in _ALERT_RATES.items():
        alerts = Counter(each.zone for each in events if each.kind == kind and each.frame >= clip_frames)
        if not alerts:
            raise BoxwrightError(f"no zone gives a {kind} alert in this clip")
        wanted = rate * clip_frames / RATE  # in one playing
        ranked = alerts.most_common()
        name, count = next((each for each in ranked[::-1] if each[1] * cameras >= wanted), ranked[0])
        points, rest = zones[str(name)]
        needed = min(cameras, math.ceil(wanted / count))
        # They are spread over the workers, and over the rig's publishers.
        for number in range(needed):
            chosen[number * cameras // needed][kind] = {"points": points, **rest}
    return chosen


@contextmanager
def _broker(folder: Path, port: int) -> Iterator[None]:
    if not (program := shutil.which("mosquitto")):
        raise BoxwrightError("a watch case needs mosquitto on PATH")
    settings = [f"listener {port} 127.0.0.1", "allow_anonymous true", "set_tcp_nodelay true"]
    (config := folder / "mosquitto.conf").write_text("\n".join(settings) + "\n")
    with (
        (folder / "mosquitto.log").open("w") as log,
        subprocess.Popen([program, "-c", config], stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield
        finally:
            process.kill()
