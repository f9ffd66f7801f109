"""The typed, versioned description of one model version, stored as `manifest.json`.

Fields may be added with a default. Any other change needs a new `FORMAT` and a migration in `read_manifest`.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import ValueRange

FORMAT = 2
MANIFEST_FILE = "manifest.json"
# Several batches of this size at once keep a GPU as busy as one larger batch, and suit a light load better.
_USUAL_LANE_BATCH = 16
_LARGEST_STAGE_BATCH = 64

# Tensors that the pipeline gives a detector's network. B is the batch size.
PIXELS = "pixels"  # UINT8 [B,H,W,3], RGB, already resized and padded
WINDOW = "window"  # FP32 [B,4]: x1, y1, x2, y2 of the picture inside `pixels`; a network may ignore it
PROMPTS = "prompts"  # FP32 [B,Q,D], if it reads text: a unit vector for each prompt, and then rows of zeros
# Tensors that it takes back. A is the number of candidates, the same for every image.
# FP32 [B,A,6+F]: x1, y1, x2, y2 in network pixels, score, class, then the detector's fields; filler scores 0
CANDIDATES = "candidates"
COEFFICIENTS = "coefficients"  # FP32 [B,A,M]
PROTOTYPES = "prototypes"  # FP32 [B,M,h,w], covering all of `pixels`
MASK_PLANES = "mask_planes"  # FP32 [B,A,h,w], probabilities

CANDIDATE_COLUMNS = 6
# The class of a last row that holds, negated, the best score that the network left out of CANDIDATES.
LEFT_OUT_CLASS = -2
# A kept row has its candidate's row number between those columns and the fields.
KEPT_COLUMNS = 7
# Where a prompt goes in its template.
PROMPT_PLACE = "{}"

Positive = Annotated[int, msgspec.Meta(gt=0)]
Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]

Device = Literal["cpu", "gpu"]
Layout = Literal["ensemble", "fused"]
Precision = Literal["fp32", "fp16", "int8", "fp8"]
Stage = Literal["fused", "preprocess", "engine", "postprocess", "masks", "tensors", "video"]


class _Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class _Variant(_Record, frozen=True, kw_only=True, tag_field="kind"):
    pass


class TensorSpec(_Record, frozen=True):
    """`dtype` is a NumPy name, or "bytes". In `shape`, -1 is a side that varies."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Recipe(_Record, frozen=True, kw_only=True):
    """How a picture becomes the network's input."""

    height: Positive
    width: Positive
    # cover: resize the short side to `short_side`, then crop the middle.
    # fit_height: fill the height, and squeeze a picture that would then be too wide. It is for lines of text.
    resize: Literal["fit", "stretch", "cover", "fit_height"] = "fit"
    short_side: int = 0
    # fit: the picture is fitted into a size that is smaller by this at each edge.
    margin: Annotated[int, msgspec.Meta(ge=0)] = 0
    rounding: Literal["half_even", "half_up", "down"] = "half_even"
    # The first two are OpenCV's. The antialiased ones are Pillow's bilinear and bicubic.
    interpolation: Literal["bilinear", "bicubic", "antialiased", "antialiased_bicubic"] = "bilinear"
    # centre rounds the margin or the crop's offset down; centre_half_even is torchvision's crop.
    placement: Literal["centre", "centre_half_even", "top_left"] = "centre"
    pad: tuple[Byte, Byte, Byte] = (114, 114, 114)
    # The rest is done inside the graph: (value - mean) / std, on 0-255 values in `channel_order`.
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (255.0, 255.0, 255.0)

    def __post_init__(self) -> None:
        if 2 * self.margin >= min(self.height, self.width):
            raise ValueError("the margin leaves no room for the picture")
        is_antialiased = self.interpolation.startswith("antialiased")
        if self.resize == "cover" and not (
            is_antialiased and self.short_side >= max(self.height, self.width)
        ):
            raise ValueError(
                "cover needs an antialiased interpolation, and a short_side as large as the input"
            )


