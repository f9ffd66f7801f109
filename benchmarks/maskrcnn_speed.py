"""Served Mask R-CNN ResNet-50 against torchvision's own FP16 model. docs/speed.md has the method."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import cv2
import numpy as np
import torch
import typer
from comparison.servers import Launch, python_for, serving
from comparison.study import REPEATS
from msgspec import structs
from torch import nn
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn

from boxwright.manifest import Layout
from boxwright_client import BoxwrightError, Client
from boxwright_client.contract import Thresholds
from boxwright_tools import repository
from boxwright_tools.console import log, out
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.measuring.perf_analyzer import Load, find_perf_analyzer, measure, write_input

NAME = "maskrcnn"
# perf_analyzer cannot send fractions, so both sides use a request's default thresholds.
THRESHOLDS = Thresholds(max_detections=100)  # torchvision's, and so the served model's
PICTURES, HEIGHT, WIDTH = 16, 800, 1333
TORCHVISION_BATCHES = (1, 2, 4, 8, 16)


def photographs(folder: Path, height: int, width: int) -> list[bytes]:
    """JPEGs stretched to one size, so that both sides give their networks the same number of pixels."""
    resized = (cv2.resize(cv2.imread(str(path)), (width, height)) for path in list_images(folder)[:PICTURES])
    return [cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes() for picture in resized]


def as_tensor(jpeg: bytes, device: str) -> torch.Tensor:
    rgb = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    return torch.from_numpy(rgb).to(device).permute(2, 0, 1) / 255


def standardise_layers(model: MaskRCNN, picture: torch.Tensor) -> None:
    """Give each layer's output on `picture` a spread of one. As initialised, the network overflows FP16."""

    def standardise(layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        mean = output.transpose(0, 1).flatten(1).mean(dim=1)
        spread = (output.transpose(0, 1).flatten(1) - mean[:, None]).std()
        layer.weight /= spread
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - mean) / spread)
        hooks.pop(layer).remove()
        return layer(*inputs)

    weighted = (m for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d | nn.Linear))
    hooks = {layer: layer.register_forward_hook(standardise) for layer in weighted}
    threshold, model.roi_heads.score_thresh = model.roi_heads.score_thresh, 0.0
    model.eval()([picture])
    model.roi_heads.score_thresh = threshold
    model.rpn.head.bbox_pred.weight *= 0.2
    model.rpn.head.bbox_pred.bias *= 0.2


def busy_model(picture: torch.Tensor) -> MaskRCNN:
    """Untrained weights, scaled so that any photograph gives 100 detections of everyday sizes."""
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(
        weights_backbone=None,
        min_size=picture.shape[1],
        max_size=picture.shape[2],
        box_score_thresh=THRESHOLDS.score_threshold,
        box_nms_thresh=THRESHOLDS.iou_threshold,
    ).to(picture.device)
    model.requires_grad_(False)
    standardise_layers(model, picture)
    # Left alone, most proposals would be 32-pixel anchors, whose masks cost next to nothing to paste.
    model.rpn.head.bbox_pred.bias.view(-1, 4)[:, 2:] += math.log(4 * picture.shape[2] / WIDTH)
    model.roi_heads.box_predictor.cls_score.weight *= 3
    model.roi_heads.box_predictor.cls_score.bias *= 3
    return model


def require_full_load(counts: list[int], side: str) -> None:
    if set(counts) != {THRESHOLDS.max_detections}:
        raise BoxwrightError(
            f"{side} gave {counts} masks a picture, not {THRESHOLDS.max_detections} for each"
        )


def time_torchvision(model: MaskRCNN, batch: list[torch.Tensor], seconds: float) -> float:
    """Images a second. Pictures start on the device, decoded, and masks stay there."""
    on_gpu = batch[0].is_cuda
    with torch.inference_mode(), torch.autocast("cuda", torch.float16, enabled=on_gpu):
        require_full_load([len(found["masks"]) for found in model(batch)], "torchvision")
        images, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            images += len(model(batch))
            if on_gpu:
                torch.cuda.synchronize()
    return images / (time.perf_counter() - start)


