"""The GPU memory of a fused model's two kinds of process, after full batches of 1080p."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from boxwright.hub.process import HubProcess
from boxwright.hub.relay import Relay
from boxwright.hub.sockets import hub_name
from boxwright.manifest import Limits, read_manifest
from boxwright.pictures import admit
from boxwright.pipeline import open_pipeline
from boxwright_client.contract import Thresholds
from boxwright_tools.measuring.server_metrics import local_gpu_memory_mib
from boxwright_tools.repository import default_lanes, open_model
from comparison.builds import in_own_process
from comparison.study import REPEATS, Study

_BATCH = 32  # the size at which the target is stated


def gpu_gb() -> float:
    """In use on the whole card, CUDA contexts included."""
    return (local_gpu_memory_mib() or 0) * 2**20 / 1e9


def memory(study: Study) -> None:
    if not study.on_gpu:
        return
    fused, folder = open_model(study.scratch / "fused", "fused"), study.scratch / "memory"
    serving = replace(fused.manifest.serving, max_batch=_BATCH)
    serving = replace(serving, lanes=default_lanes(serving, fused))
    folder.mkdir()
    dataclasses.replace(fused, manifest=replace(fused.manifest, serving=serving)).save(folder)
    batch = (study.pictures_1080p * _BATCH)[:_BATCH]
    gained = {"worker_gb": round(in_own_process(_worker_gb, folder, batch), 3)}
    if serving.has_hub:
        gained["hub_gb"] = round(_hub_gb(folder, batch), 3)
    study.record("instance", gpu_gb=max(gained.values()) or None, **gained, max_batch=_BATCH)


def _worker_gb(folder: Path, batch: Sequence[bytes]) -> float:
    before = gpu_gb()
    with open_pipeline(folder) as pipeline:
        for _ in range(REPEATS):
            pipeline.detect(batch)
        return gpu_gb() - before


def _hub_gb(folder: Path, batch: Sequence[bytes]) -> float:
    name, before = hub_name(folder, 0), gpu_gb()
    pictures = [admit(picture, Limits()) for picture in batch]

    def send() -> None:
        with closing(Relay(name)) as relay:
            for _ in range(REPEATS):
                relay.run_batch(pictures, [Thresholds()] * len(batch), [False] * len(batch))

    senders = 2 * read_manifest(folder).serving.lanes  # enough to fill every lane
    with closing(HubProcess(name, folder, 0)) as hub, ThreadPoolExecutor(senders) as pool:
        hub.wait_until_ready()
        for sending in [pool.submit(send) for _ in range(senders)]:
            sending.result()
        return gpu_gb() - before
