"""Served Mask R-CNN ResNet-50 against torchvision's own FP16 model."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from msgspec import structs
from torch import nn
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn

from benchmarks.servers import run_boxwright
from benchmarks.study import Study, in_own_process
from boxwright_client import BoxwrightError, Client
from boxwright_client.contract import Parameters
from boxwright_tools import repository
from boxwright_tools.measuring.perf_analyzer import write_input

# perf_analyzer cannot send fractions, so both sides use a request's default thresholds.
THRESHOLDS = Parameters(max_detections=100)  # torchvision's, and so the served model's
PICTURES, HEIGHT, WIDTH = 16, 800, 1333
TORCHVISION_BATCHES = (1, 2, 4, 8, 16)


def photographs(paths: Sequence[Path], height: int, width: int) -> list[bytes]:
    """JPEGs stretched to one size, so that both sides give their networks the same number of pixels."""
    resized = (cv2.resize(cv2.imread(str(path)), (width, height)) for path in paths)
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


def time_and_save(jpegs: list[bytes], device: str, seconds: float, weights: Path) -> dict[int, float]:
    """torchvision's images a second, by batch size."""
    pictures = [as_tensor(jpeg, device) for jpeg in jpegs]
    model = busy_model(pictures[0])
    batches = (size for size in TORCHVISION_BATCHES if size <= len(pictures))
    rates = {size: round(time_torchvision(model, pictures[:size], seconds), 1) for size in batches}
    torch.save(model.cpu().state_dict(), weights)
    return rates


def build(study: Study, weights: Path, size: str) -> list[str]:
    """Each layout with its defaults, and another checkout's `fused`. All serve the graphs of one build."""
    others = study.others(["maskrcnn-fused"])
    first = study.launch(others[0] if others else "maskrcnn")
    flags = [f"--name={first.model}", f"--size={size}", f"--device={study.options.device}"]
    # Untrained weights cannot pass the check of their anchors.
    run_boxwright(first, "build", str(weights), "--layout=fused", "--labels=coco", "--skip-checks", *flags)
    built = repository.open_model(first.repo, first.model)
    settings, names = built.manifest.serving, {f"maskrcnn-{layout}": layout for layout in study.layouts}
    for name, layout in names.items():
        usual = repository.default_serving(
            layout, settings.device, "server", settings.lane_batch or None, built
        )
        repository.publish(
            study.scratch / name,
            name,
            replace(built, manifest=structs.replace(built.manifest, serving=usual)),
        )
    return [*others, *names]


def race(study: Study) -> None:
    """On the CPU this is only a rehearsal, with two tiny pictures."""
    count, height, width, device = (PICTURES, HEIGHT, WIDTH, "cuda") if study.on_gpu else (2, 64, 96, "cpu")
    jpegs, weights = photographs(study.photos[:count], height, width), study.scratch / "maskrcnn.pth"
    seconds = study.options.seconds or 5
    rival = in_own_process(time_and_save, jpegs, device, seconds / 3, weights)
    study.record("maskrcnn-torchvision", images_per_second=max(rival.values()), by_batch=rival)
    servers = study.serve(*build(study, weights, f"{height}x{32 * math.ceil(width / 32)}"))
    for name, server in servers.items():
        with Client(server.grpc_url) as client:
            require_full_load([len(found.masks or ()) for found in client.detect_many(name, jpegs)], name)
    inputs = write_input(jpegs, study.scratch / "maskrcnn.json")
    loads = {name: study.load(server, 2 * len(jpegs), seconds) for name, server in servers.items()}
    study.in_turns({name: replace(load, input_file=inputs) for name, load in loads.items()})
    for name, server in servers.items():
        study.record(name, **server.memory())
