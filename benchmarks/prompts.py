"""A model that reads text: served with differing prompts, against its bare engine and `transformers`."""

import multiprocessing
import random
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.comparison import record_bare_engine
from benchmarks.study import CORES, Study, in_own_process, spread
from boxwright.manifest import read_manifest
from boxwright_client import Client
from boxwright_tools.datasets.label_files import COCO

_ENGINE_BATCH, _TRANSFORMERS_BATCH = 16, 8
_PROMPTS_EACH = 3
_NEWCOMER_IN_FLIGHT = 4
_LEAD_S = 0.5  # of load before the counting starts


def race(study: Study) -> None:
    """Each request has its own few of COCO's names. The newcomer's prompts have never been seen."""
    server, seconds = study.server("prompted"), study.options.seconds or 3
    processes = min(study.usual_load, max(1, CORES // 2), 8)
    shares = [len(range(first, study.usual_load, processes)) for first in range(processes)]
    rates: dict[str, list[float]] = {"prompts": [], "prompts-beside-newcomer": [], "prompts-newcomer": []}
    with ProcessPoolExecutor(processes + 1, multiprocessing.get_context("spawn")) as pool:

        def run(with_newcomer: bool, span_s: float) -> tuple[float, float]:
            start = time.monotonic() + _LEAD_S
            ask = partial(_rate, server.grpc_url, server.model, study.pictures[:50], start, start + span_s)
            others = [pool.submit(ask, threads, False) for threads in shares]
            newcomer = pool.submit(ask, _NEWCOMER_IN_FLIGHT, True).result() if with_newcomer else 0.0
            return sum(each.result() for each in others), newcomer

        run(True, max(seconds, 4))  # the processes start, and every front meets every name
        for _ in range(study.turns):
            rates["prompts"].append(run(False, seconds)[0])
            for name, rate in zip(list(rates)[1:], run(True, seconds), strict=True):
                rates[name].append(rate)
    study.keep_serving(())
    for name, runs in rates.items():
        _record(study, name, runs)
    if study.on_gpu:
        _record(
            study, "prompts-engine", in_own_process(_engine_rates, study.folder_of("prompted"), study.turns)
        )
    else:
        record_bare_engine(study, "prompts-engine", "prompted")
    arguments = study.path("prompted"), study.photos, "cuda" if study.on_gpu else "cpu", seconds
    _record(study, "prompts-transformers", [in_own_process(_transformers_rate, *arguments)])
    served, beside, engine, theirs = (
        study.results[f"prompts{name}"]["images_per_second"]
        for name in ("", "-beside-newcomer", "-engine", "-transformers")
    )
    study.record(
        "prompts",
        share_of_engine=round(served / engine, 3),
        times_transformers=round(served / theirs, 1),
        lost_to_newcomer=round(1 - beside / served, 3),
    )


def _record(study: Study, name: str, rates: Sequence[float]) -> None:
    study.record(name, images_per_second=round(median(rates), 2), spread=spread(rates))


def _rate(
    url: str, model: str, files: Sequence[bytes], start: float, stop: float, threads: int, is_new: bool
) -> float:
    """Answers a second between two times of the monotonic clock, which all processes share."""

    def keep_asking(_: int) -> int:
        answered = 0
        while time.monotonic() < stop:
            prompts = random.sample(COCO, _PROMPTS_EACH)
            classes = [f"{each} {uuid.uuid4().hex[:5]}" for each in prompts] if is_new else prompts
            client.detect(model, random.choice(files), classes=classes)
            answered += start <= time.monotonic() < stop
        return answered

    with Client(url, timeout_s=600) as client, ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(keep_asking, range(threads))) / (stop - start)


def _engine_rates(folder: Path, turns: int) -> list[float]:
    from boxwright.cuda.timing import time_network  # needs CUDA's packages

    spans = time_network(read_manifest(folder), folder, [_ENGINE_BATCH] * turns)
    return [_ENGINE_BATCH / seconds for seconds in spans]


def _transformers_rate(folder: Path, photos: Sequence[Path], device: str, seconds: float) -> float:
    """From JPEG files to boxes, in batches, and on a GPU in FP16."""
    import torch
    import transformers
    from PIL import Image

    dtype = torch.float16 if device == "cuda" else torch.float32
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder, dtype=dtype).to(device)
    paths = cycle(photos)

    def detect() -> None:
        pictures = [Image.open(path).convert("RGB") for path in islice(paths, _TRANSFORMERS_BATCH)]
        text = [[f"a photo of a {name}" for name in random.sample(COCO, _PROMPTS_EACH)] for _ in pictures]
        outputs = model(**processor(text=text, images=pictures, return_tensors="pt").to(device, dtype))
        sizes = [picture.size[::-1] for picture in pictures]
        for found in processor.post_process_grounded_object_detection(outputs, 0.12, sizes):
            found["boxes"].cpu()

    with torch.inference_mode():
        detect()
        batches, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            detect()
            batches += 1
    return batches * _TRANSFORMERS_BATCH / elapsed