class Graph(_Variant, frozen=True, kw_only=True, tag="graph"):
    """An ONNX file. It reads and writes tensors by its own input and output names."""

    file: FileName
    batched: bool = True  # False: the graph takes a batch of exactly one, and runs image by image
    # The `file` of the `Shape` in which the graph runs. `Detector.in_each_shape` sets it.
    constants: FileName | None = None


class Plan(_Variant, frozen=True, kw_only=True, tag="plan"):
    """A ready TensorRT engine with no header. It reads and writes tensors by its own names."""

    file: FileName
    batched: bool = True


class Select(_Variant, frozen=True, kw_only=True, tag="select"):
    """Per-class NMS inside a network: [B,A,6] candidates to [B,count,6], best first, then zero rows."""

    candidates: str
    output: str
    count: Positive
    # None takes the request's value.
    score_threshold: float | None = None
    iou_threshold: float | None = None


class RoiAlign(_Variant, frozen=True, kw_only=True, tag="roi_align"):
    """Multi-level RoIAlign, corners not aligned.

    `features` are [B,h,w,C], finest first, all FP32 or all FP16. `boxes` is FP32 [B,K,6].
    `output` is [B,K,size,size,C] in the features' type.
    """

    features: tuple[str, ...]
    strides: tuple[Positive, ...]
    boxes: str
    output: str
    size: Positive
    sampling_ratio: Positive = 2
    # A box whose side is `canonical_side` is pooled from the level with `canonical_stride`.
    canonical_side: float = 224.0
    canonical_stride: Positive = 16


Step = Graph | Plan | Select | RoiAlign

# prototypes: logits are COEFFICIENTS times PROTOTYPES, cropped to the box.
# canvas:     each of MASK_PLANES covers all of PIXELS.
# box:        each covers its candidate's box, sampled at pixel centres (MMDetection).
# padded_box: each gains a border of one zero and covers a whole-pixel box grown to match (torchvision).
# whole_box:  each covers its whole-pixel box, both ends included (the ONNX Model Zoo's Mask R-CNN).
MaskKind = Literal["prototypes", "canvas", "box", "padded_box", "whole_box"]


class Field(_Record, frozen=True, kw_only=True):
    """Further values of each object. `output` is one of the contract's FIELDS."""

    output: str
    shape: tuple[Positive, ...] = ()
    # points: the last axis starts with x and y. oriented_box: centre, sides and angle, which NMS then uses.
    geometry: Literal["none", "points", "oriented_box"] = "none"


class Prompting(_Record, frozen=True, kw_only=True):
    """How a detector reads text. A request's `classes` are its prompts, and `labels` only the default."""

    template: str
    most_prompts: Positive
    vector_size: Positive
    # For a request that does not choose its own.
    score_threshold: float
    iou_threshold: float
    # Checks of the network use these. They are the labels, if there are any.
    trial_prompts: tuple[str, ...]
    trial_vectors: FileName = "trial_vectors.bin"  # FP32 [len(trial_prompts),D]
    encoder: FileName = "text_encoder.onnx"  # from INT64 [B,T] token ids to FP32 [B,D]
    tokenizer: FileName = "tokenizer.json"

    @property
    def thresholds(self) -> dict[str, float]:
        return {"score_threshold": self.score_threshold, "iou_threshold": self.iou_threshold}


class Shape(_Record, frozen=True, kw_only=True):
    """A smaller input that a network of one graph also takes. Pictures keep their scale, with less padding.

    `file` is an ONNX graph with no nodes. It has the inputs, outputs and constants that differ in this shape.
    """

    height: Positive
    width: Positive
    file: FileName
    outputs: tuple[TensorSpec, ...]


class Answer(_Record, frozen=True, kw_only=True):
    """What one head of a network says about a whole picture or region. `answers.py` has the kinds."""

    name: str = ""  # in a network with one head, a stage's name takes its place
    kind: contract.AnswerKind
    size: Positive  # its classes, the steps of its text, or the length of its vector
    labels: tuple[str, ...] = ()  # its classes, or its alphabet


