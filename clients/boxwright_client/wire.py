"""What goes to a server and comes back: pictures as tensors, and a model's description and detections."""

import json
import os
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from boxwright_client import contract
from boxwright_client.class_filter import format_classes, parse_classes, prompts_in
from boxwright_client.detections import Detections, Preview
from boxwright_client.errors import ServerError
from boxwright_client.frame_memory import FrameMemory
from boxwright_client.masks import Masks
from boxwright_client.picture_inputs import ChannelOrder, Picture, read_picture
from boxwright_client.pixel_values import ValueRange
from boxwright_client.stage_answers import StageDescription, labels_of, read_answers
from boxwright_client.transport import InputTensor, ModelConfig, Query, Reply

_REQUEST_BYTES = 4_000_000
_REFERENCED_BYTES = 32_000_000  # in one request. They do not travel, but a front copies them in turn
_LENGTH = struct.Struct("<I")
# `ndarray.copy` hands Python's lock to another thread however small the array, and then waits to get it back.
_copy = np.positive


class PromptRules(NamedTuple):
    """How a model that reads text takes its prompts, and its thresholds for a request that sets none."""

    template: str
    most_prompts: int
    score_threshold: float
    iou_threshold: float


@dataclass(frozen=True)
class ModelDescription:
    """`labels` is indexed by class id, and `second_labels` by that of the stage with no name."""

    name: str
    versions: tuple[str, ...]
    task: contract.Task
    labels: tuple[str, ...]
    second_labels: tuple[str, ...]
    max_batch: int
    outputs: tuple[str, ...]
    input_size: tuple[int, int] | None  # the network's height and width; older repositories do not say
    video_model: str | None = None  # and they have none
    value_range: ValueRange | None = None  # how it reads files of more than 8 bits
    keypoint_names: tuple[tuple[str, ...], ...] = ()  # by class id, where the model has them
    least_score: float = 0.0  # its own NMS drops whatever scores less
    stages: tuple[StageDescription, ...] = ()
    prompting: PromptRules | None = None  # if it reads text. `labels` then start with its default prompts

    @property
    def own_classes(self) -> int:
        """How many of `labels` are the first detector's. The rest are its detecting stages'."""
        return len(self.labels) - sum(len(stage.labels) for stage in self.stages if stage.kind == "detector")

    @property
    def answers_depend_on_classes(self) -> bool:
        """Whether a reply can be read only with its request's `classes`."""
        return self.prompting is not None or self.own_classes < len(self.labels)

    def first_part_class(self, classes: str | None) -> int | None:
        """As `Detections` has it, for a request with these `classes`."""
        own = self.own_classes
        has_things = not classes or not parse_classes(classes).keys().isdisjoint(self.labels[:own])
        return own if has_things else None

    def for_request(self, parameters: contract.Parameters) -> "ModelDescription":
        """With the labels of this request's answer. Raises if the model would refuse its prompts."""
        if self.prompting is None:
            return self
        own = self.own_classes
        prompts = prompts_in(parameters.classes, self.labels[:own], self.prompting.most_prompts)
        names = self.keypoint_names and ((),) * len(prompts) + self.keypoint_names[own:]
        return replace(self, labels=prompts + self.labels[own:], keypoint_names=names)

    def with_own_defaults(self, parameters: contract.Parameters) -> contract.Parameters:
        """With the thresholds that the server would apply where the caller chose none."""
        if (rules := self.prompting) is None:
            return parameters
        return parameters.with_defaults(
            score_threshold=rules.score_threshold, iou_threshold=rules.iou_threshold
        )


def describe(name: str, config: ModelConfig) -> ModelDescription:
    parameters = config.parameters
    if contract.LABELS_PARAMETER not in parameters or not set(contract.BOX_OUTPUTS) <= set(config.outputs):
        raise ServerError(f"{name!r} takes tensors, not pictures: call it with tritonclient")
    older_task = '"segment"' if contract.DET_MASKS in config.outputs else '"detect"'
    size = json.loads(parameters.get(contract.INPUT_SIZE_PARAMETER, "null"))
    value_range = json.loads(parameters.get(contract.VALUE_RANGE_PARAMETER, "null"))
    second_labels = tuple(json.loads(parameters.get(contract.SECOND_LABELS_PARAMETER, "[]")))
    stages = tuple(
        StageDescription(each["name"], each["kind"], tuple(each["labels"]))
        for each in json.loads(parameters.get(contract.STAGES_PARAMETER, "[]"))
    )
    if second_labels and not stages:  # the config of an older repository
        stages = (StageDescription(contract.UNNAMED_STAGE, "class", second_labels),)
    prompting = json.loads(parameters.get(contract.PROMPTING_PARAMETER, "null"))
    return ModelDescription(
        name,
        tuple(config.versions),
        json.loads(parameters.get(contract.TASK_PARAMETER, older_task)),
        tuple(json.loads(parameters[contract.LABELS_PARAMETER])),
        second_labels,
        config.max_batch,
        tuple(config.outputs),
        size and (size[0], size[1]),
        json.loads(parameters.get(contract.VIDEO_MODEL_PARAMETER, "null")),
        tuple(value_range) if isinstance(value_range, list) else value_range,
        tuple(map(tuple, json.loads(parameters.get(contract.KEYPOINT_NAMES_PARAMETER, "[]")))),
        json.loads(parameters.get(contract.LEAST_SCORE_PARAMETER, "0")),
        stages,
        prompting=prompting and PromptRules(*(prompting[field] for field in PromptRules._fields)),
    )


