"""Tiles and class filters, each against doing without the server's help."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from benchmarks.servers import Served, serving
from benchmarks.study import Study
from boxwright.cpu.select import select
from boxwright.manifest import Limits
from boxwright.pictures import decode_picture
from boxwright.pipeline import tiling
from boxwright.sizing import cores
from boxwright_client import Client, Detections
from boxwright_client.class_filter import format_classes
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import Pixels
from boxwright_tools.measuring.server_metrics import gpu_memory_mib_of

IN_FLIGHT = 32
TILED: dict[str, Any] = {"score_threshold": 0.3, "max_detections": 1000}
_SHARES_OF_THE_PIXEL_LIMIT = (0.05, 0.2, 0.5, 1)


def tiles(study: Study) -> None:
    """One large JPEG: in the server, in the client, and beside small requests."""
    server, jpeg = study.server("ensemble"), study.path("mosaic").read_bytes()
    tile, turns = study.options.tile, study.options.turns or 20
    with Client(server.grpc_url, timeout_s=3600) as client, ThreadPoolExecutor(1) as sender:
        tiled = partial(client.detect, server.model, jpeg, tile_size=tile, **TILED)
        study.record("tiles", detections=len(tiled()), server_ms=_median_ms(tiled, turns))
        for form in ("frames", "jpegs"):
            way = partial(_tile_in_client, client, server.model, jpeg, tile, form == "jpegs")
            study.record("tiles", **{f"client_side_{form}_ms": _median_ms(way, turns)})
        sending, beside = sender.submit(_median_ms, tiled, 5 * turns), []
        while not sending.done():
            beside.append(_ms(partial(client.detect, server.model, study.pictures[0])))
        sending.result()
    study.record("tiles", small_p99_ms=round(float(np.percentile(beside, 99)), 1))


def tile_growth(study: Study) -> None:
    """How a tiled request's time and a new server's memory grow with a picture's pixels, up to the limit.

    The picture is cut or repeated, never resized, so that each size has as many objects to the pixel.
    """
    pixels, tile = np.asarray(cv2.imread(str(study.path("mosaic")))), study.options.tile
    with (
        serving(study.launch("ensemble")) as server,
        Client(server.grpc_url, timeout_s=3600) as client,
        ThreadPoolExecutor(1) as sender,
    ):

        def tiled(file: bytes) -> Detections:
            return client.detect(server.model, file, tile_size=tile, **TILED)

        tiled(cv2.imencode(".jpg", pixels[:tile, :tile])[1].tobytes())
        before = _memory_mib(server)
        for share in _SHARES_OF_THE_PIXEL_LIMIT:
            side = math.isqrt(round(share * Limits().max_image_pixels))
            repeated = np.tile(pixels, (*(math.ceil(side / own) for own in pixels.shape[:2]), 1))
            jpeg = cv2.imencode(".jpg", repeated[:side, :side])[1].tobytes()
            median_ms = partial(_median_ms, partial(tiled, jpeg), seconds=study.options.seconds or 3)
            ms = median_ms()  # apart from the sampling, which slows the server
            sending, samples = sender.submit(median_ms), []
            while not sending.done():
                samples.append(_memory_mib(server))
            sending.result()
            gpu_mib, host_mib = (np.max(samples, axis=0) - before).round().tolist()
            study.record(
                f"tiles-{side**2 / 1e6:.0f}-megapixels", ms=ms, more_gpu_mib=gpu_mib, more_host_mib=host_mib
            )


def _memory_mib(server: Served) -> tuple[float, float]:
    """On the GPU, and resident on the host."""
    family = server.family()
    resident = sum(process.memory_info().rss for process in family)
    return gpu_memory_mib_of({process.pid for process in family}), resident / (1 << 20)


def classes(study: Study) -> None:
    """Without a filter, and with one that names every class, so that the answers are the same."""
    server = study.server("ensemble")
    with Client(server.grpc_url) as client:
        every_class = format_classes(client.describe(server.model).labels)
    plain = study.load(server, IN_FLIGHT, study.options.seconds or 3)
    loads = {"unfiltered": plain, "filtered": replace(plain, parameters={"classes": every_class})}
    study.in_turns(loads, turns=5, back_and_forth=True)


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
    return select(np.concatenate(rows).astype(np.float32), Parameters(0, 0.6, TILED["max_detections"]))


def _median_ms(work: Callable[[], object], turns: int = 1, seconds: float = 0) -> float:
    spans: list[float] = []
    while len(spans) < turns or sum(spans) < 1000 * seconds:
        spans.append(_ms(work))
    return round(statistics.median(spans), 1)


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)
