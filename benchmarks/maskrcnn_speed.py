"""Served Mask R-CNN ResNet-50 against torchvision's own FP16 model. docs/masks.md has the method."""

import json
import math
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import torch
import typer
from msgspec import structs
from torch import nn
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn

from boxwright.manifest import Layout
from boxwright_client import BoxwrightError, Client
from boxwright_client.contract import Thresholds
from boxwright_tools import repository
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.console import log, out
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.measuring.perf_analyzer import Load, find_perf_analyzer, measure, write_input
from boxwright_tools.prepared import Prepared
from boxwright_tools.prepared.source_options import SourceOptions
from boxwright_tools.server import running_server

NAME = "maskrcnn"
# perf_analyzer cannot send fractions, so both sides use a request's default thresholds.
THRESHOLDS = Thresholds()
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


def time_served(prepared: Prepared, jpegs: list[bytes], folder: Path, seconds: float) -> dict[str, Any]:
    serving = prepared.manifest.serving
    repository.publish(folder, NAME, prepared)
    inputs = write_input(jpegs, folder.with_suffix(".json"))
    with running_server(folder) as server, Client(server.grpc_url) as client:
        answers = list(client.detect_many(NAME, jpegs))
        require_full_load([len(found.masks or ()) for found in answers], "the server")
        load = Load(server.grpc_url, NAME, inputs, concurrency=8 * serving.max_batch, seconds=seconds)
        measured = measure(load)
    boxes = np.concatenate([found.boxes for found in answers])
    side = float(np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)).mean())
    return {**asdict(measured), "max_batch": serving.max_batch, "mean_box_side": round(side)}


def in_layout(prepared: Prepared, layout: Layout) -> Prepared:
    serving = structs.replace(prepared.manifest.serving, layout=layout)
    return replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))


def main(
    images: Annotated[Path, typer.Option(help="A folder of photographs.")],
    seconds: Annotated[float, typer.Option(help="How long each served layout is loaded.")] = 5,
    max_batch: int | None = None,
    fused_only: bool = False,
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
    report: dict[str, Any] = {"hardware": hardware, "torchvision_by_batch": rival}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.save(model.cpu().state_dict(), folder / "model.pth")
        torch.cuda.empty_cache()
        source = SourceOptions(labels="coco", size=(height, 32 * math.ceil(width / 32)))
        options = BuildOptions(source=source, device="cpu" if rehearse else "gpu", max_batch=max_batch)
        build_model(str(folder / "model.pth"), NAME, folder / "built", options)
        prepared = repository.open_model(folder / "built", NAME)
        layouts: tuple[Layout, ...] = ("fused",) if fused_only else ("fused", "ensemble")
        for layout in layouts:
            served = time_served(in_layout(prepared, layout), jpegs, folder / layout, seconds)
            report[layout] = {
                **served,
                "times_torchvision": served["images_per_second"] / max(rival.values()),
            }
            log.print(f"{layout}: {report[layout]}")
    out.print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)
