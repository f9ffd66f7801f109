"""What a served detector takes and returns. The backend and every client read it from here."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

from boxwright_client.class_filter import Classes, parse_classes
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
DET_PARENTS = "det_parents"

UNNAMED_STAGE = "second"
# What a stage says of an object: its best class, a score for each label, its text, or an embedding.
AnswerKind = Literal["class", "labels", "text", "vector"]


def answer_output(name: str, part: str) -> str:
    return f"det_{name}_{part}"


class ObjectField(NamedTuple):
    """An output that only some models have, with a value for each object."""

    attribute: str  # of `Detections`
    dtype: str
    shape: tuple[int, ...]  # of one object's value; -1 is the model's to choose
    json_key: str | None = None


FIELDS = {
    DET_KEYPOINTS: ObjectField("keypoints", "float32", (-1, 3), "keypoints"),
    DET_ORIENTED: ObjectField("oriented_boxes", "float32", (5,), "oriented_box"),
    DET_PARENTS: ObjectField("parents", "int32", ()),
}

Task = Literal["detect", "segment", "pose", "oriented", "classify", "text", "embedding"]
WHOLE_PICTURE_TASKS = ("classify", "text", "embedding")

# Parameters of a model's config, each in JSON. Format 1 promises only the first.
LABELS_PARAMETER = "labels"
SECOND_LABELS_PARAMETER = "second_labels"  # the classes of the stage that has no name
STAGES_PARAMETER = "stages"  # the name, kind and labels of each detecting stage and of each answer
TASK_PARAMETER = "task"
VIDEO_MODEL_PARAMETER = "video_model"  # the name of the model that takes its compressed video
INPUT_SIZE_PARAMETER = "input_size"  # the network's height and width
VALUE_RANGE_PARAMETER = "value_range"  # "auto", or the values that become black and white
KEYPOINT_NAMES_PARAMETER = "keypoint_names"  # a list for each class
LEAST_SCORE_PARAMETER = "least_score"  # the score threshold of an NMS that stays inside the network
PROMPTING_PARAMETER = "prompting"  # of a model that reads text: its template, limit and default thresholds

# For a request that only tries or times a model that reads text.
ANY_PROMPT = "person"

MOST_DETECTIONS = 1000
MOST_TILED_DETECTIONS = 10_000
# What COCO scores of a picture. Checks that compare two answers take as many.
SCORED_DETECTIONS = 100
# In `det_classes`, the class of the row after a picture's last, where the model may have left objects out.
# An output of its own would cost every request time, and the configs of stored models could not give it.
CUT_SHORT = -1

# Triton and its tools attach these to requests by themselves.
_TRITON_PARAMETERS = frozenset(
    {"binary_data_output", "priority", "sequence_end", "sequence_id", "sequence_start", "timeout"}
)
_TRITON_PREFIX = "triton_"


_KIND_IN_WORDS = {float: "a number", int: "a whole number", str: "a string", bool: "true or false"}


class ParameterRule(NamedTuple):
    """What a parameter means and which values it takes. Checks, flags and the gateway follow from it."""

    description: str
    limits: tuple[int, int] | None = None  # of a number; the default is allowed even outside them
    hint: str = ""  # a refusal says this after the kind and the limits
    parse_list: Callable[[str], object] | None = None  # checks a string that is a list with commas
    default_varies: bool = False  # with other parameters, so the description has to give it
    # These two are filled in from the field of `Parameters`.
    kind: type = object
    default: Any = None

    @property
    def usual_value(self) -> object:
        return None if self.default_varies else self.default

    def checked(self, name: str, value: Any) -> Any:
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
    """A request's parameters, as clients, commands, the gateway and the backend all hold them.

    A field with a `ParameterRule` is a parameter of that name on the wire, in the gateway's query and
    in the flags of `detect` and `eval`. List it in `ParameterKeywords` too.
    """

    score_threshold: Annotated[float, ParameterRule("Keep the objects that score above this.", (0, 1))] = 0.25
    iou_threshold: Annotated[
        float, ParameterRule("Drop a box that overlaps a better one by more than this.", (0, 1))
    ] = 0.7
    max_detections: Annotated[
        int,
        ParameterRule(
            f"The most objects to give. By default all, up to {MOST_DETECTIONS:,}, "
            f"or {MOST_TILED_DETECTIONS:,} with tiles.",
            (1, MOST_TILED_DETECTIONS),
            default_varies=True,
        ),
    ] = MOST_DETECTIONS
    classes: Annotated[
        str | None,
        ParameterRule(
            "Keep only these labels, each above its own score if it has one: person,car=0.6. "
            "A model that reads text takes any words here. "
            "Put a label that holds a comma or = in double quotes.",
            hint="such as 'person,car=0.6'",
            parse_list=parse_classes,
        ),
    ] = None
    tile_size: Annotated[
        int, ParameterRule("Look at a large picture in tiles of this side. 0 is off.", (32, 65_536))
    ] = 0
    # The names of those that the caller gave, even if at their defaults.
    chosen: tuple[str, ...] = ()
    # The backend turns `classes` into this: an FP32 threshold for each class id, infinite if it is unwanted.
    class_scores: bytes = b""
    # And these are the unwanted classes that it must still find, because a stage looks inside them.
    hidden_classes: tuple[int, ...] = ()
    # For a model that reads text, the backend adds the request's prompts, and then their FP32 vectors.
    prompts: tuple[str, ...] = ()
    prompt_vectors: bytes = b""

    def to_wire(self) -> dict[str, Any]:
        """Only what was chosen or changed, so that the server can tell a choice from a default.

        These are also the keywords that ask a client for the same.
        """
        defaults = _TILED_DEFAULTS if self.tile_size else _DEFAULTS
        return {
            name: value
            for name, value, default in zip(self._fields, self, defaults, strict=True)
            if (value != default or name in self.chosen) and name in PARAMETER_RULES
        }

    def with_defaults(self, **defaults: object) -> "Parameters":
        """With these values for the parameters that the caller did not choose."""
        return parse_parameters(defaults | self.to_wire())


class ParameterKeywords(TypedDict, total=False):
    """`Parameters` as the clients' keyword arguments, for type checkers. None takes the default."""

    score_threshold: float | None
    iou_threshold: float | None
    max_detections: int | None
    classes: Classes | None
    tile_size: int | None


