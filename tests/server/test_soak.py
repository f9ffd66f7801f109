"""Many clients, mixed sizes and thresholds, some bad input: no wrong answer, and no growth in memory."""

import multiprocessing
import os
import re
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc

from boxwright.manifest import Serving
from boxwright_tools.measuring.server_metrics import gpu_memory_mib_of, local_gpu_memory_mib
from boxwright_tools.repository import default_serving
from tests.server.traffic import make_case, run_clients, send_all
from tests.support.graphs import blob_detector
from tests.support.server import serving

CLIENTS = 32
ON_GPU = pytest.mark.gpu


def model_for(layout, device, masks=True):
    if device == "gpu":
        chosen = default_serving(layout, "gpu", "server", None, blob_detector(masks=masks))
    else:
        chosen = Serving(
            layout=layout, instances=dict.fromkeys(["fused", "preprocess", "engine"], 2), max_batch=8
        )
    return blob_detector(masks=masks, serving=chosen)


def own_kib(process):
    """Without the pages of libraries, which Linux reads in and drops as it likes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    parts = re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status, re.MULTILINE)
    return sum(map(int, parts)) or process.memory_info().rss >> 10  # a sandbox's kernel may not split it


def memory_in_use(server, device):
    triton = psutil.Process(server.pid)
    family = [triton, *triton.children(recursive=True)]
    used = {"host": sum(map(own_kib, family)) >> 10}
    if device == "gpu":
        # In a container nvidia-smi cannot tell which processes are ours, so there it is the whole card's.
        used["gpu"] = gpu_memory_mib_of({process.pid for process in family}) or local_gpu_memory_mib()
        assert used["gpu"], "nvidia-smi shows no memory in use"
    return used


@pytest.mark.timeout(600)
@pytest.mark.parametrize("layout", ["fused", "ensemble"])
@pytest.mark.parametrize(
    ("device", "requests", "masks"),
    [
        ("cpu", 2_560, True),
        pytest.param("cpu", 20_480, True, marks=pytest.mark.slow),
        pytest.param("gpu", 200_000, False, marks=ON_GPU, id="gpu-boxes"),
        pytest.param("gpu", 200_000, True, marks=ON_GPU, id="gpu-masks"),
    ],
)
def test_soak_gives_no_wrong_answer_and_holds_its_memory(tmp_path, layout, device, requests, masks):
    processes = 8 if len(os.sched_getaffinity(0)) >= 8 else 2
    teams = [range(first, CLIENTS, processes) for first in range(processes)]
    each, warm_up = requests // CLIENTS, min(320, requests // CLIENTS)
    spawning = multiprocessing.get_context("spawn")

    with (
        ProcessPoolExecutor(processes, spawning) as pool,
        serving(tmp_path, {"blobs": model_for(layout, device, masks)}) as server,
    ):

        def send(count, in_flight):
            runs = [
                pool.submit(run_clients, server.grpc_url, "blobs", team, count, in_flight, masks)
                for team in teams
            ]
            return sum((run.result() for run in runs), Counter())

        # Deep queues bring buffers and allocators to their high-water marks in few requests.
        assert send(warm_up, in_flight=8) == {"right": warm_up * CLIENTS}
        before, start = memory_in_use(server, device), time.monotonic()
        verdicts = send(each, in_flight=4)
        seconds, after = time.monotonic() - start, memory_in_use(server, device)
        with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
            steps = client.get_inference_statistics().model_stats

    print(f"\n{layout}, {device}: {dict(verdicts)}, {requests / seconds:.0f}/s, MiB {before} -> {after}")
    assert verdicts == {"right": requests}
    assert all(after[kind] <= 1.05 * before[kind] for kind in before), (before, after)
    batched = {step.name for step in steps if step.execution_count < step.inference_count}
    assert batched >= ({"blobs"} if layout == "fused" else {"blobs_v1_preprocess", "blobs_v1_engine"})


@ON_GPU
def test_requests_for_boxes_alone_do_not_starve_those_for_masks(tmp_path):
    cases = [make_case("blobs", number, mask_share=0.5) for number in range(256)]
    with serving(tmp_path, {"blobs": model_for("ensemble", "gpu")}) as server:
        assert send_all(server.grpc_url, cases, count=2048, in_flight=256) == {"right": 2048}
