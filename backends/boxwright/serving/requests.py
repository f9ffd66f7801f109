"""A Triton request as the fronts see it, and the reading and checking of its parameters and inputs."""

import base64
import binascii
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from boxwright.manifest import Detector, Limits, TensorSpec
from boxwright.pictures import Picture, admit
from boxwright.prompts import for_detector
from boxwright.refusal import RefusalError
from boxwright.serving import client_frames
from boxwright.wiring import KEPT
from boxwright_client import contract, frame_memory
from boxwright_client.contract import Parameters, parse_parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.picture_files import JPEG_SIGNATURE

Arrays = dict[str, NDArray[Any]]

# Why a request may take so long that no other should wait behind it.
Slowness = Literal["tiles", "cpu_file", "new_prompts"]
# Arrays by output name.
Reply = Arrays | BoxwrightError

_LENT_MARKS = (frame_memory.MARK, frame_memory.JPEG_MARK)
_QUICK_STARTS = (
    (contract.IMAGE, (JPEG_SIGNATURE, *_LENT_MARKS)),
    (contract.IMAGE_BASE64, base64.b64encode(JPEG_SIGNATURE)),
)


class Request(Struct):
    inputs: Mapping[str, NDArray[Any]]  # each with a batch axis
    parameters: str  # JSON
    outputs: Sequence[str]  # the names that the request wants
    files: list[Picture] | None = None  # its picture files and lent pictures, once they have been read
    send_early: Callable[[Reply], None] | None = None  # if it need not wait for the rest of its batch
    sent: Reply | None = None  # by that


def parameters_reader(detector: Detector) -> Callable[[str], Parameters]:
    """Reads `Request.parameters`. It remembers them, since most clients send the same again and again."""
    return lru_cache(maxsize=256)(partial(_read_parameters, detector))


def _read_parameters(detector: Detector, text: str) -> Parameters:
    with RefusingBadParameters():
        given = parse_parameters(json.loads(text))
        parameters = for_detector(given, detector)
        if (own := detector.own_iou_threshold) is None:
            return parameters
        return parameters._replace(iou_threshold=_iou_after(own, given))


class RefusingBadParameters:
    """Not a generator: from Python 3.12 on, the error would hold that in a cycle, with its whole batch."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InvalidInputError):
            raise RefusalError("parameter", str(error)) from None
        if isinstance(error, ValueError):  # Triton writes NaN and infinity in a way that is not JSON
            message = "a parameter is NaN or infinite; thresholds go from 0 to 1"
            raise RefusalError("parameter", message) from None


def _iou_after(own: float, given: Parameters) -> float:
    """The IoU threshold for a network that has run its `own` NMS, whose dropped boxes are gone for good."""
    asked, usual = given.iou_threshold, Parameters().iou_threshold
    if "iou_threshold" not in given.chosen:
        return max(usual, own)
    if asked <= own:
        return asked
    # Some clients always send these three, so the default among them is not a choice.
    if asked == usual and {"score_threshold", "max_detections"} <= set(given.chosen):
        return usual
    raise InvalidInputError(
        f"iou_threshold can be at most {own:g} for this model, not {asked:g}, because its own NMS has "
        "already dropped the boxes that overlap more; leave it out, or build an export with a higher "
        "threshold (for an engine, state that with --engine-iou)"
    )


def read_pictures(request: Request, limits: Limits) -> list[Picture]:
    if request.files:
        return request.files
    if len(request.inputs) != 1:
        names = ", ".join(contract.INPUTS)
        raise RefusalError("tensor", f"send exactly one of the inputs {names}; got {len(request.inputs)}")
    ((name, values),) = request.inputs.items()
    if not len(values):
        raise RefusalError("tensor", f"{name} holds no picture: its batch size is 0")
    if name == contract.FRAME:
        return [admit(frame, limits) for frame in values]
    files = values.ravel().tolist()
    if name == contract.IMAGE_BASE64:
        files = map(_from_base64, files)
    elif files[0].startswith(_LENT_MARKS):
        files = map(client_frames.read_picture, files)
    request.files = [admit(file, limits) for file in files]
    return request.files


def has_cpu_file(request: Request, limits: Limits) -> bool:
    """Whether it holds a file that only the CPU decodes. Only JPEGs are read, as others are slow to check."""
    if contract.FRAME in request.inputs:
        return False
    for name, starts in _QUICK_STARTS:
        if name in request.inputs and not all(file.startswith(starts) for file in request.inputs[name].flat):
            return True
    pictures = read_pictures(request, limits)
    return not all(each.is_plain_jpeg or isinstance(each.content, np.ndarray) for each in pictures)


def read_sizes(request: Request, limits: Limits) -> list[tuple[int, int]]:
    """Clients can call a step directly, so this and the next two check all that a kernel takes on trust."""
    if contract.IMAGE_SIZE not in request.inputs:
        raise RefusalError("tensor", f"a step that is sent real tensors needs {contract.IMAGE_SIZE} too")
    sizes = [(height, width) for height, width in request.inputs[contract.IMAGE_SIZE].tolist()]
    if not sizes or not all(
        height > 0 and 0 < height * width <= limits.max_image_pixels for height, width in sizes
    ):
        raise RefusalError("tensor", f"{contract.IMAGE_SIZE} is out of range")
    return sizes


def read_tensors(request: Request, specs: Sequence[TensorSpec], slot: int) -> dict[str, bytes]:
    """One picture's share of an earlier stage's real outputs, flat or in their own shapes."""
    for spec in specs:
        if (size := request.inputs[spec.name][slot].size) != math.prod(spec.shape):
            raise RefusalError(
                "tensor",
                f"{spec.name} has {size} values for an image; it must hold {list(spec.shape)}, or a token",
            )
    return {spec.name: request.inputs[spec.name][slot].tobytes() for spec in specs}


def read_kept(padded: NDArray[Any], candidates: int) -> bytes:
    rows = padded[padded[:, 4] > 0]
    if len(rows) > contract.MOST_DETECTIONS or not np.isfinite(rows).all():
        raise RefusalError("tensor", f"{KEPT} must have at most {contract.MOST_DETECTIONS} rows, all finite")
    if not ((rows[:, 6] >= 0) & (rows[:, 6] < candidates)).all():
        raise RefusalError("tensor", f"{KEPT} names a candidate that does not exist")
    return bytes(rows.tobytes())


def _from_base64(text: bytes) -> bytes:
    try:
        # The `base64` command wraps its lines.
        return base64.b64decode(b"".join(text.split()), validate=True)
    except binascii.Error as error:
        raise RefusalError("format", f"{contract.IMAGE_BASE64} is not plain base64: {error}") from None
