"""Small untrained Mask R-CNNs, and the comparison of their answers with Boxwright's."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck
from torchvision.ops import box_iou

from benchmarks.maskrcnn_speed import standardise_layers
from benchmarks.train_shapes import HEIGHT, WIDTH, as_tensor, draw_scene, small_maskrcnn
from boxwright.pipeline.detection import open_pipeline
from boxwright_client import rle
from boxwright_client.contract import Parameters

PICTURE = draw_scene(np.random.default_rng(3), HEIGHT, WIDTH).rgb
TORCHVISION_THRESHOLDS = Parameters(score_threshold=0.05, iou_threshold=0.5)


def small_v1():
    torch.manual_seed(0)
    return enlivened(small_maskrcnn())


def small_v2(classes=91):
    """v2's normalised pyramid and heads, on grouped bottlenecks in stages of unequal depth."""
    torch.manual_seed(0)
    body = OrderedDict(
        conv1=nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(8),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, (channels, stride, depth) in enumerate(
        [(8, 1, 1), (16, 2, 2), (16, 2, 3), (16, 2, 1)], start=1
    ):
        shortcut = nn.Sequential(nn.Conv2d(channels, 16, 1, stride, bias=False), nn.BatchNorm2d(16))
        blocks = [
            Bottleneck(channels, 4, stride, shortcut, groups=2),
            *(Bottleneck(16, 4) for _ in range(1, depth)),
        ]
        body[f"layer{stage}"] = nn.Sequential(*blocks)
    levels = {f"layer{level + 1}": str(level) for level in range(4)}
    model = MaskRCNN(
        BackboneWithFPN(nn.Sequential(body), levels, [16] * 4, 8, norm_layer=nn.BatchNorm2d),
        min_size=HEIGHT,
        max_size=WIDTH,
        rpn_head=RPNHead(8, 3, conv_depth=2),
        box_head=FastRCNNConvFCHead((8, 7, 7), [8, 12], [32], norm_layer=nn.BatchNorm2d),
        box_predictor=FastRCNNPredictor(32, classes),
        mask_head=MaskRCNNHeads(8, [8, 8], 1, norm_layer=nn.BatchNorm2d),
        mask_predictor=MaskRCNNPredictor(8, 8, classes),
    )
    return enlivened(model)


@torch.no_grad()
def enlivened(model):
    """Give every weight a say, and scale each layer's output, so that scores spread and masks have shape."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values, middle in (
                (layer.weight, 1),
                (layer.bias, 0),
                (layer.running_mean, 0),
                (layer.running_var, 1),
            ):
                values.uniform_(middle - 0.3, middle + 0.3)
    standardise_layers(model, as_tensor(PICTURE))
    return model


@torch.no_grad()
def torchvision_answer(model, picture=PICTURE):
    (found,) = model([as_tensor(picture)])
    return {**found, "masks": found["masks"][:, 0] > 0.5}


def detect(prepared, folder, pictures=(PICTURE,), thresholds=TORCHVISION_THRESHOLDS, **options):
    folder.mkdir(exist_ok=True)
    prepared.save(folder)
    with open_pipeline(folder, "cpu") as pipeline:
        return pipeline.detect(list(pictures), thresholds._replace(**options), masks=True)


def assert_same(found, expected, least_mask_iou=0.99):
    """Rows are paired by box and class, since nearly equal scores may change places."""
    assert len(found.scores) == len(expected["scores"]) > 10
    assert (np.diff(found.scores) <= 0).all()
    same_class = torch.from_numpy(found.class_ids)[:, None] == expected["labels"]
    pairs = (box_iou(torch.from_numpy(found.boxes), expected["boxes"]) * same_class).argmax(dim=1)
    assert len(set(pairs.tolist())) == len(pairs)
    np.testing.assert_array_equal(found.class_ids, expected["labels"][pairs])
    np.testing.assert_allclose(found.boxes, expected["boxes"][pairs], atol=0.02)
    np.testing.assert_allclose(found.scores, expected["scores"][pairs], atol=1e-3)
    masks = np.stack([rle.decode(counts, *found.image_size) for counts in found.masks]).astype(bool)
    wanted = expected["masks"][pairs].numpy()
    assert (masks & wanted).sum() / (masks | wanted).sum() >= least_mask_iou
