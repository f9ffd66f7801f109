"""What `detect` spends on a 1080p frame once it has its detections, and whether its memory grows. No server.

python benchmarks/after_detection.py --images DIR
"""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import footage
import numpy as np
import psutil
import typer
from numpy.typing import NDArray

from boxwright_client import Detections
from boxwright_client.contract import Parameters
from boxwright_client.counting import Line, Zone
from boxwright_client.tracking import TrackingThresholds
from boxwright_client.video.frames import SourceStatistics, VideoFrame
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.job import Job
from boxwright_tools.detecting.records import Wording
from boxwright_tools.detecting.video.cameras import Camera
from boxwright_tools.detecting.video.following import Following

RATE = 30
LABELS = ("person", "car")
PLACES = {"gate": Line([960, 0, 960, 1080])}, {"bay": Zone([300, 300, 900, 300, 900, 900, 300, 900])}
_PHOTOS = 12
_SAMPLES = 5


def passers_by(objects: int) -> Iterator[Detections]:
    """Each leaves on the right, and a new one comes on the left. As many again are below the threshold."""
    random, count = np.random.default_rng(0), 2 * objects
    places, speeds = random.uniform(0, (1800, 880), (count, 2)), random.uniform(3, 9, count)
    scores, classes = np.linspace(0.9, 0.3, count, dtype=np.float32), np.arange(count, dtype=np.int32) % 2
    scores[objects:] = 0.15
    while True:
        places[:, 0] = (places[:, 0] + speeds) % 1800
        boxes = np.hstack([places, np.add(places, (90, 190))]) + random.normal(0, 2, (count, 4))
        yield Detections(
            boxes.astype(np.float32), scores, classes, [LABELS[n] for n in classes], (1080, 1920)
        )


def measure(
    frames: int,
    objects: int,
    counts: bool,
    target: Path | None = None,
    pictures: Iterator[NDArray[np.uint8]] | None = None,
) -> dict[str, object]:
    job = Job("", Parameters(), False, True, None, Wording(prints_json=True), target is not None, None)
    camera = Camera(Source("video", "", "clip"), *(PLACES if counts else ({}, {})))
    following = Following(
        camera, job, TrackingThresholds(0.25, None, LABELS), SourceStatistics(frame_rate=RATE)
    )
    following.target, own_s, rss_mb = target, 0.0, []
    started, others_s = time.perf_counter(), time.thread_time() - time.process_time()
    for index, found in enumerate(itertools.islice(passers_by(objects), frames)):
        frame = VideoFrame("clip", index, index / RATE, found, next(pictures) if pictures else None)
        own_s -= time.thread_time()
        following.take(frame)
        following.new_text()
        own_s += time.thread_time()
        if (index + 1) % (frames // _SAMPLES) == 0:
            rss_mb.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    following.finish()
    others_s += time.process_time() - time.thread_time()
    return {
        "fps": round(frames / (time.perf_counter() - started), 1),
        "own_thread_cpu_ms": round(1e3 * own_s / frames, 2),
        "other_threads_cpu_ms": round(1e3 * max(0, others_s) / frames, 2),
        "tracks": sum(following.entry()["tracks"].values()),
        "rss_mb": rss_mb,
    }


def main(
    images: Annotated[Path, typer.Option(help="Photographs to make the video from.")],
    objects: int = 10,
    frames: Annotated[int, typer.Option(min=50, help="To track and count.")] = 100_000,
    drawn_frames: Annotated[int, typer.Option(min=_SAMPLES)] = 120,
) -> None:
    report = {"track": measure(frames // 10, objects, False), "count": measure(frames, objects, True)}
    clip = [pixels.copy() for pixels in footage.panning(list_images(images)[:_PHOTOS], drawn_frames)]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("drawn.mp4", "drawn.webm"):
            report[name] = measure(len(clip), objects, True, Path(folder, name), map(np.copy, clip))
    for name, figures in report.items():
        print(name, json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