class Payload(NamedTuple):
    """An encoded file or, with a `frame_shape`, RGB pixels. It shares no memory with the caller's picture."""

    data: bytes | memoryview
    frame_shape: tuple[int, ...] | None = None
    reference: bytes | None = None  # travels in place of pixels that are in a `FrameMemory`
    path: str | None = None

    @property
    def kind(self) -> Hashable:
        """Only payloads of one kind can share a request."""
        return "reference" if self.reference else self.frame_shape

    def fits_after(self, byte_size: int) -> bool:
        """Whether it may join a request that holds so much."""
        return byte_size + len(self.data) <= (_REFERENCED_BYTES if self.reference else _REQUEST_BYTES)


def make_query(model: str, keywords: Mapping[str, Any], masks: bool) -> Query:
    """From a client's `contract.ParameterKeywords`."""
    given = {}
    for name, value in keywords.items():
        if name not in contract.PARAMETER_RULES:
            known = ", ".join(contract.PARAMETER_RULES)
            raise TypeError(f"unexpected keyword argument {name!r}; a request's parameters are {known}")
        given[name] = value.item() if isinstance(value, np.generic) else value
    if given.get("classes") is not None:
        given["classes"] = format_classes(given["classes"])
    return Query(model, contract.parse_parameters(given), masks)


def load_payload(picture: Picture, channel_order: ChannelOrder, memory: FrameMemory | None = None) -> Payload:
    content = read_picture(picture, channel_order)
    if isinstance(content, bytes):
        return Payload(content, path=os.fsdecode(picture) if isinstance(picture, str | os.PathLike) else None)
    shape = content.pixels.shape
    pixels, reference = (memory and memory.take(shape)) or (np.empty(shape, np.uint8), None)
    return Payload(content.copy_to(pixels).data.cast("B"), shape, reference)


def input_tensor(payloads: Sequence[Payload]) -> InputTensor:
    """Any number of one kind."""
    contents = [each.reference or each.data for each in payloads]
    if payloads[0].frame_shape and not payloads[0].reference:
        return InputTensor(contract.FRAME, "UINT8", (len(payloads), *payloads[0].frame_shape), contents)
    parts = [part for content in contents for part in (_LENGTH.pack(len(content)), content)]
    return InputTensor(contract.IMAGE, "BYTES", (len(payloads), 1), parts)


def read_detections(
    reply: Reply, model: ModelDescription, query: Query, previews: Sequence[Preview] = ()
) -> list[Detections]:
    """Each result owns its arrays, so keeping one does not keep the reply."""
    outputs, model = reply.outputs, model.for_request(query.parameters)
    counts = np.frombuffer(outputs[contract.NUM_DETS], np.int32).tolist()
    sizes = np.frombuffer(outputs[contract.IMAGE_SIZE], np.int32).reshape(-1, 2).tolist()
    boxes = np.frombuffer(outputs[contract.DET_BOXES], np.float32).reshape(-1, 4)
    scores = np.frombuffer(outputs[contract.DET_SCORES], np.float32)
    class_ids = np.frombuffer(outputs[contract.DET_CLASSES], np.int32)
    masks = _split_strings(outputs[contract.DET_MASKS]) if contract.DET_MASKS in outputs else None
    fields = {
        field.attribute: np.frombuffer(outputs[name], field.dtype).reshape(
            len(scores), *reply.shapes[name][2:]
        )
        for name, field in contract.FIELDS.items()
        if name in outputs
    }
    answers = {
        stage.name: read_answers(stage, partial(_answer_part, reply, stage.name, len(scores)))
        for stage in model.stages
        if stage.kind != "detector"
    }
    first_part_class = model.first_part_class(query.parameters.classes) if "parents" in fields else None
    rows_each = len(scores) // len(counts)
    most, classifies = query.parameters.max_detections, model.task in contract.WHOLE_PICTURE_TASKS
    found = []
    for index, (count, (height, width)) in enumerate(zip(counts, sizes, strict=True)):
        rows = slice(index * rows_each, index * rows_each + count)
        is_cut_short = count < rows_each and bool(class_ids[rows.stop] == contract.CUT_SHORT)
        own: dict[str, Any] = {name: _copy(values[rows]) for name, values in fields.items()}
        if answers:
            own["stages"] = {name: each.take(range(rows.start, rows.stop)) for name, each in answers.items()}
        found.append(
            Detections(
                _copy(boxes[rows]),
                _copy(scores[rows]),
                _copy(class_ids[rows]),
                labels_of(class_ids[rows], model.labels),
                (height, width),
                None if masks is None else Masks(masks[rows], (height, width)),
                reply.version,
                first_part_class=first_part_class,
                from_classifier=classifies,
                capped=is_cut_short or (count >= most and not classifies),
                value_range=model.value_range,
                preview=previews[index] if previews else None,
                **own,
            )
        )
    return found


def _answer_part(reply: Reply, stage: str, rows: int, part: str, dtype: str) -> Any:
    name = contract.answer_output(stage, part)
    if dtype == "bytes":
        return _split_strings(reply.outputs[name])
    return np.frombuffer(reply.outputs[name], dtype).reshape(rows, *reply.shapes[name][2:])


def _split_strings(tensor: bytes) -> list[bytes]:
    strings, end = [], 0
    while end < len(tensor):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(tensor, end)[0]
        strings.append(tensor[start:end])
    return strings
