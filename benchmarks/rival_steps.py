"""YOLOv8's pre- and post-processing as tutorials write them, with the needless slow parts left out."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client import contract

# Names that the tuned ensemble's configs and models share.
SOURCE_SIZE = "source_size"
SIDE_PARAMETER = "side"
NETWORK_PARAMETER = "network"  # the folder that `build` wrote, whose graph it runs

_THRESHOLDS = contract.Parameters(max_detections=contract.SCORED_DETECTIONS)
_PAD = (114, 114, 114)


def preprocess(encoded: bytes, side: int) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """FP32 [1,3,side,side] RGB from 0 to 1, and the picture's [1,2] height and width."""
    bgr, size = _letterbox(encoded, side)
    tensor = np.stack(cv2.split(bgr)[::-1])[None].astype(np.float32)
    tensor *= np.float32(1 / 255)
    return tensor, size


def preprocess_to_bytes(encoded: bytes, side: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The same as UINT8 [1,side,side,3], for a graph that normalises by itself."""
    bgr, size = _letterbox(encoded, side)
    return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr)[None], size


def decode(encoded: bytes) -> NDArray[Any]:
    bgr = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    assert bgr is not None
    return bgr


def _letterbox(encoded: bytes, side: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    bgr = decode(encoded)
    size = np.array([bgr.shape[:2]], np.int32)
    height, width, top, left = _fit(size, side)
    if (height, width) != bgr.shape[:2]:
        bgr = cv2.resize(bgr, (width, height), interpolation=cv2.INTER_LINEAR)
    margins = top, side - height - top, left, side - width - left
    return cv2.copyMakeBorder(bgr, *margins, cv2.BORDER_CONSTANT, value=_PAD), size


def postprocess(output: NDArray[np.float32], size: NDArray[np.int32], side: int) -> dict[str, NDArray[Any]]:
    """From the stock graph's [1,4+C,A] to the five outputs of a served detector."""
    best = output[0, 4:].max(axis=0)
    above = np.flatnonzero(best > _THRESHOLDS.score_threshold)
    rows, scores = output[0][:, above].T, best[above]
    classes = rows[:, 4:].argmax(axis=1).astype(np.int32)
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    return _suppress(boxes, scores, classes, size, side)


def postprocess_candidates(
    candidates: NDArray[np.float32], size: NDArray[np.int32], side: int
) -> dict[str, NDArray[Any]]:
    """The same from [1,A,6] rows of corners, score and class."""
    rows = candidates[0, candidates[0, :, 4] > _THRESHOLDS.score_threshold]
    boxes = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    return _suppress(boxes, rows[:, 4].copy(), rows[:, 5].astype(np.int32), size, side)


def _suppress(
    boxes: NDArray[Any], scores: NDArray[Any], classes: NDArray[Any], size: NDArray[np.int32], side: int
) -> dict[str, NDArray[Any]]:
    """`boxes` has each one's corner and size."""
    # OpenCV's type hints want lists, but it takes arrays.
    suppress: Any = cv2.dnn.NMSBoxesBatched
    survivors = suppress(boxes, scores, classes, 0, _THRESHOLDS.iou_threshold)
    kept = np.array(survivors, int).ravel()[: _THRESHOLDS.max_detections]

    height, width, top, left = _fit(size, side)
    corners = np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]]) - (left, top, left, top)
    source = np.tile(size[0, ::-1], 2)
    corners = np.clip(corners * source / (width, height, width, height), 0, source)
    return {
        contract.NUM_DETS: np.array([[len(kept)]], np.int32),
        contract.DET_BOXES: corners.astype(np.float32)[None],
        contract.DET_SCORES: scores[kept][None],
        contract.DET_CLASSES: classes[kept][None],
        contract.IMAGE_SIZE: size,
    }


def _fit(size: NDArray[np.int32], side: int) -> tuple[int, int, int, int]:
    source_height, source_width = size[0].tolist()
    scale = side / max(source_height, source_width)
    height, width = round(source_height * scale), round(source_width * scale)
    return height, width, (side - height) // 2, (side - width) // 2