class ChainStage(_Record, frozen=True, kw_only=True):
    """A network that looks at objects which earlier ones have found. Its files are in the same folder."""

    name: str
    model: "Detector"  # with no further shapes, and no stages
    class_ids: tuple[int, ...]  # those that it looks at, as places in the chain's `served_labels`
    most_objects: Positive  # that it looks at in one picture, and that it adds
    batch_factor: Positive = 1  # a small input leaves room for a larger batch than the first detector's
    turns_upright: bool = False  # whether it sees an oriented box, or else the upright box around that
    # Behind a model that reads text: the prompts whose objects it looks at. None is all of a request's.
    prompts: tuple[str, ...] | None = None
    # How its network was built. Serving does not read these.
    precision: Precision = "fp32"
    provenance: "Provenance | None" = None

    @property
    def answers(self) -> tuple[Answer, ...]:
        """Empty for a detector, which adds objects."""
        model = self.model
        if model.classifies and not model.heads:
            return (Answer(name=self.name, kind="class", size=len(model.labels), labels=model.labels),)
        if len(model.heads) == 1:
            return (replace(model.heads[0], name=self.name),)
        return tuple(replace(head, name=f"{self.name}_{head.name}") for head in model.heads)

    def batch_for(self, lane_batch: int) -> int:
        return max(lane_batch, min(lane_batch * self.batch_factor, _LARGEST_STAGE_BATCH))


class Detector(_Variant, frozen=True, kw_only=True, tag="detector"):
    """Pictures in, detections out. Every tensor of `network` has a batch axis and fixed other sides."""

    recipe: Recipe
    network: tuple[Step, ...]
    outputs: tuple[TensorSpec, ...]  # CANDIDATES, then any mask tensors; without the batch axis
    labels: tuple[str, ...]
    nms: bool = True
    masks: MaskKind | None = None
    fields: tuple[Field, ...] = ()  # the further columns of CANDIDATES, in order
    # A classifier has a candidate for each class, whose box reaches past every side of the picture.
    classifies: bool = False
    # Only where it `classifies`, and is no plain classifier. A classifier's heads share out its candidates in
    # order. A reader or an embedding has one candidate, whose further columns hold its answer.
    heads: tuple[Answer, ...] = ()
    stages: tuple[ChainStage, ...] = ()
    # The IoU threshold of an NMS that stays inside `network`. A request can only tighten it.
    own_iou_threshold: float | None = None
    # That NMS's score threshold. An answer to a lower one is marked as cut short.
    own_score_threshold: float | None = None
    # Whether the last row of CANDIDATES is no object, but tells of the best label that found no room.
    has_left_out_row: bool = False
    keypoint_names: tuple[tuple[str, ...], ...] = ()  # by class id, where the export has them
    shapes: tuple[Shape, ...] = ()  # beside the recipe's own, largest first
    prompting: Prompting | None = None

    def in_each_shape(self) -> tuple["Detector", ...]:
        """This detector, and then what it becomes in each of `shapes`. A shape's number is its place here."""
        return (self, *map(self._in_shape, self.shapes))

    def _in_shape(self, shape: Shape) -> "Detector":
        (graph,) = self.network
        recipe = replace(self.recipe, height=shape.height, width=shape.width)
        network = (replace(graph, constants=shape.file),)
        return replace(self, recipe=recipe, network=network, outputs=shape.outputs, shapes=())

    @property
    def detectors(self) -> tuple["Detector", ...]:
        """The networks whose candidates become an answer's rows: this one, and its detecting stages."""
        return (self, *(stage.model for stage in self.stages if not stage.model.classifies))

    @property
    def served_labels(self) -> tuple[str, ...]:
        return tuple(label for detector in self.detectors for label in detector.labels)

    @property
    def served_fields(self) -> tuple[Field, ...]:
        """Those of all `detectors`. Of several with one output, the largest has room for the others."""
        fields = [field for detector in self.detectors for field in detector.fields]
        return tuple(
            max((field for field in fields if field.output == output), key=lambda field: field.shape)
            for output in dict.fromkeys(field.output for field in fields)
        )

    @property
    def served_answers(self) -> tuple[Answer, ...]:
        """The answers that each row has. A classifier by itself has none, as its rows are its classes."""
        if self.task in ("text", "embedding"):
            return self.heads
        return tuple(answer for stage in self.stages for answer in stage.answers)

    @property
    def serves_masks(self) -> bool:
        return any(detector.masks for detector in self.detectors)

    @property
    def serves_parents(self) -> bool:
        return len(self.detectors) > 1

    @property
    def class_count(self) -> int:
        """The most classes that the network tells apart for one request."""
        return self.prompting.most_prompts if self.prompting else len(self.labels)

    @property
    def oriented_column(self) -> int:
        """The column of CANDIDATES at which the oriented box starts, or 0 if there is none."""
        column = CANDIDATE_COLUMNS
        for field in self.fields:
            if field.geometry == "oriented_box":
                return column
            column += math.prod(field.shape)
        return 0

    @property
    def task(self) -> contract.Task:
        if self.heads and self.heads[0].kind in ("text", "vector"):
            return "text" if self.heads[0].kind == "text" else "embedding"
        if self.classifies or self.masks:
            return "classify" if self.classifies else "segment"
        if self.oriented_column:
            return "oriented"
        return "pose" if any(field.geometry == "points" for field in self.fields) else "detect"

    @property
    def pixels(self) -> TensorSpec:
        return TensorSpec(PIXELS, "uint8", (self.recipe.height, self.recipe.width, 3))


