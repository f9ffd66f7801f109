"""The ways in, each under load: ready-made gRPC requests, `Client.detect_many` and the gateway."""

import base64
import ctypes
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np
import psutil
import tritonclient.grpc
import urllib3
from tritonclient.grpc import service_pb2

from benchmarks.servers import Served
from benchmarks.study import Study, in_own_process
from boxwright_client import Client, contract
from boxwright_tools import evaluation
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.server import memory_needs
from boxwright_tools.server.supervisor import free_ports

PATIENT_S = 120
_LOW_SCORE_PROCESSES = 4  # each sends about 2,000 requests a second
# Replies in this first share of the time do not count, as with perf_analyzer's first window.
_WARM_UP_SHARE = 1 / 3
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from malloc.h
_MEMORY_SAMPLES = 10
_UPLOADS_IN_FLIGHT, _UPLOADED_PICTURES, _GATEWAY_START_S = 32, 50, 60
# Each gives a picture's body and its type.
_ENCODINGS: dict[str, Callable[[bytes], tuple[bytes, str]]] = {
    "multipart": lambda data: urllib3.encode_multipart_formdata({"image": ("picture.jpg", data)}),
    "raw": lambda data: (data, "image/jpeg"),
    "base64": lambda data: (
        json.dumps({"image": base64.b64encode(data).decode()}).encode(),
        "application/json",
    ),
}


