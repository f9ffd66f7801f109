"""The ways in, each under load: ready-made gRPC requests, the Python clients and the gateway."""

import asyncio
import ctypes
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import cv2
import grpc
import numpy as np
import psutil
import tritonclient.grpc
from tritonclient.grpc import service_pb2

from benchmarks import commands
from benchmarks.gateway import uploads
from benchmarks.servers import Served
from benchmarks.study import Study, in_own_process
from boxwright_client import AsyncClient, Client, contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools import evaluation
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.server import memory_needs

PATIENT_S = 120
_LOW_SCORE_PROCESSES = 4  # each sends about 2,000 requests a second
# Replies in this first share of the time do not count, as with perf_analyzer's first window.
_WARM_UP_SHARE = 1 / 3
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from malloc.h
_CALLERS = 32
_FRAMES = 50  # too many for a CPU's caches
_VGA, _FULL_HD = (640, 480), (1920, 1080)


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


class _Caller:
    """What a way in is given. It calls `count` for each answer, for as long as that says to go on."""

    def __init__(self, server: Served, photos: Sequence[Path], seconds: float) -> None:
        self.url, self.model, self.photos, self._seconds = server.grpc_url, server.model, photos, seconds
        self._answers: list[tuple[float, int]] = []  # when each came, and its objects
        # The answers and CPU seconds so far: once it is warm, and once the time is up.
        self._warm: list[tuple[int, float]] = []
        self._over: list[tuple[int, float]] = []
        self._rss_mb: list[int] = []

    def pictures(self, form: str | tuple[int, int]) -> Iterator[Any]:
        """Without end: "paths", "bytes", or RGB arrays of a width and height."""
        if isinstance(form, str):
            return cycle(self.photos if form == "paths" else [path.read_bytes() for path in self.photos])
        photos = (cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in self.photos[:_FRAMES])
        return cycle([cv2.resize(photo, form) for photo in photos])

    def count(self, objects: int) -> bool:
        self._answers.append((now := time.monotonic(), objects))
        for share, marks in ((_WARM_UP_SHARE, self._warm), (1, self._over)):
            if not marks and now - self._answers[0][0] > share * self._seconds:
                marks.append((len(self._answers), time.process_time()))
                self._rss_mb.append(round(psutil.Process().memory_info().rss / 1e6))
                break
        return not self._over

    def figures(self) -> dict[str, Any]:
        (first, cpu_before), (last, cpu_after) = self._warm[0], self._over[0]
        times, objects = np.array(self._answers[first - 1 : last]).T
        count, seconds = last - first, times[-1] - times[0]
        return {
            "images_per_second": round(count / seconds, 1),
            "ms_per_image": round(1000 * seconds / count, 3),
            "client_cpu_ms_per_image": round(1000 * (cpu_after - cpu_before) / count, 3),
            "objects_per_image": round(objects.mean(), 1),
            "rss_mb": self._rss_mb,
        }


def _from_threads(form: Any, threads: int, caller: _Caller) -> None:
    pictures = caller.pictures(form)

    def call() -> None:
        while caller.count(len(client.detect(caller.model, next(pictures)))):
            pass

    with Client(caller.url) as client, ThreadPoolExecutor(threads) as pool:
        for calling in [pool.submit(call) for _ in range(threads)]:
            calling.result()


def _from_tasks(form: Any, caller: _Caller) -> None:
    pictures = caller.pictures(form)

    async def call(client: AsyncClient) -> None:
        while caller.count(len(await client.detect(caller.model, next(pictures)))):
            pass

    async def call_from_all() -> None:
        async with AsyncClient(caller.url) as client:
            await asyncio.gather(*(call(client) for _ in range(_CALLERS)))

    asyncio.run(call_from_all())


def _many(form: Any, caller: _Caller) -> None:
    with (
        Client(caller.url) as client,
        closing(client.detect_many(caller.model, caller.pictures(form))) as many,
    ):
        while caller.count(len(next(many))):
            pass


def _call_in_process(way: Callable[[_Caller], None]) -> Callable[[Study, Served], dict[str, Any]]:
    """For a way that is Python calls. It gets a new process, with a user's own allocator settings."""
    return lambda study, server: in_own_process(_figures, way, _Caller(server, study.photos, study.seconds))


def _figures(way: Callable[[_Caller], None], caller: _Caller) -> dict[str, Any]:
    way(caller)
    return caller.figures()


class Way(NamedTuple):
    measure: Callable[[Study, Served], dict[str, Any]]  # its figures, which include `images_per_second`
    wanted_share: float | None = None  # of perf_analyzer's rate


WAYS = {
    "threads-bytes": Way(_call_in_process(partial(_from_threads, "bytes", _CALLERS)), 0.55),
    "threads-paths": Way(_call_in_process(partial(_from_threads, "paths", _CALLERS)), 0.55),
    "tasks-bytes": Way(_call_in_process(partial(_from_tasks, "bytes")), 0.55),
    "tasks-paths": Way(_call_in_process(partial(_from_tasks, "paths")), 0.55),
    "many-paths": Way(_call_in_process(partial(_many, "paths"))),
    "many-640x480": Way(_call_in_process(partial(_many, _VGA)), 0.45),
    "many-1080p": Way(_call_in_process(partial(_many, _FULL_HD)), 0.2),
    "loop-640x480": Way(_call_in_process(partial(_from_threads, _VGA, 1))),
    "loop-1080p": Way(_call_in_process(partial(_from_threads, _FULL_HD, 1))),
    "detect-drawn": Way(commands.drawn_pictures, 0.12),
    "detect-video": Way(commands.drawn_video),
    "eval-boxes": Way(commands.scored_boxes, 0.2),
    "eval-masks": Way(commands.scored_masks, 0.08),
    "gateway": Way(uploads, 0.45),
    "gateway-raw": Way(partial(uploads, encoding="raw"), 0.45),
    "gateway-base64": Way(partial(uploads, encoding="base64")),
    "gateway-drawn": Way(partial(uploads, query="?format=jpeg")),
    "gateway-one-worker": Way(partial(uploads, flags=("--workers=1",))),
}


def ways_in(study: Study) -> None:
    """Each way's rate from one process, and its share of what perf_analyzer gets from the same server."""
    names = study.options.ways.split(",") if study.options.ways else list(WAYS)
    if unknown := set(names) - set(WAYS):
        raise BoxwrightError(f"there is no way {min(unknown)!r}. The ways are {', '.join(WAYS)}")
    server = study.server("ensemble")
    study.in_turns({"way-perf-analyzer": study.load(server, _CALLERS)})
    full_rate = study.results["way-perf-analyzer"]["images_per_second"]
    for name in names:
        with study.attempting(name):
            figures, wanted = WAYS[name].measure(study, server), WAYS[name].wanted_share
            share = round(figures["images_per_second"] / full_rate, 3)
            study.record(
                f"way-{name}", **figures, share=share, **({"wanted_share": wanted} if wanted else {})
            )
