"""One detector on pictures: the race against its rivals, the limits of the hardware, and its memory."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import onnx
import onnxruntime
import tritonclient.grpc

from benchmarks import rival_steps, rivals
from benchmarks.clients import keep_freed_memory
from benchmarks.servers import Served, serving
from benchmarks.study import CORES, LAYOUTS, SIDE, Run, Setting, Study, in_own_process, spread
from boxwright.cpu.network import CpuNetwork
from boxwright.cuda.decoding import SWITCH_VARIABLE
from boxwright.manifest import read_manifest
from boxwright_client import BoxwrightError, Client, contract
from boxwright_tools import evaluation
from boxwright_tools.evaluation.served_model import DatasetFiles, judge
from boxwright_tools.measuring.perf_analyzer import Measurement, measure, write_input

_COUNTED_PICTURES = 16
_BATCH = 32  # of the bare engine and decoder
FULL_HD, TWELVE_MEGAPIXELS = (1920, 1080), (4000, 3000)
_LARGE_PICTURES, _LARGE_IN_FLIGHT, _REST_S = 500, 32, 60

PictureSets = dict[str, list[bytes]]


def race(study: Study) -> None:
    """Every contender at every load. All are served at once and take turns, since a host's speed drifts."""
    parts, launches = study.options.parts, {}
    if "no-jpeg-engines" in parts:
        launches["no-jpeg-engines"] = replace(study.launch("ensemble"), environment={SWITCH_VARIABLE: "off"})
    for name, write in (("tuned", rivals.tuned), ("nothing", rivals.nothing)):
        if name in parts:
            with study.attempting(name):
                launches[name] = write(study)
    layouts = [layout for layout in LAYOUTS if layout in parts]
    servers = study.serve(*layouts, *study.others(layouts), launches=launches)
    for name, server in servers.items():
        with study.attempting(f"warming {name}"):
            if name != "nothing":
                study.record(name, detections=_count_detections(server, study.pictures[:_COUNTED_PICTURES]))
            measure(study.load(server, 128 if study.on_gpu else 2))  # enough to reach every instance
    for count in study.loads:
        study.in_turns({f"{name}@{count}": study.load(server, count) for name, server in servers.items()})
    for name, server in servers.items():
        with study.attempting(f"{name}'s memory and AP"):
            study.record(name, **server.memory())
            if study.options.annotations and name not in ("tuned", "nothing"):
                study.record(name, ap=_ap(server, study.path("images"), study.options.annotations))


def _count_detections(server: Served, pictures: Sequence[bytes]) -> int:
    """It shows that the contenders do the same job."""
    total = 0
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        for picture in pictures:
            sent = tritonclient.grpc.InferInput(contract.IMAGE, [1, 1], "BYTES")
            sent.set_data_from_numpy(np.array([[picture]], object))
            total += client.infer(server.model, [sent], client_timeout=60).as_numpy(contract.NUM_DETS).item()
    return total


def _ap(server: Served, images: Path, annotations: Path) -> float:
    thresholds = contract.Parameters(evaluation.SCORE_THRESHOLD, max_detections=contract.SCORED_DETECTIONS)
    with Client(server.grpc_url) as client:
        outcome = judge(client, server.model, DatasetFiles(images, annotations), thresholds)
    return round(float(outcome.report()["box"]["ap"]), 4)


def on_1080p(study: Study) -> None:
    input_file = write_input(enlarged(study.pictures, FULL_HD), study.scratch / "1080p.json")
    load = study.load(study.server("fused"), study.loads[-1])
    study.in_turns({"fused-1080p": replace(load, input_file=input_file)})


def enlarged(pictures: Sequence[bytes], size_wh: tuple[int, int]) -> list[bytes]:
    resized = (
        cv2.resize(rival_steps.decode(each), size_wh, interpolation=cv2.INTER_CUBIC) for each in pictures
    )
    return [cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes() for pixels in resized]


def limits(study: Study) -> None:
    """The bare engine and the bare decoder."""
    record_bare_engine(
        study, "engine", "batch-32", decoder=study.pictures, decoder_1080p=enlarged(study.pictures, FULL_HD)
    )


def record_bare_engine(study: Study, name: str, build: str, **picture_sets: list[bytes]) -> None:
    """It also records the bare decoder's rate on each set of pictures."""
    bare_rates = _gpu_rates if study.on_gpu else _cpu_rates
    for key, rates in in_own_process(bare_rates, study.folder_of(build), picture_sets, study.turns).items():
        figures = {"images_per_second": round(median(rates), 2), "spread": spread(rates)}
        study.record(name if key == "engine" else key.replace("_", "-"), **figures)


def _gpu_rates(folder: Path, picture_sets: PictureSets, turns: int) -> dict[str, list[float]]:
    from boxwright.cuda.timing import time_decoder, time_network  # needs CUDA's packages

    engine = [_BATCH / seconds for seconds in time_network(read_manifest(folder), folder, [_BATCH] * turns)]
    return {"engine": engine} | _each(partial(time_decoder, batch=_BATCH, seconds=0.5), picture_sets, turns)


