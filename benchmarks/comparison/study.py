"""One run's inputs and results, and the way that every contender is measured."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import cv2
import numpy as np
import tritonclient.grpc

from boxwright.manifest import Device
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, write_input
from boxwright_tools.server import Server, running_server

CORES = len(os.sched_getaffinity(0))
REPEATS = 3
SAMPLE = 16  # the pictures on which the contenders' detections are counted, to show that they do the same job
_LOG_LINES = 40  # of the server's, shown when a part fails
# Of a final measurement's time.
_WARM_UP_SHARE = 0.4
_SEARCH_SHARE = 0.6

Setting = Mapping[str, int]
Trial = Callable[[Setting, float], Measurement]  # takes a setting and seconds
Run = Callable[[], Measurement]


class Contender(NamedTuple):
    name: str
    at_full_load: Run
    with_one_client: Run


@dataclass
class Study:
    source: Path
    images: Path
    pictures: list[bytes]
    annotations: Path | None
    reference_ap: float | None
    device: Device
    seconds: float
    scratch: Path
    results_file: Path
    results: dict[str, Any]
    started: float = field(default_factory=time.monotonic)

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @cached_property
    def input_file(self) -> Path:
        return write_input(self.pictures, self.scratch / "input.json")

    @cached_property
    def pictures_1080p(self) -> list[bytes]:
        return [_enlarged(picture) for picture in self.pictures]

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

    def compare(self, *contenders: Contender) -> None:
        self.in_turns({each.name: each.at_full_load for each in contenders})
        self.in_turns({f"{each.name}_one_client": each.with_one_client for each in contenders})

    def one_client(self, server: Server, model: str) -> Run:
        return partial(measure, Load(server.grpc_url, model, self.input_file, 1, self.seconds / 2))

    def count_detections(self, server: Server, model: str) -> int:
        total = 0
        with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
            for picture in self.pictures[:SAMPLE]:
                sent = tritonclient.grpc.InferInput(contract.IMAGE, [1, 1], "BYTES")
                sent.set_data_from_numpy(np.array([[picture]], object))
                total += client.infer(model, [sent], client_timeout=60).as_numpy(contract.NUM_DETS).item()
        return total

    @contextmanager
    def serving(self, repo: Path, *triton_args: str) -> Iterator[Server]:
        last_lines: deque[str] = deque(maxlen=_LOG_LINES)
        try:
            with running_server(repo, triton_args=triton_args, drain=False, say=last_lines.append) as server:
                self.say(f"serving {repo.name}")
                yield server
        except Exception:
            log.print("\n".join(last_lines))
            raise
        self.say(f"stopped {repo.name}")


def _enlarged(picture: bytes) -> bytes:
    pixels = cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)
    assert pixels is not None
    enlarged = cv2.resize(pixels, (1920, 1080), interpolation=cv2.INTER_CUBIC)
    return cv2.imencode(".jpg", enlarged, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
