"""One run's inputs and results, and the way that every contender is measured."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
import tritonclient.grpc

from boxwright.manifest import Device
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.measuring.perf_analyzer import Measurement, write_input
from comparison.servers import Launch, Served

CORES = len(os.sched_getaffinity(0))
REPEATS = 3
SAMPLE = 16  # the pictures on which the contenders' detections are counted, to show that they do the same job
LOADS = (1, 8, 32, 128, 512)  # requests in flight
# Of a final measurement's time.
_WARM_UP_SHARE = 0.4
_SEARCH_SHARE = 0.6

Setting = Mapping[str, int]
Trial = Callable[[Setting, float], Measurement]  # takes a setting and seconds
Run = Callable[[], Measurement]


@dataclass
class Study:
    source: Path
    images: Path
    pictures: list[bytes]
    annotations: Path | None
    other_python: Path | None  # it runs the other checkout
    device: Device
    seconds: float
    scratch: Path
    results_file: Path
    results: dict[str, Any]
    started: float = field(default_factory=time.monotonic)

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @property
    def loads(self) -> Sequence[int]:
        """A CPU would take minutes to answer the larger ones."""
        return LOADS if self.on_gpu else LOADS[:2]

    @cached_property
    def input_file(self) -> Path:
        return write_input(self.pictures, self.scratch / "input.json")

    @cached_property
    def pictures_1080p(self) -> list[bytes]:
        return [enlarged(picture, (1920, 1080)) for picture in self.pictures]

    def say(self, text: str) -> None:
        log.print(f"[{time.monotonic() - self.started:4.0f} s] {text}")

    def record(self, name: str, **figures: Any) -> None:
        """Add to an entry of the results. They are saved at once, so that a run cut short loses nothing."""
        self.results.setdefault(name, {}).update(figures)
        draft = self.results_file.with_suffix(".partial")
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.results_file)
        self.say(
            f"{name}: { {key: value for key, value in figures.items() if key not in ('search', 'runs')} }"
        )

    def record_runs(self, name: str, runs: Sequence[Measurement], **more: Any) -> None:
        rates = [run.images_per_second for run in runs]
        medians = {
            figure: round(median(getattr(run, figure) for run in runs), 2)
            for figure in ("images_per_second", "p50_ms", "p99_ms", "mean_batch")
        }
        spread = [round(min(rates), 2), round(max(rates), 2)]
        self.record(name, **medians, spread=spread, runs=[asdict(run) for run in runs], **more)

    def search(self, name: str, axes: Mapping[str, Sequence[int]], trial: Trial) -> Setting:
        """Start in the middle of every axis, then take the best value of each in turn.

        The last axis is the load. The others choose a model, and each model has a run to warm up first.
        """
        choices = {axis: sorted({max(1, value) for value in values}) for axis, values in axes.items()}
        best = {axis: values[len(values) // 2] for axis, values in choices.items()}
        rates: dict[tuple[int, ...], float] = {}

        def rate(setting: dict[str, int]) -> float:
            key = tuple(setting.values())
            if key not in rates:
                if all(key[:-1] != earlier[:-1] for earlier in rates):
                    self._rate_or_zero(trial, setting, _WARM_UP_SHARE)
                rates[key] = self._rate_or_zero(trial, setting, _SEARCH_SHARE)
                self.say(f"  {name} {setting}: {rates[key]:,.1f} images/s")
            return rates[key]

        for axis, values in choices.items():
            if len(values) > 1:
                best = max(({**best, axis: value} for value in values), key=rate)
        tried = [{**dict(zip(axes, key, strict=True)), "images_per_second": rates[key]} for key in rates]
        self.record(name, setting=best, search=tried)
        return best

    def _rate_or_zero(self, trial: Trial, setting: Setting, share: float) -> float:
        try:
            return trial(setting, share * self.seconds).images_per_second
        except BoxwrightError as error:  # one setting may need more than the machine has
            self.say(f"  {error}")
            return 0

    def contest(self, name: str, axes: Mapping[str, Sequence[int]], trial: Trial) -> Setting:
        """Find the best setting, and record fresh runs of it."""
        best = self.search(name, axes, trial)
        self.in_turns({name: partial(trial, best, self.seconds)})
        return best

    def in_turns(self, entries: Mapping[str, Run]) -> None:
        """Record fresh runs of each. They take turns, so that a change in the machine's load falls on all."""
        rounds = [[run() for run in entries.values()] for _ in range(REPEATS)]
        for name, runs in zip(entries, zip(*rounds, strict=True), strict=True):
            self.record_runs(name, runs)

    def python_for(self, name: str) -> Path:
        """What builds and serves the model of this name."""
        return self.other_python if self.other_python and name.startswith("other-") else Path(sys.executable)

    def launch(self, name: str) -> Launch:
        return Launch(self.scratch / name, name, self.python_for(name))

    def count_detections(self, server: Served) -> int:
        total = 0
        with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
            for picture in self.pictures[:SAMPLE]:
                sent = tritonclient.grpc.InferInput(contract.IMAGE, [1, 1], "BYTES")
                sent.set_data_from_numpy(np.array([[picture]], object))
                total += (
                    client.infer(server.model, [sent], client_timeout=60).as_numpy(contract.NUM_DETS).item()
                )
        return total


def at_load(name: str, in_flight: int) -> str:
    """A contender's entry in the results."""
    return f"{name}@{in_flight}"


def enlarged(picture: bytes, size_wh: tuple[int, int]) -> bytes:
    pixels = cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)
    assert pixels is not None
    resized = cv2.resize(pixels, size_wh, interpolation=cv2.INTER_CUBIC)
    return cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
