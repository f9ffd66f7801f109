"""Train a small torchvision Mask R-CNN on generated shapes, so that accuracy is measured on real weights.

    python benchmarks/train_shapes.py FOLDER

FOLDER gets the checkpoint, its labels, a generated COCO validation set, and torchvision's own AP on that set.
"""

import argparse
import contextlib
import json
import sys
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.resnet import BasicBlock

LABELS = ("ellipse", "rectangle", "triangle")
HEIGHT, WIDTH = 160, 224
# Unchanged, shrunk, and shrunk then padded. All are landscape: torchvision scales portraits otherwise.
VALIDATION_SIZES = ((160, 224), (240, 336), (320, 448), (270, 448))
VALIDATION_IMAGES = 240
SCORE_THRESHOLD, IOU_THRESHOLD = 0.05, 0.5  # torchvision's defaults
BATCH = 4


class Scene(NamedTuple):
    rgb: NDArray[np.uint8]
    masks: NDArray[np.uint8]  # [N,H,W], the visible part of each shape
    class_ids: list[int]


def outline(rng: np.random.Generator, class_id: int, height: int, width: int) -> NDArray[np.int32]:
    """The corners of one shape, turned and placed at random."""
    corners = (48, 4, 3)[class_id]
    angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners
    radius = width * np.exp(rng.uniform(np.log(0.08), np.log(0.3)))
    points = np.stack([np.cos(angles), np.sin(angles) * rng.uniform(0.65, 1)], axis=1) * radius
    turn = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    centre = rng.uniform(0.15, 0.85, 2) * (width, height)
    return np.asarray(np.rint(points @ rotation + centre), np.int32)


def draw_scene(rng: np.random.Generator, height: int, width: int) -> Scene:
    """Bright shapes, which may touch and leave the picture, on a dark, uneven, noisy ground."""
    canvas = cv2.resize(rng.uniform(0, 90, (3, 4, 3)).astype(np.float32), (width, height))
    owners = np.zeros((height, width), np.uint8)
    class_ids: list[int] = []
    for class_id in rng.integers(len(LABELS), size=rng.integers(2, 7)).tolist():
        filled = cv2.fillPoly(np.zeros_like(owners), [outline(rng, class_id, height, width)], (1,)) > 0
        sizes = np.bincount(owners.ravel())[1:]
        hidden = np.bincount(owners[filled], minlength=len(sizes) + 1)[1:]
        if (hidden <= 0.15 * sizes).all():
            class_ids.append(class_id)
            owners[filled] = len(class_ids)
            canvas[filled] = rng.permutation(rng.uniform((0, 0, 150), 255))
    noisy = canvas + 5 * rng.standard_normal(canvas.shape, np.float32)
    masks = owners == np.arange(1, len(class_ids) + 1)[:, None, None]
    return Scene(noisy.clip(0, 255).astype(np.uint8), masks.astype(np.uint8), class_ids)


def small_maskrcnn(**settings: Any) -> MaskRCNN:
    """torchvision's architecture and anchors, with a narrow ResNet-10 and narrow heads."""
    widths, channels = [16, 32, 48, 64], 32
    body = OrderedDict(
        conv1=nn.Conv2d(3, 16, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(BasicBlock(16, 16)),
    )
    for number, (narrow, wide) in enumerate(pairwise(widths), start=2):
        shortcut = nn.Sequential(nn.Conv2d(narrow, wide, 1, 2, bias=False), nn.BatchNorm2d(wide))
        body[f"layer{number}"] = nn.Sequential(BasicBlock(narrow, wide, 2, shortcut))
    levels = {f"layer{level + 1}": str(level) for level in range(4)}
    return MaskRCNN(
        BackboneWithFPN(nn.Sequential(body), levels, widths, channels),
        min_size=HEIGHT,
        max_size=WIDTH,
        box_head=TwoMLPHead(channels * 7 * 7, 128),
        box_predictor=FastRCNNPredictor(128, len(LABELS) + 1),
        mask_head=MaskRCNNHeads(channels, (24, 24), 1),
        mask_predictor=MaskRCNNPredictor(24, 16, len(LABELS) + 1),
        **settings,
    )


def as_tensor(rgb: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(rgb).permute(2, 0, 1) / 255


def as_target(scene: Scene) -> dict[str, torch.Tensor]:
    boxes = [(x, y, x + w, y + h) for x, y, w, h in map(cv2.boundingRect, scene.masks)]
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32),
        "labels": torch.tensor(scene.class_ids) + 1,
        "masks": torch.from_numpy(scene.masks),
    }


