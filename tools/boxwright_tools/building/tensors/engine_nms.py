"""Reads the settings of an engine's EfficientNMS plugin, which TensorRT has no call for.

An engine holds the bytes that each of its plugins saved. This one saves its struct EfficientNMSParameters,
which is found here by the values that it must have.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PLUGIN = b"EfficientNMS_TRT"
# The struct starts with iouThreshold and scoreThreshold, and then numOutputBoxes and numOutputBoxesPerClass.
_THRESHOLDS, _LIMITS = struct.Struct("<2f"), struct.Struct("<2i")
_NO_LIMIT = -1
# numClasses, numBoxElements, numScoreElements and numAnchors. Before TensorRT 8.6, they came sooner.
_SIZES, _SIZES_AT = struct.Struct("<4i"), (52, 48)
# The exporter was given decimals, which a 32-bit float does not hold exactly.
_DECIMALS = 6


class EngineNms(NamedTuple):
    iou_threshold: float
    score_threshold: float
    classes: int


def read_nms(plan: Path, boxes: int) -> EngineNms | None:
    """`boxes` is how many the engine gives. None unless it has the plugin, with one set of settings."""
    content = plan.read_bytes()
    found = set(_readings(content, boxes)) if _PLUGIN in content else set()
    return found.pop() if len(found) == 1 else None


def _readings(content: bytes, boxes: int) -> Iterator[EngineNms]:
    for limits in re.finditer(re.escape(_LIMITS.pack(boxes, _NO_LIMIT)), content):
        start = limits.start() - _THRESHOLDS.size
        if not 0 <= start <= len(content) - max(_SIZES_AT) - _SIZES.size:
            continue
        iou, score = (round(value, _DECIMALS) for value in _THRESHOLDS.unpack_from(content, start))
        sizes = (_SIZES.unpack_from(content, start + at) for at in _SIZES_AT)
        counts = [classes for classes, _, scores, rows in sizes if rows > 0 and 0 < scores == classes * rows]
        if counts and 0 < iou <= 1 and 0 <= score < 1:
            yield EngineNms(iou, score, counts[0])
