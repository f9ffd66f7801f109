"""The ResNet and its feature pyramid, with depth, width and groups read from the weights."""

import numpy as np

from boxwright_tools.building.maskrcnn.layer_writer import Part
from boxwright_tools.building.maskrcnn.weights import Weights

STRIDES = (4, 8, 16, 32)
_BODY = "backbone.body"
_PYRAMID = "backbone.fpn"


def feature_pyramid(part: Part, image: str) -> list[str]:
    """NCHW features at `STRIDES`."""
    stages = _resnet(part, image)
    merged: list[str] = []
    for level in reversed(range(len(STRIDES))):
        lateral = _pyramid_conv(part, stages[level], f"inner_blocks.{level}")
        merged.insert(0, part.body.op("Add", lateral, _doubled(part, merged[0])) if merged else lateral)
    return [_pyramid_conv(part, tensor, f"layer_blocks.{level}") for level, tensor in enumerate(merged)]


def pyramid_channels(weights: Weights) -> int:
    return len(weights.layer(f"{_PYRAMID}.layer_blocks.0.0").weight)


def _pyramid_conv(part: Part, tensor: str, block: str) -> str:
    return part.convolve(tensor, part.weights.layer(f"{_PYRAMID}.{block}.0", f"{_PYRAMID}.{block}.1"))


def _doubled(part: Part, tensor: str) -> str:
    scales = np.array([1, 1, 2, 2], np.float32)
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    return part.body.op("Resize", tensor, "", scales, **nearest)


def _resnet(part: Part, image: str) -> list[str]:
    tensor = part.relu(part.convolve(image, part.weights.layer(f"{_BODY}.conv1", f"{_BODY}.bn1"), stride=2))
    tensor = part.body.op("MaxPool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    stages = []
    for stage in range(1, len(STRIDES) + 1):
        layer = f"{_BODY}.layer{stage}"
        tensor = _residual_block(part, tensor, f"{layer}.0", stride=1 if stage == 1 else 2)
        for block in part.weights.numbered(layer + ".{}.conv1")[1:]:
            tensor = _residual_block(part, tensor, f"{layer}.{block}", stride=1)
        stages.append(tensor)
    return stages


def _residual_block(part: Part, tensor: str, name: str, stride: int) -> str:
    weights = part.weights
    first, second = (weights.layer(f"{name}.conv{number}", f"{name}.bn{number}") for number in (1, 2))
    if weights.has(f"{name}.conv3"):
        groups = len(first.weight) // second.weight.shape[1]
        branch = part.relu(part.convolve(part.relu(part.convolve(tensor, first)), second, stride, groups))
        branch = part.convolve(branch, weights.layer(f"{name}.conv3", f"{name}.bn3"))
    else:
        branch = part.convolve(part.relu(part.convolve(tensor, first, stride)), second)
    if stride > 1 or weights.has(f"{name}.downsample.0"):
        tensor = part.convolve(tensor, weights.layer(f"{name}.downsample.0", f"{name}.downsample.1"), stride)
    return part.relu(part.body.op("Add", branch, tensor))