class Tensors(_Variant, frozen=True, kw_only=True, tag="tensors"):
    """A graph or engine served unchanged. Shapes leave out the batch axis when `network.batched`.

    Here `batched=False` means that there is no batch axis to speak of: each request runs as it comes.
    """

    network: Graph | Plan
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str] = {}


class ShapeRange(_Record, frozen=True):
    """The whole shapes, batch axis included, that an engine accepts for one input."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


class BuilderOptions(_Record, frozen=True, kw_only=True):
    """How TensorRT builds this model's engines."""

    workspace_mib: Positive | None = None
    usual_batch: Positive | None = None
    shapes: dict[str, ShapeRange] = {}
    timing_cache: bool = False  # unused, but stored manifests hold it
    sparse_weights: bool = False
    plugin_libraries: tuple[str, ...] = ()
    dla_core: int | None = None


class Limits(_Record, frozen=True, kw_only=True):
    max_image_bytes: Positive = 64_000_000
    max_image_pixels: Positive = 120_000_000
    # For files with more than 8 bits a value. None admits only those that use the range of 16 unsigned bits.
    value_range: ValueRange | None = None
    # Decoded pictures that one lane holds at once. A larger picture is worked on alone.
    decode_budget_bytes: Positive = 256_000_000
    # The pictures of requests that wait on each device. Further requests get UNAVAILABLE.
    max_queue_bytes: Positive = 512_000_000
    # A process that spends longer than this on one batch is taken for hung, and is ended.
    max_batch_seconds: Positive = 120
    # How long a result waits for an ensemble's next step, which never comes for a cancelled request.
    lease_seconds: Positive = 30
    # Video streams on each device, and how long one keeps its decoder with no request.
    max_streams: Positive = 256
    stream_idle_seconds: Positive = 10


class Serving(_Record, frozen=True, kw_only=True):
    """How Triton runs the model. The configs are written from this."""

    layout: Layout = "ensemble"
    device: Device = "cpu"
    target: Literal["server", "jetson"] = "server"
    max_batch: Positive = 32  # the most images in a request
    instances: dict[Stage, Positive] = {}  # a stage that is left out has one
    queue_delay_us: int = 0
    max_queue: int = 0  # the most requests that wait on each device; 0 leaves it to the backend
    limits: Limits = Limits()
    # The batches that a runner works on at once, and the most images in each. 0 leaves it to the runner.
    lanes: Annotated[int, msgspec.Meta(ge=0)] = 0
    lane_batch: Annotated[int, msgspec.Meta(ge=0)] = 0

    @property
    def largest_lane_batch(self) -> int:
        return min(self.max_batch, self.lane_batch or _USUAL_LANE_BATCH)


