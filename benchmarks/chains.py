"""Chains in the server, against cropping in the client and calling each model alone."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.regions import IN_FLIGHT
from benchmarks.servers import serving
from benchmarks.study import VEHICLES, Study
from boxwright.pictures import decode_picture
from boxwright.sizing import cores
from boxwright_client import Client, Detections
from boxwright_client.pixel_values import Pixels

_CONFIDENT = 0.5

Way = Callable[[Client, bytes], object]


def second_stage(study: Study) -> None:
    """A detector with a classifier: against the client's way, and against the detector alone."""
    files, seconds = [path.read_bytes() for path in study.photos], study.options.seconds or 10
    launch = study.launch_together({name: name for name in ("two-stages", "ensemble", "classifier")})
    agrees = []
    with serving(launch) as server, Client(server.grpc_url, timeout_s=3600) as client:
        for file in files:
            ours = client.detect("two-stages", file).second_class_ids
            assert ours is not None
            tops = _classify_in_client(client, file)
            agrees += [
                ours[row] == top.class_ids[0] for row, top in tops.items() if top.scores[0] > _CONFIDENT
            ]
        study.record(
            "second-stage", confident_boxes=len(agrees), same_top_class=round(float(np.mean(agrees)), 4)
        )
        ways: dict[str, Way] = {
            "second-stage": partial(_detect, "two-stages"),
            "client-side-stage": _classify_in_client,
        }
        for name, way in ways.items():
            study.record(name, images_per_second=_rate(server.grpc_url, way, files, seconds))
        # Python clients would hold the detector back, and so flatter the chain.
        load = study.load(server, IN_FLIGHT, seconds)
        loads = {"with-classifier": load, "without-classifier": replace(load, model="ensemble")}
        study.in_turns(loads, back_and_forth=True)


def plates(study: Study) -> None:
    """Vehicles, then their plates, then each plate's text."""
    study.build("chain")
    files, seconds = [path.read_bytes() for path in study.photos], study.options.seconds or 10
    launch = study.launch_together({name: name for name in ("chain", "ensemble", "plates", "reader")})
    agrees, right = [], []
    with serving(launch) as server, Client(server.grpc_url, timeout_s=3600) as client:
        for path, file in zip(study.photos, files, strict=True):
            ours, theirs = _texts(client.detect("chain", file)), _read_in_client(client, file)
            agrees += [text in dict(theirs) for text, score in ours if score > _CONFIDENT]
            if (labels := path.with_suffix(".txt")).is_file():  # as in OpenALPR's benchmarks
                right.append([text for text, _ in ours[:1]] == labels.read_text().split()[-1:])
        study.record("chain", confident_texts=len(agrees), same_text=round(float(np.mean(agrees)), 4))
        study.record("chain", labelled_photos=len(right), read_exactly=sum(right))
        ways: dict[str, Way] = {"chain": partial(_detect, "chain"), "client-side-chain": _read_in_client}
        for name, way in ways.items():
            study.record(name, images_per_second=_rate(server.grpc_url, way, files, seconds))


def _detect(name: str, client: Client, file: bytes) -> Detections:
    return client.detect(name, file)


def _texts(found: Detections) -> list[tuple[str, float]]:
    return [caption for row in range(len(found)) for caption in found.captions(row)]


def _crops(picture: Pixels, boxes: NDArray[np.float32]) -> dict[int, Pixels]:
    corners = enumerate(boxes.round().astype(int))
    return {row: picture[y1:y2, x1:x2] for row, (x1, y1, x2, y2) in corners if x2 > x1 and y2 > y1}


def _classify_in_client(client: Client, file: bytes) -> dict[int, Detections]:
    crops = _crops(decode_picture(file), client.detect("ensemble", file).boxes)
    tops = client.detect_many("classifier", crops.values(), score_threshold=0, max_detections=1)
    return dict(zip(crops, tops, strict=True))


def _read_in_client(client: Client, file: bytes) -> list[tuple[str, float]]:
    vehicles = _crops(decode_picture(file), client.detect("ensemble", file, classes=VEHICLES).boxes).values()
    pairs = zip(vehicles, client.detect_many("plates", vehicles), strict=True)
    crops = [crop for vehicle, found in pairs for crop in _crops(vehicle, found.boxes).values()]
    return [text for found in client.detect_many("reader", crops) for text in _texts(found)]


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