def train(steps: int, seed: int) -> MaskRCNN:
    torch.manual_seed(seed)
    rng = np.random.default_rng([seed, 0])
    model = small_maskrcnn(
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=100,
        rpn_batch_size_per_image=64,
        box_batch_size_per_image=32,
    )
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        scenes = [draw_scene(rng, HEIGHT, WIDTH) for _ in range(BATCH)]
        losses = model([as_tensor(scene.rgb) for scene in scenes], [as_target(scene) for scene in scenes])
        optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimiser.step()
        schedule.step()
        if step % 50 == 0:
            print(step, *(f"{name} {loss.item():.3f}" for name, loss in losses.items()), file=sys.stderr)
    return model.eval()


def encode(mask: NDArray[Any]) -> dict[str, Any]:
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def write_validation_set(folder: Path, seed: int) -> None:
    rng = np.random.default_rng([seed, 1])
    (folder / "val").mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, VALIDATION_IMAGES + 1):
        height, width = VALIDATION_SIZES[image_id % len(VALIDATION_SIZES)]
        scene = draw_scene(rng, height, width)
        name = f"{image_id:04}.jpg"
        cv2.imwrite(str(folder / "val" / name), scene.rgb[..., ::-1])
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
        for mask, class_id in zip(scene.masks, scene.class_ids, strict=True):
            identity = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_id + 1}
            region = {"bbox": cv2.boundingRect(mask), "area": int(mask.sum()), "segmentation": encode(mask)}
            annotations.append({**identity, **region, "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(LABELS, start=1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))


def detections(model: MaskRCNN, path: Path) -> Iterator[dict[str, Any]]:
    with torch.inference_mode():
        (found,) = model([as_tensor(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))])
    columns = (found["boxes"].tolist(), found["scores"].tolist(), found["labels"].tolist(), found["masks"])
    for (x1, y1, x2, y2), score, label, mask in zip(*columns, strict=True):
        region = {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": encode(mask[0].numpy() > 0.5)}
        yield {"category_id": label, "score": score, **region}


def torchvision_ap(model: MaskRCNN, folder: Path) -> dict[str, float]:
    """COCO AP with no Boxwright code involved."""
    with contextlib.redirect_stdout(sys.stderr):
        truth = COCO(folder / "instances.json")
        rows = [
            {"image_id": image_id, **row}
            for image_id, image in truth.imgs.items()
            for row in detections(model, folder / "val" / image["file_name"])
        ]
        scores = {}
        for name, kind in (("box_ap", "bbox"), ("mask_ap", "segm")):
            evaluation = COCOeval(truth, truth.loadRes(rows), kind)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            scores[name] = float(evaluation.stats[0])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # One thread keeps sums in one order, so that a seed gives one result on one machine.
    torch.set_num_threads(1)
    write_validation_set(arguments.folder, arguments.seed)
    model = train(arguments.steps, arguments.seed)
    torch.save(model.state_dict(), arguments.folder / "shapes.pth")
    (arguments.folder / "labels.txt").write_text("\n".join(LABELS) + "\n")
    reference = json.dumps(torchvision_ap(model, arguments.folder))
    (arguments.folder / "torchvision.json").write_text(reference)
    print(reference)


if __name__ == "__main__":
    main()