def _declared_rules() -> dict[str, ParameterRule]:
    rules = {}
    for name, hint in Parameters.__annotations__.items():
        match get_args(hint):
            case annotation, ParameterRule() as rule:
                kind = (get_args(annotation) or [annotation])[0]  # without its `| None`
                rules[name] = rule._replace(kind=kind, default=Parameters._field_defaults[name])
    return rules


PARAMETER_RULES = _declared_rules()
_RULES_WITHOUT_TILES = PARAMETER_RULES | {
    "max_detections": PARAMETER_RULES["max_detections"]._replace(
        limits=(1, MOST_DETECTIONS), hint=f"(to {MOST_TILED_DETECTIONS} with tile_size)"
    )
}
_DEFAULTS, _TILED_DEFAULTS = Parameters(), Parameters(max_detections=MOST_TILED_DETECTIONS)


def parse_parameters(given: Mapping[str, object]) -> Parameters:
    """Check a request's parameters, and fill in those that are missing or None.

    The labels in `classes` are checked later, since only the server knows the model's.
    """
    is_tiled = given.get("tile_size")
    rules, values = PARAMETER_RULES if is_tiled else _RULES_WITHOUT_TILES, {}
    for name, value in given.items():
        if name in rules:
            if value is not None:
                values[name] = rules[name].checked(name, value)
        elif not (name in _TRITON_PARAMETERS or name.startswith(_TRITON_PREFIX)):
            raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {', '.join(rules)}")
    return (_TILED_DEFAULTS if is_tiled else _DEFAULTS)._replace(**values, chosen=tuple(values))
