"""What perf_analyzer cannot see: the time inside each stage, and GPU memory."""

import re
import shutil
import subprocess
import urllib.request
from collections import defaultdict
from collections.abc import Collection
from http.client import HTTPException
from typing import NamedTuple

from boxwright.sizing import MIB
from boxwright_client.errors import BoxwrightError
from boxwright_client.server_urls import without_login


class MetricsReading(NamedTuple):
    """One model's running totals, and the memory in use on all of the server's GPUs."""

    images: float
    stage_seconds: dict[str, float]
    gpu_memory_mib: float | None
    batches: float
    # Of the requests that the backend's own queue held: their wait, and the time from then to their answers.
    queue_us: float
    queued_work_us: float


def read_metrics(url: str, model: str) -> MetricsReading:
    """`url` is Triton's metrics address, as HOST:PORT or in full."""
    url = without_login(url)
    address = url if "://" in url else f"http://{url}"
    address = address.rstrip("/").removesuffix("/metrics") + "/metrics"
    try:
        with urllib.request.urlopen(address, timeout=5) as reply:
            return parse_metrics(reply.read().decode(), model)
    except (OSError, HTTPException, ValueError) as error:
        raise BoxwrightError(f"cannot read the metrics at {address}: {error}") from error


def parse_metrics(text: str, model: str) -> MetricsReading:
    totals: defaultdict[str, float] = defaultdict(float)
    stage_seconds, gpu_bytes = {}, []
    for name, label_text, value in re.findall(r"^(\w+)\{(.*)\} (\S+)$", text, re.MULTILINE):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', label_text))
        if name == "nv_gpu_memory_used_bytes":
            gpu_bytes.append(float(value))
        elif labels.get("model") == model and name == "boxwright_stage_seconds_total":
            stage_seconds[labels["stage"]] = float(value)
        elif labels.get("model") == model:
            totals[name.removeprefix("boxwright_")] += float(value)
    images, batches = totals["images_total"], totals["batch_size_count"]
    queued = totals["queue_microseconds_total"], totals["queued_work_microseconds_total"]
    return MetricsReading(
        images, stage_seconds, sum(gpu_bytes) / MIB if gpu_bytes else None, batches, *queued
    )


def with_queued_time(
    server_ms: dict[str, float], before: MetricsReading, after: MetricsReading
) -> dict[str, float]:
    """Adds the time of requests that the backend's own queue held, which Triton's statistics do not see."""
    images, times = max(1, after.images - before.images), dict(server_ms)
    first_step = "preprocess" if "preprocess" in times else "compute"
    times["queue"] += (after.queue_us - before.queue_us) / 1000 / images
    times[first_step] += (after.queued_work_us - before.queued_work_us) / 1000 / images
    return times


def mean_batch(before: MetricsReading, after: MetricsReading) -> float | None:
    """The mean size of the runner's batches between two readings. They are not Triton's batches."""
    batches = after.batches - before.batches
    return (after.images - before.images) / batches if batches else None


def stage_ms_per_image(before: MetricsReading, after: MetricsReading) -> dict[str, float]:
    images = after.images - before.images
    spent = {
        stage: total - before.stage_seconds.get(stage, 0) for stage, total in after.stage_seconds.items()
    }
    return {stage: 1000 * seconds / images for stage, seconds in spent.items() if seconds > 0 and images > 0}


def local_gpu_memory_mib() -> float | None:
    """Memory in use on this machine's GPUs, or None where it has none."""
    used = [int(mib) for (mib,) in _ask_the_driver("--query-gpu=memory.used")]
    return float(sum(used)) if used else None


def gpu_memory_mib_of(pids: Collection[int]) -> int:
    """These processes' GPU memory. It is 0 in a container, where the driver knows other process ids."""
    rows = _ask_the_driver("--query-compute-apps=pid,used_memory")
    return sum(int(mib) for pid, mib in rows if int(pid) in pids)


def _ask_the_driver(query: str) -> list[list[str]]:
    """Asks nvidia-smi, and gives the rows that hold only numbers."""
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    rows = (line.strip().split(", ") for line in answer.splitlines())
    return [row for row in rows if all(map(str.isdigit, row))]
