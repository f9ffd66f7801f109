"""Beside the headline: other formats, few cores, a larger network, masks, and the time to a first answer."""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import cv2
import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from benchmarks import rival_steps, rivals
from benchmarks.comparison import FULL_HD, TWELVE_MEGAPIXELS, enlarged, record_bare_engine
from benchmarks.servers import Launch, Served, serving
from benchmarks.study import Run, Study
from boxwright.cache import CACHE_VARIABLE
from boxwright.cuda.decoding import SWITCH_VARIABLE
from boxwright_client import Client, contract
from boxwright_tools.measuring.perf_analyzer import Measurement, measure, write_input

_FORMATS = {
    "png": (".png", []),
    "webp": (".webp", [cv2.IMWRITE_WEBP_QUALITY, 90]),
    "progressive": (".jpg", [cv2.IMWRITE_JPEG_PROGRESSIVE, 1, cv2.IMWRITE_JPEG_QUALITY, 95]),
}
_LARGE_PNGS = {"1080p": FULL_HD, "12-megapixel": TWELVE_MEGAPIXELS}
_ONE_LARGE_IN = 10
_PHOTOS = 50  # perf_analyzer reads its whole input at every start
_THREADS_A_PROCESS = 4  # so that sending a large file delays few other requests in the client
_FEW_CORES = 4
_INFER = "/inference.GRPCInferenceService/ModelInfer"


def formats(study: Study) -> None:
    """Files that only the CPU decodes, against the tuned ensemble."""
    servers = study.serve("ensemble", launches={"tuned": rivals.tuned(study)})
    photos = list(map(rival_steps.decode, study.pictures[:_PHOTOS]))
    for name, (suffix, flags) in _FORMATS.items():
        with ThreadPoolExecutor() as pool:
            encoded = pool.map(partial(cv2.imencode, suffix, params=flags), photos)
        files = write_input([file.tobytes() for _, file in encoded], study.scratch / f"{name}.json")
        loads = {
            f"{contender}-{name}": replace(study.load(server, study.usual_load), input_file=files)
            for contender, server in servers.items()
        }
        for load in loads.values() if name == "png" else ():
            measure(load)  # the first format warms the servers up
        study.in_turns(loads)


def mixed(study: Study) -> None:
    """The latency of JPEGs alone, and when every tenth request is a large PNG."""
    server, jpegs = study.server("ensemble"), study.pictures[:_PHOTOS]
    larges: dict[str, bytes | None] = {"jpegs-alone": None}
    for name, size in _LARGE_PNGS.items():
        (photo,) = enlarged(jpegs[:1], size)
        larges[f"jpegs-among-{name}-pngs"] = cv2.imencode(".png", rival_steps.decode(photo))[1].tobytes()
    processes = max(1, study.usual_load // _THREADS_A_PROCESS)

    def run(large: bytes | None, seconds: float = 2 * study.seconds) -> Measurement:
        send = partial(_time_jpegs, server.grpc_url, server.model, jpegs, large, seconds)
        latencies = np.concatenate(list(pool.map(send, range(processes))))
        p50, p99 = np.percentile(1000 * latencies, [50, 99]).tolist()
        return Measurement(study.usual_load, len(latencies) / seconds, p50, p99, mean_batch=0)

    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        runs: dict[str, Run] = {name: partial(run, large) for name, large in larges.items()}
        run(list(larges.values())[-1])  # starts the clients, and grows the server's buffers
        study.in_turns(runs)


def _time_jpegs(
    url: str, model: str, jpegs: list[bytes], large: bytes | None, seconds: float, process: int
) -> list[float]:
    """Each thread sends one request after another. The messages are made beforehand."""
    messages = [_message(model, file) for file in jpegs]
    large_message = _message(model, large) if large else None

    def send(thread: int) -> list[float]:
        latencies = []
        # A connection of its own, as separate clients have. A large file would hold up a shared one.
        with grpc.insecure_channel(url, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            infer = channel.unary_unary(_INFER)
            infer(messages[0])
            ends_at = time.perf_counter() + seconds
            for number in count(process * _THREADS_A_PROCESS + thread):
                if (sent_at := time.perf_counter()) > ends_at:
                    break
                if large_message and number % _ONE_LARGE_IN == 0:
                    infer(large_message)
                else:
                    infer(messages[number % len(messages)])
                    latencies.append(time.perf_counter() - sent_at)
        return latencies

    with ThreadPoolExecutor(_THREADS_A_PROCESS) as threads:
        return [each for own in threads.map(send, range(_THREADS_A_PROCESS)) for each in own]


def _message(model: str, file: bytes) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name=contract.IMAGE, datatype="BYTES", shape=[1, 1])
    request.raw_input_contents.append(serialize_byte_tensor(np.array([file], object)).item())
    return bytes(request.SerializeToString())


def four_cores(study: Study) -> None:
    """The server held to four cores, with the JPEG engines and without. The clients may use any."""
    held = replace(study.launch("ensemble"), cores=sorted(os.sched_getaffinity(0))[:_FEW_CORES])
    launches = {
        "four-cores": held,
        "four-cores-no-jpeg-engines": replace(held, environment={SWITCH_VARIABLE: "off"}),
    }
    _race(study, study.serve(launches=launches))


def masks(study: Study) -> None:
    servers = study.serve("ensemble", "segmenter")
    _race(study, {"boxes": servers["ensemble"], "masks": servers["segmenter"]})


def _race(study: Study, servers: dict[str, Served]) -> None:
    loads = {name: study.load(server, study.usual_load) for name, server in servers.items()}
    for load in loads.values():
        measure(load)
    study.in_turns(loads)


def medium(study: Study) -> None:
    """A network that keeps the GPU busy, against its bare engine on square pictures."""
    server = study.server("medium")
    on_photos = study.load(server, 4 * study.usual_load, 2 * study.seconds)
    large = write_input(enlarged(study.pictures[:_PHOTOS], FULL_HD), study.scratch / "medium-1080p.json")
    measure(on_photos)
    study.in_turns({"medium": on_photos, "medium-1080p": replace(on_photos, input_file=large)})
    study.record("medium", **server.memory())
    record_bare_engine(study, "medium-engine", "medium-batch-32")


def first_answer(study: Study) -> None:
    """From starting `serve` to an answer: with an empty cache, and again with the cache that this left."""
    for name in ("ensemble", *study.others(["ensemble"])):
        with tempfile.TemporaryDirectory(dir=study.scratch) as cache:
            launch = replace(study.launch(name), environment={CACHE_VARIABLE: cache})
            seconds = {state: _seconds_to_answer(launch, study.photos[0]) for state in ("cold_s", "warm_s")}
        study.record(f"{name}-first-answer", **seconds)


def _seconds_to_answer(launch: Launch, photo: Path) -> float:
    with serving(launch) as server, Client(server.grpc_url) as client:
        client.detect(server.model, photo)
        return round(time.monotonic() - server.started_at, 1)
