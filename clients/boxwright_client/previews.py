"""The pictures that results show in a notebook, kept so that many results cannot fill the memory."""

import base64
import io
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.picture_inputs import Picture, read_picture
from boxwright_client.wire import Payload

_KEPT_PICTURES = 16
_LONGEST_SIDE = 1280
_JPEG_QUALITY = 85


class RecentPicture:
    """Only the latest few hold their content. An older one reads its file again, if it has a path."""

    __slots__ = ("__weakref__", "_byte_size", "_path", "_payload")
    _latest: ClassVar[deque["weakref.ref[RecentPicture]"]] = deque()

    def __init__(self, payload: Payload) -> None:
        self._payload: Payload | None = payload
        self._path, self._byte_size = payload.path, len(payload.data)
        self._latest.append(weakref.ref(self))
        if len(self._latest) > _KEPT_PICTURES and (oldest := self._latest.popleft()()):
            oldest._payload = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A result that is pickled or copied leaves its picture behind."""
        return type(None), ()

    def data_url(self, found: Detections) -> str | None:
        from PIL import Image

        from boxwright_client.drawing import draw

        with suppress(InvalidInputError):  # the file has gone, or cannot be decoded here
            if (picture := self._picture()) is not None:
                image = Image.fromarray(draw(picture, found))
                image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
                image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
                return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        return None

    def _picture(self) -> "Picture | None":
        if payload := self._payload:
            shape = payload.frame_shape
            return np.frombuffer(payload.data, np.uint8).reshape(shape) if shape else payload.data
        data = self._path and read_picture(self._path, "rgb")
        # Programs save one picture after another under the same name.
        return data if isinstance(data, bytes) and len(data) == self._byte_size else None
