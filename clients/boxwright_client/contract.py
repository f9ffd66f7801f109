"""What a served detector takes and returns. The backend and every client read it from here."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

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


_KIND_IN_WORDS = {float: "a number", int: "a whole number", str: "a string", bool: "true or false"}


class ParameterRule(NamedTuple):
    """What a parameter means and which values it takes. Every check and the gateway's API follow from it."""

    description: str
    limits: tuple[int, int] | None = None  # of a number; the default is allowed even outside them
    hint: str = ""  # a refusal says this after the kind and the limits
    parse_list: Callable[[str], object] | None = None  # checks a string that is a list with commas
    usual: object = None  # what a default of None amounts to, if that is always the same
    # These two are filled in from the field of `Parameters`.
    kind: type = object
    default: Any = None

    @property
    def usual_value(self) -> object:
        return self.usual if self.default is None else self.default

    def checked(self, name: str, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        if not self._allows(value):
            raise InvalidInputError(f"{name} must be {self._in_words()}, not {value!r:.80}")
        if self.parse_list:
            self.parse_list(value)
        return self.kind(value)

    def _allows(self, value: object) -> bool:
        if self.kind not in (int, float):
            return isinstance(value, self.kind)
        if isinstance(value, bool) or not isinstance(value, int | float) or (self.kind is int and value % 1):
            return False
        return value == self.default or not self.limits or self.limits[0] <= value <= self.limits[1]

    def _in_words(self) -> str:
        words = _KIND_IN_WORDS[self.kind]
        if self.limits:
            least, most = self.limits
            words = f"{words} from {least} to {most}"
            if self.default is not None and not least <= self.default <= most:
                words = f"{self.default}, or {words}"
        return f"{words} {self.hint}".rstrip()


class Parameters(NamedTuple):
    """A request's parameters, by their names on the wire and in the clients. None is not a choice."""

    score_threshold: Annotated[float, ParameterRule("Keep the objects that score above this.", (0, 1))] = (
        _DEFAULTS.score_threshold
    )
    iou_threshold: Annotated[
        float | None,
        ParameterRule(
            "Drop a box that overlaps a better one by more than this.", (0, 1), usual=_DEFAULTS.iou_threshold
        ),
    ] = None
    max_detections: Annotated[
        int | None,
        ParameterRule(
            f"The most objects to give. By default all, up to {MOST_DETECTIONS:,}, "
            f"or {MOST_TILED_DETECTIONS:,} with tiles.",
            (1, MOST_TILED_DETECTIONS),
        ),
    ] = None
    classes: Annotated[
        str | None,
        ParameterRule(
            "Keep only these labels, each above its own score if it has one: person,car=0.6. "
            "Put a label that holds a comma or = in double quotes.",
            hint="such as 'person,car=0.6'",
            parse_list=parse_classes,
        ),
    ] = None
    tile_size: Annotated[
        int, ParameterRule("Look at a large picture in tiles of this side. 0 is off.", (32, 65_536))
    ] = 0

    @property
    def thresholds(self) -> Thresholds:
        """With the defaults filled in."""
        iou = _DEFAULTS.iou_threshold if self.iou_threshold is None else self.iou_threshold
        return Thresholds(self.score_threshold, iou, self.max_detections or most_detections(self.tile_size))

    def to_wire(self) -> dict[str, float | int | str]:
        """Only what was chosen, so that the server can tell a choice from a default."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


def _declared_rule(name: str) -> ParameterRule:
    annotation, rule = get_args(Parameters.__annotations__[name])
    kind = (get_args(annotation) or [annotation])[0]  # without its `| None`
    return ParameterRule(*rule)._replace(kind=kind, default=Parameters._field_defaults[name])


PARAMETER_RULES = {name: _declared_rule(name) for name in Parameters._fields}
_RULES_WITHOUT_TILES = PARAMETER_RULES | {
    "max_detections": PARAMETER_RULES["max_detections"]._replace(
        limits=(1, MOST_DETECTIONS), hint=f"(to {MOST_TILED_DETECTIONS} with tile_size)"
    )
}


def most_detections(tile_size: int) -> int:
    """The limit of `max_detections`, which is also its default."""
    return MOST_TILED_DETECTIONS if tile_size else MOST_DETECTIONS


def parse_parameters(parameters: Mapping[str, object]) -> Parameters:
    """Check a request's parameters. Only the server knows the model's labels."""
    for name in parameters:
        if not (name in Parameters._fields or name in _TRITON_PARAMETERS or name.startswith(_TRITON_PREFIX)):
            known = ", ".join(Parameters._fields)
            raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {known}")
    rules = PARAMETER_RULES if parameters.get("tile_size") else _RULES_WITHOUT_TILES
    return Parameters(
        **{name: rules[name].checked(name, value) for name, value in parameters.items() if name in rules}
    )
