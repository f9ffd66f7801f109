"""What a served detector takes and returns. The backend and every client read it from here."""

from collections.abc import Mapping
from typing import NamedTuple

from boxwright_client.errors import InvalidInputError

IMAGE = "image"
IMAGE_BASE64 = "image_base64"
FRAME = "frame"
INPUTS = (IMAGE, IMAGE_BASE64, FRAME)

NUM_DETS = "num_dets"
DET_BOXES = "det_boxes"
DET_SCORES = "det_scores"
DET_CLASSES = "det_classes"
IMAGE_SIZE = "image_size"
DET_MASKS = "det_masks"
BOX_OUTPUTS = (NUM_DETS, DET_BOXES, DET_SCORES, DET_CLASSES, IMAGE_SIZE)

LABELS_PARAMETER = "labels"
MOST_DETECTIONS = 1000

# Triton and its tools attach these to requests by themselves.
_TRITON_PARAMETERS = frozenset(
    {"binary_data_output", "priority", "sequence_end", "sequence_id", "sequence_start", "timeout"}
)
_TRITON_PREFIX = "triton_"


class Thresholds(NamedTuple):
    """The request parameters. A detection is kept when its score is above `score_threshold`."""

    score_threshold: float = 0.25
    iou_threshold: float = 0.7
    max_detections: int = 100


def parse_thresholds(parameters: Mapping[str, object]) -> Thresholds:
    """Check a request's parameters and fill in the defaults."""
    defaults = Thresholds()
    for name in parameters:
        if not (name in Thresholds._fields or name in _TRITON_PARAMETERS or name.startswith(_TRITON_PREFIX)):
            known = ", ".join(Thresholds._fields)
            raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {known}")
    return Thresholds(
        _fraction("score_threshold", parameters.get("score_threshold", defaults.score_threshold)),
        _fraction("iou_threshold", parameters.get("iou_threshold", defaults.iou_threshold)),
        _count("max_detections", parameters.get("max_detections", defaults.max_detections)),
    )


def _fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidInputError(f"{name} must be a number from 0 to 1, not {value!r:.80}")
    return float(value)


def _count(name: str, value: object) -> int:
    in_range = isinstance(value, int | float) and 1 <= value <= MOST_DETECTIONS
    if isinstance(value, int | float) and in_range and not isinstance(value, bool) and value == int(value):
        return int(value)
    raise InvalidInputError(f"{name} must be a whole number from 1 to {MOST_DETECTIONS}, not {value!r:.80}")
