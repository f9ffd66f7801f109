"""The ResNet and its feature pyramid, with depth, width and groups read from the weights."""

import numpy as np

from boxwright_tools.building.maskrcnn.layer_writer import LayerWriter
from boxwright_tools.building.maskrcnn.weights import Weights

STRIDES = (4, 8, 16, 32)
_BODY = "backbone.body"
_PYRAMID = "backbone.fpn"


def feature_pyramid(writer: LayerWriter, image: str) -> list[str]:
    """NCHW features at `STRIDES`."""
    stages = _resnet(writer, image)
    merged: list[str] = []
    for level in reversed(range(len(STRIDES))):
        lateral = _pyramid_conv(writer, stages[level], f"inner_blocks.{level}")
        merged.insert(0, writer.body.op("Add", lateral, _doubled(writer, merged[0])) if merged else lateral)
    return [_pyramid_conv(writer, tensor, f"layer_blocks.{level}") for level, tensor in enumerate(merged)]


def pyramid_channels(weights: Weights) -> int:
    return len(weights.layer(f"{_PYRAMID}.layer_blocks.0.0").weight)


def _pyramid_conv(writer: LayerWriter, tensor: str, block: str) -> str:
    return writer.convolve(tensor, writer.weights.layer(f"{_PYRAMID}.{block}.0", f"{_PYRAMID}.{block}.1"))


def _doubled(writer: LayerWriter, tensor: str) -> str:
    scales = np.array([1, 1, 2, 2], np.float32)
    nearest = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    return writer.body.op("Resize", tensor, "", scales, **nearest)


def _resnet(writer: LayerWriter, image: str) -> list[str]:
    tensor = writer.relu(
        writer.convolve(image, writer.weights.layer(f"{_BODY}.conv1", f"{_BODY}.bn1"), stride=2)
    )
    tensor = writer.body.op("MaxPool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    stages = []
    for stage in range(1, len(STRIDES) + 1):
        layer = f"{_BODY}.layer{stage}"
        tensor = _residual_block(writer, tensor, f"{layer}.0", stride=1 if stage == 1 else 2)
        for block in writer.weights.numbered(layer + ".{}.conv1")[1:]:
            tensor = _residual_block(writer, tensor, f"{layer}.{block}", stride=1)
        stages.append(tensor)
    return stages


def _residual_block(writer: LayerWriter, tensor: str, name: str, stride: int) -> str:
    weights = writer.weights
    first, second = (weights.layer(f"{name}.conv{number}", f"{name}.bn{number}") for number in (1, 2))
    if weights.has(f"{name}.conv3"):
        groups = len(first.weight) // second.weight.shape[1]
        branch = writer.relu(
            writer.convolve(writer.relu(writer.convolve(tensor, first)), second, stride, groups)
        )
        branch = writer.convolve(branch, weights.layer(f"{name}.conv3", f"{name}.bn3"))
    else:
        branch = writer.convolve(writer.relu(writer.convolve(tensor, first, stride)), second)
    if stride > 1 or weights.has(f"{name}.downsample.0"):
        tensor = writer.convolve(
            tensor, weights.layer(f"{name}.downsample.0", f"{name}.downsample.1"), stride
        )
    return writer.relu(writer.body.op("Add", branch, tensor))
