"""The bound's work: decoding and the network, with no letterbox, NMS or checks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from boxwright.cpu.network import CpuNetwork
from boxwright.manifest import read_manifest
from boxwright.pictures import Picture
from boxwright_client.contract import Thresholds

Work = Callable[[Sequence[bytes]], None]


def open_bare_work(folder: Path) -> Work:
    if read_manifest(folder).serving.device == "gpu":
        return _gpu_work(folder)
    network = cpu_network(folder)

    def work(pictures: Sequence[bytes]) -> None:
        cpu_decode(pictures)
        network(pictures)

    return work


def cpu_decode(pictures: Sequence[bytes]) -> None:
    for picture in pictures:
        cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR)


def cpu_network(folder: Path) -> Work:
    manifest = read_manifest(folder)
    recipe = manifest.detector.recipe
    network = CpuNetwork(manifest.detector, folder, manifest.serving.instances.get("fused", 1))
    pixels = np.full((recipe.height, recipe.width, 3), recipe.pad, np.uint8)

    def run(pictures: Sequence[bytes]) -> None:
        for _ in pictures:
            network.run_one(pixels, (0, 0, recipe.width, recipe.height), Thresholds())

    return run


def _gpu_work(folder: Path) -> Work:
    from boxwright.cuda.decoder import Decoder
    from boxwright.cuda.workspace import CudaWorkspace

    manifest = read_manifest(folder)
    workspace = CudaWorkspace(manifest, folder, "engine", 0)
    decoder = Decoder(
        workspace.stream, manifest.serving.limits.decode_budget_bytes, manifest.serving.max_batch
    )

    def work(pictures: Sequence[bytes]) -> None:
        workspace.stream.activate()
        decoder.decode([Picture(picture, 0, is_plain_jpeg=True) for picture in pictures])
        with workspace.turn(len(pictures)):
            workspace.network.replay(len(pictures))
            workspace.stream.synchronize()

    return work