def keep_freed_memory() -> None:
    """Give this process the allocator settings that every server has."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TOP_PAD, memory_needs.TOP_PAD_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, memory_needs.MMAP_THRESHOLD_BYTES)


def ready_made_request(model: str, picture: bytes, score_threshold: float | None = None) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name=contract.IMAGE, datatype="BYTES", shape=(1, 1))
    request.raw_input_contents.append(len(picture).to_bytes(4, "little") + picture)
    if score_threshold is not None:
        request.parameters["score_threshold"].double_param = score_threshold
    return bytes(request.SerializeToString())


@contextmanager
def infer_method(url: str) -> Iterator[Any]:
    """It sends ready-made requests, and leaves the replies unread."""
    with grpc.insecure_channel(url) as channel:
        grpc.channel_ready_future(channel).result(PATIENT_S)
        yield channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")


_requests: Sequence[bytes] = ()  # of a client process


def at_low_score(study: Study) -> None:
    """perf_analyzer cannot send a fraction, so Python clients do. Their CPU use counts against us."""
    server, processes = study.server("fused"), min(_LOW_SCORE_PROCESSES, study.loads[-1])
    each, counted_s = study.loads[-1] // processes, study.seconds * (1 - _WARM_UP_SHARE)
    requests = [
        ready_made_request("fused", picture, evaluation.SCORE_THRESHOLD) for picture in study.pictures
    ]
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with ProcessPoolExecutor(processes, context, _set_up, (requests, context.Barrier(processes))) as pool:
        list(pool.map(time.sleep, [0] * processes))

        def run() -> Measurement:
            before, until = _batching(server), time.monotonic() + study.seconds
            firsts = (index * len(requests) // processes for index in range(processes))
            clients = [pool.submit(_keep_in_flight, server.grpc_url, first, each, until) for first in firsts]
            timings = np.array([timing for client in clients for timing in client.result()])
            images, executions = (_batching(server) - before).tolist()
            counted = timings[(timings[:, 1] > until - counted_s) & (timings[:, 1] <= until)]
            p50, p99 = np.percentile(np.diff(counted if len(counted) else timings) * 1000, [50, 99]).tolist()
            return Measurement(
                processes * each, len(counted) / counted_s, p50, p99, images / max(1, executions)
            )

        study.in_turns({"fused-low-score": run})


def _set_up(requests: Sequence[bytes], everyone: Any) -> None:
    global _requests
    _requests = requests
    keep_freed_memory()
    everyone.wait(PATIENT_S)  # so that no process is still starting during a measurement


def _keep_in_flight(url: str, first: int, in_flight: int, until: float) -> list[tuple[float, float]]:
    """When each request was begun and finished, by the clock that processes share."""
    requests = islice(cycle(_requests), first, None)
    finished: SimpleQueue[tuple[Any, float, float]] = SimpleQueue()
    timings = []
    with infer_method(url) as infer:

        def send() -> None:
            begun = time.monotonic()
            call = infer.future(next(requests), timeout=PATIENT_S)
            call.add_done_callback(lambda call: finished.put((call, begun, time.monotonic())))

        for _ in range(pending := in_flight):
            send()
        while pending:
            call, begun, ended = finished.get()
            if error := call.exception():
                raise RuntimeError(str(error))  # gRPC's own errors cannot be pickled
            timings.append((begun, ended))
            if ended < until:
                send()
            else:
                pending -= 1
    return timings


def _batching(server: Served) -> Any:
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        (statistics,) = client.get_inference_statistics(server.model).model_stats
    return np.array([statistics.inference_count, statistics.execution_count])


def detect_many(study: Study) -> None:
    """How fast one process feeds the server from files on disk, and whether its memory grows."""
    server, count = study.server("ensemble"), study.options.requests or 50_000
    study.record("detect-many", **in_own_process(_feed, server.grpc_url, server.model, study.photos, count))


def _feed(url: str, model: str, paths: Sequence[Path], count: int) -> dict[str, Any]:
    marks = {count * step // _MEMORY_SAMPLES for step in range(1, _MEMORY_SAMPLES + 1)}
    rss_mb, detections = [], 0
    with Client(url) as client:
        client.detect(model, paths[0])
        started, cpu_started = time.perf_counter(), time.process_time()
        for done, found in enumerate(client.detect_many(model, islice(cycle(paths), count)), 1):
            detections += len(found)
            if done in marks:
                rss_mb.append(round(psutil.Process().memory_info().rss / 1e6, 1))
        return {
            "images": done,
            "detections": detections,
            "images_per_second": round(done / (time.perf_counter() - started), 1),
            "client_cpu_ms_per_image": round(1000 * (time.process_time() - cpu_started) / done, 3),
            "rss_mb": rss_mb,
        }


def gateway(study: Study) -> None:
    """What `boxwright web` costs: its own CPU time for each request, and its memory as the requests go by."""
    server, count = study.server("ensemble"), study.options.requests or 200
    bodies = {
        kind: list(map(encode, study.pictures[:_UPLOADED_PICTURES])) for kind, encode in _ENCODINGS.items()
    }
    with _gateway(server.grpc_url) as (process, pool), ThreadPoolExecutor(_UPLOADS_IN_FLIGHT) as callers:

        def objects_in(body: tuple[bytes, str]) -> int:
            reply = pool.request(
                "POST", f"/detect/{server.model}", body[0], headers={"Content-Type": body[1]}
            )
            if reply.status != 200:
                raise RuntimeError(reply.data.decode())
            return len(reply.json()["detections"])

        def measure(kind: str) -> dict[str, float]:
            cpu_s, started = sum(process.cpu_times()[:2]), time.monotonic()
            objects = sum(callers.map(objects_in, islice(cycle(bodies[kind]), count)))
            return {
                "cpu_ms": round(1000 * (sum(process.cpu_times()[:2]) - cpu_s) / count, 2),
                "rss_mib": round(process.memory_info().rss / 2**20, 1),
                "requests_per_second": round(count / (time.monotonic() - started), 1),
                "objects": round(objects / count, 1),
            }

        _warm_up, *turns = [
            {kind: measure(kind) for kind in bodies} for _ in range(1 + (study.options.turns or 5))
        ]
    for kind in bodies:
        study.record(
            f"gateway-{kind}", **{key: [turn[kind][key] for turn in turns] for key in turns[0][kind]}
        )


@contextmanager
def _gateway(url: str) -> Iterator[tuple[psutil.Process, urllib3.HTTPConnectionPool]]:
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "boxwright_tools", "web", f"--url={url}", f"--port={port}"]
    with (
        subprocess.Popen(command) as process,
        urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=_UPLOADS_IN_FLIGHT) as pool,
    ):
        try:
            pool.request(
                "GET", "/health", retries=urllib3.Retry(_GATEWAY_START_S, backoff_factor=1, backoff_max=1)
            )
            yield psutil.Process(process.pid), pool
        finally:
            process.terminate()
