"""RTSP cameras on loopback: mediamtx, and publishers that each play a clip in a loop, in real time."""

import gc
import math
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import av
import numpy as np
import yaml

from benchmarks.footage import GROUP_FRAMES, RATE, replay
from boxwright_client.errors import BoxwrightError
from boxwright_tools.server.supervisor import free_ports

_MOST_PUBLISHERS = 20  # cameras beyond these share their streams
_GROUP_S = GROUP_FRAMES / RATE
_TIMEOUT_S = 20
_USER, _PASSWORD = "viewer", "benchmark"


class CameraRig:
    """The publishers' key frames are spread evenly, and so are their other frames. Times are Unix times."""

    def __init__(self, clip: Path, cameras: int, folder: Path) -> None:
        self._clip, self._folder = clip, folder
        self._publishers = min(cameras, _MOST_PUBLISHERS)
        (self._port,) = free_ports(1)
        self._epoch = time.time() - 2 * _GROUP_S
        self._stopped = threading.Event()
        self._playing = threading.Semaphore(0)
        self._threads: list[Future[None]] = []
        self._cleanup = ExitStack()
        self._delays: list[tuple[float, float]] = []  # when each frame was due, and how late it was sent

    def __enter__(self) -> "CameraRig":
        with ExitStack() as stack:
            stack.enter_context(self._relay())
            pool = stack.enter_context(ThreadPoolExecutor(self._publishers))
            stack.callback(self._stopped.set)
            self._threads = [pool.submit(self._publish, number) for number in range(self._publishers)]
            if not all(self._playing.acquire(timeout=_TIMEOUT_S) for _ in self._threads):
                self.check()
                raise BoxwrightError("the cameras did not start")
            self._cleanup = stack.pop_all()
        gc.freeze()  # a full collection would hold up every publisher
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raises what has stopped a publisher."""
        for thread in self._threads:
            if thread.done():
                thread.result()

    def lateness(self, start: float, end: float) -> dict[str, int]:
        """Of the frames that were due between these times. It is part of every age."""
        delays_ms = [1000 * delay_s for due, delay_s in self._delays if start <= due <= end]
        return {f"publishers_late_p{rank}_ms": round(np.percentile(delays_ms, rank)) for rank in (99, 100)}

    def url_of(self, camera: int) -> str:
        return f"rtsp://{_USER}:{_PASSWORD}@127.0.0.1:{self._port}/{camera % self._publishers}"

    def age_s(self, camera: int, frame_time_s: float, now: float) -> float:
        """Of a frame, from its time since any key frame. So ages beyond one group of pictures wrap round."""
        slack_s = 2 / RATE  # for a reader that had to guess its first frame's time
        return (now - self._origin(camera % self._publishers) - frame_time_s + slack_s) % _GROUP_S - slack_s

    def _origin(self, publisher: int) -> float:
        """When its frame 0, a key frame, was due."""
        return self._epoch + (_GROUP_S + 1 / RATE) * publisher / self._publishers

    def _publish(self, publisher: int) -> None:
        address, options = f"rtsp://127.0.0.1:{self._port}/{publisher}", {"rtsp_transport": "tcp"}
        with av.open(address, "w", "rtsp", options | {"timeout": str(_TIMEOUT_S * 10**6)}) as target:
            replay(self._clip, target, self._frames_when_due(publisher))

    def _frames_when_due(self, publisher: int) -> Iterator[int]:
        # Each shows another part of the clip.
        origin = self._origin(publisher) - publisher * _GROUP_S
        self._playing.release()
        for number in count(math.ceil((time.time() - origin) * RATE)):
            due = origin + number / RATE
            if self._stopped.wait(due - time.time()):
                return
            yield number
            self._delays.append((due, time.time() - due))

    @contextmanager
    def _relay(self) -> Iterator[None]:
        if not (program := shutil.which("mediamtx")):
            raise BoxwrightError("cameras needs mediamtx on PATH")
        settings = {
            **dict.fromkeys(("hls", "rtmp", "srt", "webrtc"), False),
            "logLevel": "warn",
            "rtspAddress": f"127.0.0.1:{self._port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": _USER, "pass": _PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        (path := self._folder / "mediamtx.yml").write_text(yaml.safe_dump(settings))
        with (
            (self._folder / "mediamtx.log").open("w") as log,
            subprocess.Popen([program, path], stdout=log, cwd=self._folder) as process,
        ):
            try:
                self._wait_until_listening()
                yield
            finally:
                process.kill()

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.02)
        raise BoxwrightError(f"mediamtx did not start: {(self._folder / 'mediamtx.log').read_text()}")
