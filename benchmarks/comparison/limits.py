"""The bare engine and the bare decoder."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from boxwright.cpu.network import CpuNetwork
from boxwright.manifest import read_manifest
from boxwright_client.contract import Thresholds
from comparison.builds import folder_of, in_own_process
from comparison.study import REPEATS, Study

_BATCH = 32


def limits(study: Study) -> None:
    picture_sets = {"decoder": study.pictures, "decoder-1080p": study.pictures_1080p}
    measure = _gpu_rates if study.on_gpu else _cpu_rates
    for name, rates in in_own_process(measure, folder_of(study, "batch-32"), picture_sets).items():
        spread = [round(min(rates), 2), round(max(rates), 2)]
        study.record(name, images_per_second=round(median(rates), 2), spread=spread)


def _gpu_rates(folder: Path, picture_sets: dict[str, list[bytes]]) -> dict[str, list[float]]:
    from boxwright.cuda.timing import time_decoder, time_network

    engine = [_BATCH / seconds for seconds in time_network(read_manifest(folder), folder, [_BATCH] * REPEATS)]
    return {"engine": engine} | _each(partial(time_decoder, batch=_BATCH, seconds=0.5), picture_sets)


def _cpu_rates(folder: Path, picture_sets: dict[str, list[bytes]]) -> dict[str, list[float]]:
    detector = read_manifest(folder).detector
    network, pixels = CpuNetwork(detector, folder), np.zeros(detector.pixels.shape, np.uint8)

    def infer(_: bytes) -> object:
        return network.run_one(pixels, (0, 0, 1, 1), Thresholds())

    def decode(picture: bytes) -> object:
        return cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)

    engine = _each(partial(_rate, infer), {"engine": picture_sets["decoder"][:_BATCH]})
    return engine | _each(partial(_rate, decode), picture_sets)


def _each(
    rate: Callable[[list[bytes]], float], picture_sets: dict[str, list[bytes]]
) -> dict[str, list[float]]:
    return {name: [rate(pictures) for _ in range(REPEATS)] for name, pictures in picture_sets.items()}


def _rate(work: Callable[[bytes], object], pictures: Sequence[bytes]) -> float:
    started = time.perf_counter()
    for picture in pictures:
        work(picture)
    return len(pictures) / (time.perf_counter() - started)