def _cpu_rates(folder: Path, picture_sets: PictureSets, turns: int) -> dict[str, list[float]]:
    detector = read_manifest(folder).detector
    network, pixels = CpuNetwork(detector, folder), np.zeros(detector.pixels.shape, np.uint8)

    def infer(_: bytes) -> object:
        return network.run_one(pixels, (0, 0, 1, 1), contract.Parameters())

    engine = _each(partial(_rate, infer), {"engine": [b""] * _BATCH}, turns)
    return engine | _each(partial(_rate, rival_steps.decode), picture_sets, turns)


def _each(
    rate: Callable[[list[bytes]], float], picture_sets: PictureSets, turns: int
) -> dict[str, list[float]]:
    return {name: [rate(pictures) for _ in range(turns)] for name, pictures in picture_sets.items()}


def _rate(work: Callable[[bytes], object], pictures: Sequence[bytes]) -> float:
    started = time.perf_counter()
    for picture in pictures:
        work(picture)
    return len(pictures) / (time.perf_counter() - started)


def send_large_pictures(study: Study) -> None:
    photos = enlarged(study.pictures[:8], TWELVE_MEGAPIXELS)
    for name, server in study.serve(*LAYOUTS).items():
        before = server.memory()
        with Client(server.grpc_url) as client, ThreadPoolExecutor(_LARGE_IN_FLIGHT) as pool:
            list(pool.map(partial(client.detect, name), islice(cycle(photos), _LARGE_PICTURES)))
        study.record(f"{name}-large", before=before, peak=server.memory())


def memory_after_rest(study: Study) -> None:
    servers = study.serve(*LAYOUTS)
    first_sent_at = min(study.recorded_at[f"{name}-large"] for name in servers)
    if any(server.started_at > first_sent_at for server in servers.values()):
        raise BoxwrightError("the servers that had the large pictures were stopped after a failure")
    time.sleep(max(0.0, first_sent_at + _REST_S - time.monotonic()))
    for name, server in servers.items():
        study.record(f"{name}-large", after=server.memory())


def three_models(study: Study) -> None:
    """Three copies in the default layout, against one of them alone with as many requests in flight."""
    three, in_flight = ("a", "b", "c"), study.loads[-1]
    launch = study.launch_together(dict.fromkeys(three, "ensemble"))
    with serving(launch) as server, ThreadPoolExecutor(len(three)) as pool:

        def run(models: tuple[str, ...]) -> Measurement:
            load = study.load(server, max(1, in_flight // len(models)), 2 * study.seconds)
            runs = list(pool.map(measure, [replace(load, model=name) for name in models]))
            slowest = max(runs, key=lambda run: run.p99_ms)
            rate = sum(run.images_per_second for run in runs)
            return Measurement(in_flight, rate, slowest.p50_ms, slowest.p99_ms, slowest.mean_batch)

        study.in_turns({"three-models": partial(run, three), "one-of-three": partial(run, three[:1])})
        study.record("three-models", **server.memory())


def jetson(study: Study) -> None:
    """The memory of a repository for a Jetson, served on this machine."""
    for name, server in study.serve("jetson", *study.others(["jetson"])).items():
        measure(study.load(server, 8))
        study.record(name, **server.memory())


def restart(study: Study) -> None:
    """From killing the default layout's runner to the next answer, for a client with default settings."""
    server = study.server("ensemble")
    (runner,) = (process for process in server.family() if "boxwright.runner" in process.cmdline())
    with Client(server.grpc_url) as client:
        client.detect(server.model, study.pictures[0])
        started = time.monotonic()
        runner.kill()
        client.detect(server.model, study.pictures[0])
    study.record("restart", seconds=round(time.monotonic() - started, 1))


def on_the_cpu(study: Study) -> None:
    """Both layouts served on the CPU, against a bare loop of OpenCV and ONNX Runtime."""
    keep_freed_memory()

    def served(server: Served, setting: Setting, seconds: float) -> Measurement:
        return measure(study.load(server, setting["concurrency"], seconds))

    session = _session(study.path("model"))
    runs: dict[str, Run] = {"cpu-bare-loop": partial(_bare_loop, session, study.pictures, study.seconds)}
    for name, server in study.serve("cpu-ensemble", "cpu-fused").items():
        trial = partial(served, server)
        runs[name] = partial(trial, study.search(name, {"concurrency": [1, 2, 4]}, trial), study.seconds)
    study.in_turns(runs)


def _session(graph: Path) -> onnxruntime.InferenceSession:
    """Its height and width are fixed, as ours are: runtimes are slower when those may vary."""
    model = onnx.load(graph)
    for side in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_value = SIDE
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES  # its own count goes by the host, not by the container
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _bare_loop(
    session: onnxruntime.InferenceSession, pictures: Sequence[bytes], seconds: float
) -> Measurement:
    ends: list[float] = []  # the first picture is a warm-up
    for picture in cycle(pictures):
        tensor, size = rival_steps.preprocess(picture, SIDE)
        rival_steps.postprocess(session.run(None, {"images": tensor})[0], size, SIDE)
        ends.append(time.perf_counter())
        if ends[-1] - ends[0] >= seconds:
            break
    p50, p99 = np.percentile(1000 * np.diff(ends), [50, 99]).tolist()
    return Measurement(1, (len(ends) - 1) / (ends[-1] - ends[0]), p50, p99, mean_batch=1)
