"""What goes to a server and comes back: pictures as tensors, and a model's description and detections."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client import contract
from boxwright_client.class_filter import format_classes
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError, ServerError
from boxwright_client.masks import Masks
from boxwright_client.pixel_values import ValueRange
from boxwright_client.transport import InputTensor, ModelConfig, Query, Reply

Picture = str | PathLike[str] | bytes | bytearray | memoryview | NDArray[Any]
ChannelOrder = Literal["rgb", "bgr"]

# Protobuf and Triton both stop at 2 GiB a request. The server's own, lower limit is its to set.
_MOST_BYTES = 2_000_000_000
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class ModelDescription:
    """`labels` is indexed by class id, and `second_labels` by the class id of a second stage."""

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


def describe(name: str, config: ModelConfig) -> ModelDescription:
    parameters = config.parameters
    if contract.LABELS_PARAMETER not in parameters or not set(contract.BOX_OUTPUTS) <= set(config.outputs):
        raise ServerError(f"{name!r} takes tensors, not pictures: call it with tritonclient")
    older_task = '"segment"' if contract.DET_MASKS in config.outputs else '"detect"'
    size = json.loads(parameters.get(contract.INPUT_SIZE_PARAMETER, "null"))
    value_range = json.loads(parameters.get(contract.VALUE_RANGE_PARAMETER, "null"))
    return ModelDescription(
        name,
        tuple(config.versions),
        json.loads(parameters.get(contract.TASK_PARAMETER, older_task)),
        tuple(json.loads(parameters[contract.LABELS_PARAMETER])),
        tuple(json.loads(parameters.get(contract.SECOND_LABELS_PARAMETER, "[]"))),
        config.max_batch,
        tuple(config.outputs),
        size and (size[0], size[1]),
        json.loads(parameters.get(contract.VIDEO_MODEL_PARAMETER, "null")),
        tuple(value_range) if isinstance(value_range, list) else value_range,
        tuple(map(tuple, json.loads(parameters.get(contract.KEYPOINT_NAMES_PARAMETER, "[]")))),
        json.loads(parameters.get(contract.LEAST_SCORE_PARAMETER, "0")),
    )


class Payload(NamedTuple):
    """An encoded file or, with a `frame_shape`, RGB pixels. It shares no memory with the caller's picture."""

    data: bytes
    frame_shape: tuple[int, ...] | None = None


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


def load_payload(picture: Picture, channel_order: ChannelOrder) -> Payload:
    if isinstance(picture, np.ndarray):
        pixels = rgb_pixels(picture, channel_order)
        _check_size(pixels.nbytes)
        return Payload(pixels.tobytes(), pixels.shape)
    if isinstance(picture, bytes | bytearray | memoryview):
        _check_size(len(picture))
        return Payload(bytes(picture))
    if not isinstance(picture, str | PathLike):
        raise InvalidInputError(f"a picture is a path, bytes or a NumPy array, not {type(picture).__name__}")
    path = picture if isinstance(picture, Path) else Path(picture)
    try:
        _check_size(path.stat().st_size)
        return Payload(path.read_bytes())
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error


def check_pixels(array: NDArray[Any], channel_order: ChannelOrder) -> None:
    if channel_order not in ("rgb", "bgr"):
        raise InvalidInputError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}")
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InvalidInputError(f"an array must be uint8 [H,W,3], not {array.dtype} {list(array.shape)}")


def rgb_pixels(array: NDArray[Any], channel_order: ChannelOrder) -> NDArray[np.uint8]:
    check_pixels(array, channel_order)
    if channel_order == "rgb":
        return array
    import cv2

    # Many times faster than copying `array[..., ::-1]`.
    return np.asarray(cv2.cvtColor(array, cv2.COLOR_BGR2RGB), dtype=np.uint8)


def _check_size(byte_size: int) -> None:
    if byte_size > _MOST_BYTES:
        raise InvalidInputError(f"the picture has {byte_size:,} bytes; a request holds {_MOST_BYTES:,}")


def input_tensor(payloads: Sequence[Payload]) -> InputTensor:
    """Any number of files, or of frames that have one shape."""
    shape = payloads[0].frame_shape
    if shape is not None:
        return InputTensor(contract.FRAME, "UINT8", (len(payloads), *shape), [data for data, _ in payloads])
    parts = [part for data, _ in payloads for part in (_LENGTH.pack(len(data)), data)]
    return InputTensor(contract.IMAGE, "BYTES", (len(payloads), 1), parts)


def read_detections(reply: Reply, model: ModelDescription, query: Query) -> list[Detections]:
    """Each result owns its arrays, so keeping one does not keep the reply."""
    outputs = reply.outputs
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
    rows_each = len(scores) // len(counts)
    most, classifies = query.parameters.max_detections, model.task == "classify"
    found = []
    for index, (count, (height, width)) in enumerate(zip(counts, sizes, strict=True)):
        rows = slice(index * rows_each, index * rows_each + count)
        is_cut_short = count < rows_each and bool(class_ids[rows.stop] == contract.CUT_SHORT)
        own: dict[str, Any] = {name: values[rows].copy() for name, values in fields.items()}
        if "second_class_ids" in own:
            own["second_labels"] = _labels_of(own["second_class_ids"], model.second_labels, skipped=-1)
        found.append(
            Detections(
                boxes[rows].copy(),
                scores[rows].copy(),
                class_ids[rows].copy(),
                _labels_of(class_ids[rows], model.labels),
                (height, width),
                None if masks is None else Masks(masks[rows], (height, width)),
                reply.version,
                from_classifier=classifies,
                capped=is_cut_short or (count >= most and not classifies),
                value_range=model.value_range,
                **own,
            )
        )
    return found


def _labels_of(class_ids: NDArray[np.int32], labels: Sequence[str], skipped: int | None = None) -> list[str]:
    numbers = class_ids.tolist()
    if not all(0 <= number < len(labels) or number == skipped for number in numbers):
        raise ServerError(
            f"the model gave a class that is not among its {len(labels)} labels; build it again"
        )
    return ["" if number == skipped else labels[number] for number in numbers]


def _split_strings(tensor: bytes) -> list[bytes]:
    strings, end = [], 0
    while end < len(tensor):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(tensor, end)[0]
        strings.append(tensor[start:end])
    return strings