def build(weights: Path, folder: Path, options: Sequence[str], other: Path | None) -> dict[str, Launch]:
    """Each layout with its defaults, and another Python's `fused`. All serve the graphs of one build."""

    def boxwright(python: Path, repo: str, *words: str) -> None:
        command = [str(python), "-m", "boxwright_tools", *words, f"--repo={folder / repo}"]
        subprocess.run(command, stdout=sys.stderr, check=True)

    ours = Path(sys.executable)
    boxwright(other or ours, "built", "build", str(weights), f"--name={NAME}", "--layout=fused", *options)
    built = repository.open_model(folder / "built", NAME)
    launches = {"other-fused": Launch(folder / "built", NAME, other)} if other else {}
    layouts: tuple[Layout, ...] = ("ensemble", "fused")
    for layout in layouts:
        settings = built.manifest.serving
        usual = repository.default_serving(
            layout, settings.device, "server", settings.lane_batch or None, built
        )
        repository.publish(
            folder / layout, NAME, replace(built, manifest=structs.replace(built.manifest, serving=usual))
        )
        launches[layout] = Launch(folder / layout, NAME)
    return launches


def time_served(
    launches: dict[str, Launch], jpegs: list[bytes], folder: Path, seconds: float
) -> dict[str, Any]:
    """They take turns, and each figure is a median."""
    inputs = write_input(jpegs, folder / "input.json")
    with serving(launches) as servers:
        for server in servers.values():
            with Client(server.grpc_url) as client:
                answers = list(client.detect_many(NAME, jpegs))
            require_full_load([len(found.masks or ()) for found in answers], "the server")
        loads = [Load(server.grpc_url, NAME, inputs, 2 * len(jpegs), seconds) for server in servers.values()]
        rounds = [[measure(load).images_per_second for load in loads] for _ in range(REPEATS)]
        return {
            name: {"images_per_second": median(rates), "runs": rates, **server.memory()}
            for (name, server), rates in zip(servers.items(), zip(*rounds, strict=True), strict=True)
        }


def main(
    images: Annotated[Path, typer.Option(help="A folder of photographs.")],
    seconds: Annotated[float, typer.Option(help="For each run.")] = 5,
    max_batch: int | None = None,
    fused_only: bool = False,
    against: Annotated[
        Path | None, typer.Option(help="Another checkout of Boxwright, as a contender.")
    ] = None,
    rehearse: Annotated[bool, typer.Option(help="Check the script: tiny pictures, FP32, no GPU.")] = False,
) -> None:
    find_perf_analyzer()
    height, width, device = (64, 96, "cpu") if rehearse else (HEIGHT, WIDTH, "cuda")
    jpegs = photographs(images, height, width)[: 2 if rehearse else None]
    pictures = [as_tensor(jpeg, device) for jpeg in jpegs]
    model = busy_model(pictures[0])
    batches = (size for size in TORCHVISION_BATCHES if size <= len(pictures))
    rival = {size: time_torchvision(model, pictures[:size], seconds / 3) for size in batches}
    log.print(f"torchvision, images/s by batch size: {rival}")
    hardware = "CPU" if rehearse else torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.save(model.cpu().state_dict(), folder / "model.pth")
        torch.cuda.empty_cache()
        options = ["--labels=coco", f"--size={height}x{32 * math.ceil(width / 32)}"]
        options += [
            f"--device={'cpu' if rehearse else 'gpu'}",
            *([f"--max-batch={max_batch}"] if max_batch else []),
        ]
        launches = build(
            folder / "model.pth", folder, options, against and python_for(against, folder / "other")
        )
        wanted = {name: launch for name, launch in launches.items() if "fused" in name or not fused_only}
        served = time_served(wanted, jpegs, folder, seconds)
    out.print(json.dumps({"hardware": hardware, "torchvision_by_batch": rival, **served}))


if __name__ == "__main__":
    typer.run(main)
