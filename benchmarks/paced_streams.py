"""Many live cameras on loopback, read through `Client.detect_video`, and the age of each frame's result."""

import multiprocessing
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import av
import numpy as np

from boxwright_client import Client

# Opening a hundred decoders takes seconds, so each stream's first frames are not counted.
WARM_UP_S = 10
# Real cameras' key frames do not coincide.
_SPREAD_S = 2


def measure(url: str, model: str, flv: Path, rate: int, streams: int, processes: int) -> dict[str, float]:
    """FLV, because its demuxer gives a packet as soon as it is whole. Each camera plays the file once."""
    content = flv.read_bytes()
    with av.open(str(flv)) as container:
        starts = [packet.pos or 0 for packet in container.demux(video=0) if packet.size]
    chunks = [content[start:stop] for start, stop in pairwise([0, *starts[1:], len(content)])]
    sent_at = np.full((streams, len(chunks)), np.nan)

    class Camera(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            stream = int(self.path[1:])
            times, started = sent_at[stream], time.monotonic() + _SPREAD_S * stream / streams
            if not np.isnan(times[0]):
                return self.send_error(410)
            self.send_response(200)
            self.end_headers()
            # When each was due, so that a camera that is held up counts against the result.
            times[:] = started + np.arange(len(chunks)) / rate
            with suppress(OSError):
                for due, chunk in zip(times, chunks, strict=True):
                    time.sleep(max(0, due - time.monotonic()))
                    self.wfile.write(chunk)
            return None

        def log_message(self, *_: object) -> None:
            pass

    class Cameras(ThreadingHTTPServer):
        request_queue_size = streams

    with (
        Cameras(("127.0.0.1", 0), Camera) as server,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shares = [range(first, streams, processes) for first in range(min(processes, streams))]
        watchers = [pool.submit(_watch, url, model, server.server_port, share, rate) for share in shares]
        answers = [answer for watcher in watchers for answer in watcher.result()]
        server.shutdown()
    first = WARM_UP_S * rate
    ages_ms = [1000 * (at - sent_at[stream, number]) for stream, number, at in answers if number >= first]
    return {
        "streams": streams,
        "seconds": (len(chunks) - first) / rate,
        "answered": round(len(ages_ms) / sent_at[:, first:].size, 4),
        "answered_with_warm_up": round(len(answers) / sent_at.size, 4),
        **{f"p{rank}_ms": round(float(np.percentile(ages_ms or [np.nan], rank)), 1) for rank in (50, 99)},
    }


def _watch(
    url: str, model: str, port: int, streams: Sequence[int], rate: int
) -> list[tuple[int, int, float]]:
    """The stream, number and arrival of each frame. A camera's first problem is normally its end."""
    sources = {str(stream): f"http://127.0.0.1:{port}/{stream}" for stream in streams}

    def give_up(name: str, _: Exception) -> None:
        run.remove(name)

    with Client(url) as client:
        run = client.detect_video(model, sources, track=True, on_problem=give_up)
        return [(int(frame.source), round(frame.time * rate), time.monotonic()) for frame in run]
