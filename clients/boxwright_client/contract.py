"""What a served detector takes and returns. The backend and every client read it from here."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from boxwright_client.class_filter import parse_classes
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

DET_KEYPOINTS = "det_keypoints"
DET_ORIENTED = "det_oriented"
DET_SECOND_CLASSES = "det_second_classes"
DET_SECOND_SCORES = "det_second_scores"


class ObjectField(NamedTuple):
    """An output that only some models have, with a value for each object."""

    attribute: str  # of `Detections`
    dtype: str
    shape: tuple[int, ...]  # of one object's value; -1 is the model's to choose
    json_key: str | None = None


FIELDS = {
    DET_KEYPOINTS: ObjectField("keypoints", "float32", (-1, 3), "keypoints"),
    DET_ORIENTED: ObjectField("oriented_boxes", "float32", (5,), "oriented_box"),
    DET_SECOND_CLASSES: ObjectField("second_class_ids", "int32", ()),
    DET_SECOND_SCORES: ObjectField("second_scores", "float32", ()),
}

Task = Literal["detect", "segment", "pose", "oriented", "classify"]

# Parameters of a model's config, each in JSON. Format 1 promises only the first.
LABELS_PARAMETER = "labels"
SECOND_LABELS_PARAMETER = "second_labels"
TASK_PARAMETER = "task"
VIDEO_MODEL_PARAMETER = "video_model"  # the name of the model that takes its compressed video
INPUT_SIZE_PARAMETER = "input_size"  # the network's height and width
VALUE_RANGE_PARAMETER = "value_range"  # "auto", or the values that become black and white
KEYPOINT_NAMES_PARAMETER = "keypoint_names"  # a list for each class

MOST_DETECTIONS = 1000
MOST_TILED_DETECTIONS = 10_000
# What COCO scores of a picture. Checks that compare two answers take as many.
SCORED_DETECTIONS = 100
# In `det_classes`, the class of the row after a picture's last, where the model itself ran out of rows.
# An output of its own would cost every request time, and the configs of stored models could not give it.
CUT_SHORT = -1
_TILE_SIZES = range(32, 65_537)

# Triton and its tools attach these to requests by themselves.
_TRITON_PARAMETERS = frozenset(
    {"binary_data_output", "priority", "sequence_end", "sequence_id", "sequence_start", "timeout"}
)
_TRITON_PREFIX = "triton_"


class Thresholds(NamedTuple):
    """A detection is kept when its score is above `score_threshold`."""

    score_threshold: float = 0.25
    iou_threshold: float = 0.7
    max_detections: int = MOST_DETECTIONS


_DEFAULTS = Thresholds()


class Parameters(NamedTuple):
    """A request's parameters, by their names on the wire and in the clients. None is not a choice."""

    score_threshold: float = _DEFAULTS.score_threshold
    iou_threshold: float | None = None
    max_detections: int | None = None
    classes: str | None = None  # as `class_filter` reads it
    tile_size: int = 0

    @property
    def thresholds(self) -> Thresholds:
        """With the defaults filled in."""
        iou = _DEFAULTS.iou_threshold if self.iou_threshold is None else self.iou_threshold
        return Thresholds(self.score_threshold, iou, self.max_detections or most_detections(self.tile_size))

    def to_wire(self) -> dict[str, float | int | str]:
        """Only what was chosen, so that the server can tell a choice from a default."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


def most_detections(tile_size: int) -> int:
    """The limit of `max_detections`, which is also its default."""
    return MOST_TILED_DETECTIONS if tile_size else MOST_DETECTIONS


def parse_parameters(parameters: Mapping[str, object]) -> Parameters:
    """Check a request's parameters. Only the server knows the model's labels."""
    for name in parameters:
        if not (name in Parameters._fields or name in _TRITON_PARAMETERS or name.startswith(_TRITON_PREFIX)):
            known = ", ".join(Parameters._fields)
            raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {known}")
    given = Parameters()._asdict() | dict(parameters)
    tile_size, iou, count = _tile_size(given["tile_size"]), given["iou_threshold"], given["max_detections"]
    return Parameters(
        _fraction("score_threshold", given["score_threshold"]),
        None if iou is None else _fraction("iou_threshold", iou),
        None if count is None else _max_detections(count, tile_size),
        _classes(given["classes"]),
        tile_size,
    )


def _fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidInputError(f"{name} must be a number from 0 to 1, not {value!r:.80}")
    return float(value)


def _max_detections(value: object, tile_size: int) -> int:
    most = most_detections(tile_size)
    if (count := _whole(value)) is not None and 1 <= count <= most:
        return count
    with_tiles = "" if tile_size else f" (to {MOST_TILED_DETECTIONS} with tile_size)"
    raise InvalidInputError(
        f"max_detections must be a whole number from 1 to {most}{with_tiles}, not {value!r:.80}"
    )


def _tile_size(value: object) -> int:
    if (size := _whole(value)) is not None and (size == 0 or size in _TILE_SIZES):
        return size
    sizes = f"{_TILE_SIZES[0]} to {_TILE_SIZES[-1]}"
    raise InvalidInputError(f"tile_size must be 0, or a whole number from {sizes}, not {value!r:.80}")


def _classes(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InvalidInputError(f"classes must be a string such as 'person,car=0.6', not {value!r:.80}")
    parse_classes(value)
    return value


def _whole(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None
