"""The bound's work: decoding and the network, with no letterbox, NMS or checks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from boxwright.cpu.network import CpuNetwork
from boxwright.hub.process import HubProcess
from boxwright.hub.relay import Relay
from boxwright.hub.sockets import hub_name
from boxwright.jpeg import read_header_and_layout
from boxwright.manifest import read_manifest
from boxwright.pictures import Picture
from boxwright_client.contract import Thresholds

Work = Callable[[Sequence[bytes]], None]


_HUBS: list[HubProcess] = []  # a hub ends when its handle is collected


def open_bare_work(folder: Path, starts_hub: bool = False) -> Work:
    serving = read_manifest(folder).serving
    if serving.device == "gpu":
        return _relayed_work(folder, starts_hub) if serving.has_hub else _gpu_work(folder)
    network = cpu_network(folder)

    def work(pictures: Sequence[bytes]) -> None:
        cpu_decode(pictures)
        network(pictures)

    return work


def unchecked(jpeg: bytes) -> Picture:
    """The header is read only because the decoder must be told the size."""
    return Picture(jpeg, 0, is_plain_jpeg=True, jpeg_layout=read_header_and_layout(jpeg)[1])


def _relayed_work(folder: Path, starts_hub: bool) -> Work:
    name = hub_name(folder, 0)
    relay = Relay(name)
    if starts_hub:
        _HUBS.append(HubProcess(name, folder, 0, "comparison.bare_hub"))
        _HUBS[-1].wait_until_ready()

    def work(pictures: Sequence[bytes]) -> None:
        relay.run_batch(
            list(map(unchecked, pictures)), [Thresholds()] * len(pictures), [False] * len(pictures)
        )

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
    from boxwright.cuda.decoding.decoder import Decoder
    from boxwright.cuda.workspace import CudaWorkspace

    manifest = read_manifest(folder)
    workspace = CudaWorkspace(manifest, folder, "engine", 0)
    decoder = Decoder(
        workspace.stream, manifest.serving.limits.decode_budget_bytes, manifest.serving.max_batch
    )

    def work(pictures: Sequence[bytes]) -> None:
        workspace.stream.activate()
        decoder.decode([unchecked(picture) for picture in pictures])
        with workspace.turn(len(pictures)):
            workspace.network.replay(len(pictures))
            workspace.stream.synchronize()

    return work