class Provenance(_Record, frozen=True, kw_only=True):
    source: str  # a file or model name, never a path
    sha256: str
    family: str  # for people, and for `with_usual_own_iou`
    boxwright_version: str


class Manifest(_Record, frozen=True, kw_only=True):
    format: int = FORMAT
    model: Detector | Tensors
    precision: Precision = "fp32"
    serving: Serving = Serving()
    builder: BuilderOptions = BuilderOptions()
    provenance: Provenance

    @property
    def detector(self) -> Detector:
        if not isinstance(self.model, Detector):
            raise BoxwrightError("this model was built with --tensors, so it has no detections to give")
        return self.model

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every step of the network, and of its stages."""
        if not isinstance(self.model, Detector):
            return (self.model.network,)
        return (*self.model.network, *(step for stage in self.model.stages for step in stage.model.network))

    @property
    def shape_steps(self) -> tuple[Step, ...]:
        """The network's step in each further shape."""
        further = self.model.in_each_shape()[1:] if isinstance(self.model, Detector) else ()
        return tuple(step for detector in further for step in detector.network)

    @property
    def shape_files(self) -> list[str]:
        return [shape.file for shape in self.model.shapes] if isinstance(self.model, Detector) else []

    @property
    def text_files(self) -> list[str]:
        prompting = self.model.prompting if isinstance(self.model, Detector) else None
        return [prompting.encoder, prompting.tokenizer, prompting.trial_vectors] if prompting else []


def with_usual_own_iou(manifest: Manifest) -> Manifest:
    """Fills in the exporter's default thresholds for a network whose own NMS does not state them."""
    model, family = manifest.model, manifest.provenance.family
    if not isinstance(model, Detector):
        return manifest
    if any(isinstance(step, Plan) for step in model.network):
        iou, score = (0.65, 0.5) if family == "yolov6" else (0.45, 0.25)
    elif family == "maskrcnn" and len(model.network) == 1:
        iou, score = 0.5, 0.05
    else:
        return manifest
    usual = {"own_iou_threshold": iou, "own_score_threshold": score}
    unstated = {name: value for name, value in usual.items() if getattr(model, name) is None}
    return replace(manifest, model=replace(model, nms=True, **unstated))


class _FormatOnly(msgspec.Struct):
    format: int


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It had at most one stage: a classifier, with no name and no limit."""
    match stored:
        case {"model": {"second_stage": {"classifier": dict()} as second, "labels": list(labels)} as model}:
            classifier, class_ids = second.pop("classifier"), second.get("class_ids")
            classifier.pop("second_stage", None)
            second["class_ids"] = list(range(len(labels))) if class_ids is None else class_ids
            second |= {"name": contract.UNNAMED_STAGE, "most_objects": contract.MOST_TILED_DETECTIONS}
            model["stages"] = [second | {"model": classifier}]
    if isinstance(stored.get("model"), dict):
        stored["model"].pop("second_stage", None)
    return stored | {"format": FORMAT}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        content = path.read_bytes()
        found = msgspec.json.decode(content, type=_FormatOnly).format
        if found > FORMAT:
            raise BoxwrightError(f"{path} has format {found}, and this Boxwright reads {FORMAT}: upgrade it")
        stored = msgspec.json.decode(content)
        return with_usual_own_iou(msgspec.convert(_from_format_1(stored) if found < 2 else stored, Manifest))
    except (OSError, msgspec.DecodeError) as error:
        raise BoxwrightError(f"cannot read {path}: {error}; build the model again") from error


def write_manifest(manifest: Manifest, folder: Path) -> None:
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
