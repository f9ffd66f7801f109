"""How fast one process feeds a running server through `Client.detect_many`, and whether its memory grows.

python benchmarks/detect_many.py yolo --images DIR --count 50000
"""

import itertools
import json
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from boxwright_client import Client
from boxwright_client.streaming import DEFAULT_IN_FLIGHT
from boxwright_tools.datasets.image_files import list_images

SAMPLES = 10


def main(
    name: str,
    images: Annotated[Path, typer.Option(help="Its files are read from disk in a cycle.")],
    count: Annotated[int, typer.Option(min=SAMPLES)] = 50_000,
    url: str = "localhost:8001",
    max_in_flight: int = DEFAULT_IN_FLIGHT,
) -> None:
    paths, process = list_images(images), psutil.Process()
    marks = {count * step // SAMPLES for step in range(1, SAMPLES + 1)}
    samples, detections = [], 0
    with Client(url) as client:
        client.detect(name, paths[0])
        pictures = itertools.islice(itertools.cycle(paths), count)
        started, cpu_started = time.perf_counter(), time.process_time()
        for done, found in enumerate(client.detect_many(name, pictures, max_in_flight=max_in_flight), 1):
            detections += len(found)
            if done in marks:
                seconds, rss_mb = time.perf_counter() - started, process.memory_info().rss / 1e6
                samples.append({"images": done, "seconds": round(seconds, 3), "rss_mb": round(rss_mb, 1)})
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    report = {
        "images": done,
        "mean_file_kb": round(sum(path.stat().st_size for path in paths) / len(paths) / 1e3),
        "detections": detections,
        "images_per_second": round(done / seconds, 1),
        "client_cpu_ms_per_image": round(cpu_seconds / done * 1e3, 3),
        "samples": samples,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)
