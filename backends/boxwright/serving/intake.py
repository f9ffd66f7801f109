"""Reads and checks a request's inputs."""

import base64
import binascii
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import Limits, TensorSpec
from boxwright.pictures import Picture, admit
from boxwright.refusal import RefusalError
from boxwright.serving.requests import Request
from boxwright.wiring import KEPT
from boxwright_client import contract


def read_pictures(request: Request, limits: Limits) -> list[Picture]:
    if len(request.inputs) != 1:
        names = ", ".join(contract.INPUTS)
        raise RefusalError("tensor", f"send exactly one of the inputs {names}; got {len(request.inputs)}")
    ((name, values),) = request.inputs.items()
    if not len(values):
        raise RefusalError("tensor", f"{name} holds no picture: its batch size is 0")
    if name == contract.FRAME:
        return [admit(frame, limits) for frame in values]
    files = values.ravel().tolist()
    return [admit(_from_base64(file) if name == contract.IMAGE_BASE64 else file, limits) for file in files]


def read_sizes(request: Request, limits: Limits) -> list[tuple[int, int]]:
    """Clients can call a step directly, and the kernels trust what these three functions pass."""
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
