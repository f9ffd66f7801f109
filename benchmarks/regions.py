"""Tiles, a second stage and class filters on a running server, each against doing the same in the client.

python benchmarks/regions.py tiles yolo mosaic.jpg small.jpg
python benchmarks/regions.py second-stage yolo_then_resnet yolo resnet --images DIR
python benchmarks/regions.py classes yolo --images DIR
"""

import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import typer
from turns import rates_in_turns

from boxwright import tiling
from boxwright.cpu.select import select
from boxwright.pictures import Pixels, decode_picture
from boxwright.sizing import cores
from boxwright_client import Client, Detections
from boxwright_client.class_filter import format_classes
from boxwright_client.contract import Thresholds
from boxwright_client.session import DEFAULT_URL
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.measuring.perf_analyzer import Load, write_input
from boxwright_tools.measuring.workload import read_pictures

IN_FLIGHT = 32
TILED: dict[str, Any] = {"score_threshold": 0.3, "max_detections": 1000}

app = typer.Typer(add_completion=False)
Way = Callable[[Client, bytes], object]


@app.command()
def tiles(
    name: str, large: Path, small: Path, tile: int = 640, repeats: int = 20, url: str = DEFAULT_URL
) -> None:
    """One large JPEG: in the server, in the client, and beside small requests."""
    jpeg, small_jpeg = large.read_bytes(), small.read_bytes()
    with Client(url, timeout_s=3600) as client:

        def tiled(file: bytes) -> Detections:
            return client.detect(name, file, tile_size=tile, **TILED)

        report: dict[str, object] = {"detections": len(tiled(jpeg))}
        report["server_ms"] = _median_ms(partial(tiled, jpeg), repeats)
        for form in ("frames", "jpegs"):
            way = partial(_tile_in_client, client, name, jpeg, tile, form == "jpegs")
            report[f"client_side_{form}_ms"] = _median_ms(way, repeats)
        busy = threading.Thread(target=_median_ms, args=(partial(tiled, jpeg), 5 * repeats))
        busy.start()
        beside = []
        while busy.is_alive():
            beside.append(_ms(partial(client.detect, name, small_jpeg)))
        report["small_p99_ms"] = round(float(np.percentile(beside, 99)), 1)
    print(json.dumps(report))


@app.command()
def second_stage(
    both: str,
    detector: str,
    classifier: str,
    images: Annotated[Path, typer.Option()],
    seconds: float = 10,
    url: str = DEFAULT_URL,
) -> None:
    """Agreement with cropping in the client, and both ways' rates. With --seconds 0, only the first."""
    files = [path.read_bytes() for path in list_images(images)]
    in_client = partial(_classify_in_client, detector, classifier)
    agrees = []
    with Client(url, timeout_s=3600) as client:
        for file in files:
            ours = client.detect(both, file).second_class_ids
            assert ours is not None
            tops = in_client(client, file)
            agrees += [ours[row] == top.class_ids[0] for row, top in tops.items() if top.scores[0] > 0.5]
    report = {"boxes_over_0.5": len(agrees), "same_top_class": round(float(np.mean(agrees)), 4)}
    if seconds:
        report["server_images_per_second"] = _rate(url, partial(_detect, both), files, seconds)
        report["client_side_images_per_second"] = _rate(url, in_client, files, seconds)
    print(json.dumps(report))


@app.command()
def classes(
    name: str,
    images: Annotated[Path, typer.Option()],
    seconds: float = 3,
    rounds: int = 5,
    url: str = DEFAULT_URL,
) -> None:
    """In turns, without a filter and with one that names every class, so that the answers are the same."""
    with Client(url) as client:
        filters = {"plain": {}, "filtered": {"classes": format_classes(client.describe(name).labels)}}
    with tempfile.TemporaryDirectory() as scratch:
        inputs = write_input(read_pictures(images), Path(scratch, "input.json"))
        loads = {kind: Load(url, name, inputs, IN_FLIGHT, seconds, each) for kind, each in filters.items()}
        rates = rates_in_turns(loads, rounds)
    medians = {f"{kind}_images_per_second": statistics.median(each) for kind, each in rates.items()}
    print(json.dumps(medians))


def _detect(name: str, client: Client, file: bytes) -> Detections:
    return client.detect(name, file)


def _tile_in_client(client: Client, name: str, jpeg: bytes, tile_size: int, as_jpegs: bool) -> object:
    """The server's own tiles and rules. Coarse tiles are shrunk first, as a careful client would."""
    picture = decode_picture(jpeg)
    cuts = list(tiling.tiles_of(picture.shape[0], picture.shape[1], tile_size))

    def cut(tile: tiling.Tile) -> Pixels | bytes:
        left, top, width, height = tile.area
        zoom = min(1, tile_size / max(width, height))
        pixels = cv2.resize(picture[top : top + height, left : left + width], None, fx=zoom, fy=zoom)
        return (
            cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes() if as_jpegs else np.asarray(pixels, np.uint8)
        )

    with ThreadPoolExecutor(cores()) as threads:
        answers = threads.map(lambda tile: client.detect(name, cut(tile), **TILED), cuts)
        rows = []
        for tile, found in zip(cuts, answers, strict=True):
            boxes = found.boxes * np.float32(tile.area.width / found.image_size[1])
            moved = np.column_stack([boxes + tile.area[:2] * 2, found.scores, found.class_ids])
            rows.append(moved[tiling.believed(boxes, tile)])
    return select(np.concatenate(rows).astype(np.float32), Thresholds(0, 0.6, TILED["max_detections"]))


def _classify_in_client(detector: str, classifier: str, client: Client, file: bytes) -> dict[int, Detections]:
    corners = client.detect(detector, file).boxes.round().astype(int)
    picture = decode_picture(file)
    crops = {
        row: picture[y1:y2, x1:x2] for row, (x1, y1, x2, y2) in enumerate(corners) if x2 > x1 and y2 > y1
    }
    tops = client.detect_many(classifier, crops.values(), score_threshold=0, max_detections=1)
    return dict(zip(crops, tops, strict=True))


def _rate(url: str, way: Way, files: Sequence[bytes], seconds: float) -> float:
    """Over as many processes as help, so that no client waits for Python's lock."""
    processes = max(count for count in (1, 2, 4, 8) if count <= max(1, cores() // 2))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        share = partial(_share_of_rate, url, way, files, seconds)
        return round(sum(pool.map(share, [IN_FLIGHT // processes] * processes)), 1)


def _share_of_rate(url: str, way: Way, files: Sequence[bytes], seconds: float, threads: int) -> float:
    def keep_asking(first: int) -> float:
        started, done = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            way(client, files[(first + done * threads) % len(files)])
            done += 1
        return done / (time.perf_counter() - started)

    with Client(url, timeout_s=3600) as client, ThreadPoolExecutor(threads) as pool:
        way(client, files[0])
        return sum(pool.map(keep_asking, range(threads)))


def _median_ms(work: Callable[[], object], repeats: int) -> float:
    return round(statistics.median(_ms(work) for _ in range(repeats)), 1)


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


if __name__ == "__main__":
    app()
