"""What a server answers in time, and the memory that it takes, when it is offered more than it can serve."""

import multiprocessing
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path
from threading import Semaphore
from typing import Any

import cv2
import numpy as np

from benchmarks.clients import PATIENT_S, infer_method, ready_made_request
from benchmarks.servers import Launch, Served, serving
from benchmarks.study import Study, StudyOptions

_LARGE_SIZE, _LARGE_BYTES = (4000, 3000), 4_000_000
_SET_UP_S, _WINDOW_S = 0.5, 5
_SINGLE_REQUESTS = 9
# When a request ended, from the start of the load; its status; and how long it took.
Ending = tuple[float, str, float]


def overload(study: Study) -> None:
    """Each layout in turn gets a new server, and is sent the first eight pictures again and again."""
    options = study.options
    files = [_large(path) if options.large else path.read_bytes() for path in study.photos[:8]]
    builds = {layout: f"sized-{layout}" if options.size else layout for layout in study.layouts}
    study.build(*builds.values())
    for layout, build in builds.items():
        name = "-".join(filter(None, ["overload", layout, options.size, "large" if options.large else ""]))
        with study.attempting(name):
            study.record(name, **_overload(study.launch(build), files, options))


def _overload(launch: Launch, files: Sequence[bytes], options: StudyOptions) -> dict[str, Any]:
    seconds, processes = options.duration, options.processes or 1
    requests = [ready_made_request(launch.model, file) for file in files]
    pool = ProcessPoolExecutor(
        processes + 1, multiprocessing.get_context("spawn"), import_module, (__name__,)
    )
    list(pool.map(time.sleep, [0.5] * (processes + 1)))  # so that imports do not use up the warm-up
    with pool, serving(launch) as server:

        def run(load: Callable[..., list[Ending]], duration: float) -> tuple[list[Ending], list[float]]:
            start = time.monotonic() + _SET_UP_S
            clients = [
                pool.submit(load, server.grpc_url, requests, start, duration) for _ in range(processes)
            ]
            memory = _memory_until(start + duration, server)
            return [ending for client in clients for ending in client.result()], memory

        run(partial(_closed_loop, options.capacity_in_flight // processes), 2)
        endings, _ = run(
            partial(_closed_loop, options.capacity_in_flight // processes), options.capacity_seconds
        )
        patient = Counter(status for _, status, _ in endings)
        capacity = patient["OK"] / max(at for at, _, _ in endings)
        before, idle_gib = _latencies_ms(server.grpc_url, requests), server.memory()["host_gib"]
        # In a process of its own, since this one is then busy with the clients' results.
        later = pool.submit(_latencies_ms, server.grpc_url, requests, _SET_UP_S + seconds + 1)
        rate = options.times_capacity * capacity / processes
        endings, memory = run(partial(_open_loop, rate, options.deadline), seconds)
        after = later.result()
    in_time = Counter(int(at // _WINDOW_S) for at, status, _ in endings if status == "OK")
    refusals = sorted(took for _, status, took in endings if status == "UNAVAILABLE")
    return {
        "mean_file_mb": round(statistics.mean(map(len, files)) / 1e6, 2),
        "capacity": round(capacity, 1),
        "patient": patient,
        "offered_times_capacity": round(len(endings) / seconds / capacity, 2),
        "statuses": Counter(status for _, status, _ in endings),
        f"in_time_share_each_{_WINDOW_S}_s": [
            round(in_time[window] / _WINDOW_S / capacity, 2) for window in range(seconds // _WINDOW_S)
        ],
        "refusal_p50_p99_ms": refusals
        and np.percentile(1000 * np.array(refusals), [50, 99]).round().tolist(),
        "host_gib_before": idle_gib,
        "host_gib_during": memory,
        "single_ms_before": [before[0], statistics.median(before)],
        "single_ms_after": [after[0], statistics.median(after)],
    }


def _large(path: Path) -> bytes:
    """Grain makes it as large as a phone's photo."""
    smooth = cv2.resize(np.asarray(cv2.imread(str(path))), _LARGE_SIZE)
    grain = np.random.default_rng(0).integers(0, 16, (*smooth.shape[:2], 1), np.uint8).repeat(3, axis=2)
    pixels = cv2.add(smooth, grain)
    files = (
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1] for quality in range(88, 101)
    )
    return next(file for file in files if len(file) > 0.95 * _LARGE_BYTES).tobytes()


def _send_until(
    url: str,
    requests: Sequence[bytes],
    start: float,
    seconds: float,
    deadline: float,
    pace: Callable[[], object],
    on_end: Callable[[], object],
) -> list[Ending]:
    endings: list[Ending] = []
    sent = 0

    def note(sent_at: float, call: Any) -> None:
        now = time.monotonic()
        endings.append((now - start, call.code().name, now - sent_at))
        on_end()

    with infer_method(url) as method:
        time.sleep(max(0, start - time.monotonic()))
        for request in cycle(requests):
            pace()
            if (now := time.monotonic()) > start + seconds:
                break
            method.future(request, timeout=deadline).add_done_callback(partial(note, now))
            sent += 1
        while len(endings) < sent:
            time.sleep(0.01)
    return endings


def _closed_loop(
    in_flight: int, url: str, requests: Sequence[bytes], start: float, seconds: float
) -> list[Ending]:
    room = Semaphore(in_flight)
    return _send_until(url, requests, start, seconds, PATIENT_S, room.acquire, room.release)


def _open_loop(
    rate: float, deadline: float, url: str, requests: Sequence[bytes], start: float, seconds: float
) -> list[Ending]:
    """Requests come at random, whatever became of the earlier ones."""
    due, chance = start, random.Random()

    def pace() -> None:
        nonlocal due
        due += chance.expovariate(rate)
        time.sleep(max(0, due - time.monotonic()))

    return _send_until(url, requests, start, seconds, deadline, pace, bool)


def _latencies_ms(url: str, requests: Sequence[bytes], delay_s: float = 0) -> list[float]:
    time.sleep(delay_s)
    latencies = []
    with infer_method(url) as method:
        for _ in range(_SINGLE_REQUESTS):
            started = time.monotonic()
            method(requests[0], timeout=PATIENT_S)
            latencies.append(round(1000 * (time.monotonic() - started), 1))
    return latencies


def _memory_until(end: float, server: Served) -> list[float]:
    """Reading it holds up the server, so no reading comes near the end."""
    samples = []
    while time.monotonic() + _WINDOW_S + 2 < end:
        time.sleep(_WINDOW_S)
        samples.append(server.memory()["host_gib"])
    return samples
