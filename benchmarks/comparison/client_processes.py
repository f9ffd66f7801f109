"""Python clients, for what perf_analyzer cannot do: client-side work, and fractional thresholds."""

import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Protocol

import cv2
import grpc
import numpy as np
import tritonclient.grpc
from tritonclient.grpc import service_pb2

from boxwright_client import contract
from boxwright_tools.measuring.perf_analyzer import Measurement
from comparison import freed_memory, usual_steps
from comparison.names import STOCK_INPUT, STOCK_OUTPUT

_INFER = "/inference.GRPCInferenceService/ModelInfer"
_TIMEOUT_S = 120
_HEAVY_PACKAGES = ("boxwright", "matplotlib", "tritonclient", "typer")
# Replies in this first share of the time do not count, as with perf_analyzer's first window.
_WARM_UP_SHARE = 1 / 3

Timing = tuple[float, float]  # when a request was begun and finished, by the clock that processes share
_pictures: Sequence[bytes] = ()


class Job(Protocol):
    @property
    def url(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def in_flight(self) -> int: ...
    def run(self, pictures: Sequence[bytes], until: float) -> list[Timing]: ...


@dataclass(frozen=True)
class ClientSide:
    """Letterbox, send FP32, wait, suppress: one picture at a time."""

    url: str
    model: str
    side: int
    in_flight: int = 1

    def detect(self, client: Any, picture: bytes) -> dict[str, Any]:
        tensor, size = usual_steps.preprocess(picture, self.side)
        sent = tritonclient.grpc.InferInput(STOCK_INPUT, list(tensor.shape), "FP32")
        sent.set_data_from_numpy(tensor)
        output = client.infer(self.model, [sent], client_timeout=_TIMEOUT_S).as_numpy(STOCK_OUTPUT)
        return usual_steps.postprocess(output, size, self.side)

    def run(self, pictures: Sequence[bytes], until: float) -> list[Timing]:
        timings = []
        with tritonclient.grpc.InferenceServerClient(self.url) as client:
            for picture in itertools.cycle(pictures):
                begun = time.monotonic()
                self.detect(client, picture)
                timings.append((begun, ended := time.monotonic()))
                if ended >= until:
                    break
        return timings


@dataclass(frozen=True)
class AtThreshold:
    """Keeps ready-made requests in flight, and leaves the replies unread."""

    url: str
    model: str
    score_threshold: float
    in_flight: int

    def run(self, pictures: Sequence[bytes], until: float) -> list[Timing]:
        requests = itertools.cycle([self._request(picture) for picture in pictures])
        finished: SimpleQueue[tuple[Any, float, float]] = SimpleQueue()
        timings = []
        with grpc.insecure_channel(self.url) as channel:
            infer = channel.unary_unary(_INFER)

            def send() -> None:
                begun = time.monotonic()
                call = infer.future(next(requests), timeout=_TIMEOUT_S)
                call.add_done_callback(lambda call: finished.put((call, begun, time.monotonic())))

            for _ in range(pending := self.in_flight):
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

    def _request(self, picture: bytes) -> bytes:
        request = service_pb2.ModelInferRequest(model_name=self.model)
        request.inputs.add(name=contract.IMAGE, datatype="BYTES", shape=(1, 1))
        request.raw_input_contents.append(len(picture).to_bytes(4, "little") + picture)
        request.parameters["score_threshold"].double_param = self.score_threshold
        return bytes(request.SerializeToString())


Measure = Callable[[Job, int, float], Measurement]


@contextmanager
def client_processes(pictures: Sequence[bytes], most: int) -> Iterator[Measure]:
    """Start `most` processes. The function given takes a job, how many of them run it, and seconds."""
    context = multiprocessing.get_context("forkserver")  # gRPC does not survive a plain fork
    # Otherwise each process spends seconds importing what the script does.
    context.set_forkserver_preload([name for name in sys.modules if name.startswith(_HEAVY_PACKAGES)])
    with ProcessPoolExecutor(most, context, _set_up, (pictures, context.Barrier(most))) as pool:
        list(pool.map(time.sleep, [0] * most))

        def measure(job: Job, processes: int, seconds: float) -> Measurement:
            before = _batching(job)
            until = time.monotonic() + seconds
            running = [pool.submit(_run, job, index / processes, until) for index in range(processes)]
            timings = np.array([timing for future in running for timing in future.result()])
            images, executions = _batching(job) - before
            counted_s = seconds * (1 - _WARM_UP_SHARE)
            counted = timings[(timings[:, 1] > until - counted_s) & (timings[:, 1] <= until)]
            p50, p99 = np.percentile(np.diff(counted if len(counted) else timings) * 1000, [50, 99]).tolist()
            concurrency = processes * job.in_flight
            return Measurement(
                concurrency, len(counted) / counted_s, p50, p99, float(images / max(1, executions))
            )

        yield measure


def _set_up(pictures: Sequence[bytes], everyone: Any) -> None:
    global _pictures
    _pictures = pictures
    cv2.setNumThreads(1)
    freed_memory.keep_in_this_process()
    everyone.wait(_TIMEOUT_S)  # so that no process is still starting during a measurement


def _run(job: Job, start_share: float, until: float) -> list[Timing]:
    start = int(start_share * len(_pictures))
    return job.run([*_pictures[start:], *_pictures[:start]], until)


def _batching(job: Job) -> Any:
    with tritonclient.grpc.InferenceServerClient(job.url) as client:
        (statistics,) = client.get_inference_statistics(job.model).model_stats
    return np.array([statistics.inference_count, statistics.execution_count])
