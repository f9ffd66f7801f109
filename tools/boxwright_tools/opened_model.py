"""`open_model`: a model's file with the client's methods, and no server to start."""

import os
import weakref
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from boxwright_client import Client, Detections
from boxwright_client.picture_inputs import Picture
from boxwright_client.session import DEFAULT_TIMEOUT_S
from boxwright_client.wire import ModelDescription
from boxwright_tools.cli.build_keywords import request_from_keywords
from boxwright_tools.private.server import served_privately

if TYPE_CHECKING:
    from boxwright_client.video.cameras import Cameras
    from boxwright_client.video.run import VideoRun


class OpenedModel:
    """Each method is `Client`'s, less the model's name. Threads may share it."""

    def __init__(self, client: Client, name: str, server: ExitStack) -> None:
        self._client, self._name = client, name
        # A notebook seldom closes anything. The client lives as long as the results that are still to come.
        self._stop_server = weakref.finalize(client, server.close)

    def __enter__(self) -> "OpenedModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()
        self._stop_server()

    def describe(self) -> ModelDescription:
        return self._client.describe(self._name)

    def detect(self, picture: Picture, **options: Any) -> Detections:
        return self._client.detect(self._name, picture, **options)

    def detect_many(self, pictures: Iterable[Picture], **options: Any) -> Generator[Any, None, None]:
        return self._client.detect_many(self._name, pictures, **options)

    def detect_video(self, sources: "Cameras", **options: Any) -> "VideoRun":
        return self._client.detect_video(self._name, sources, **options)


def open_model(
    source: str | os.PathLike[str], *, timeout_s: float = DEFAULT_TIMEOUT_S, **build_options: object
) -> OpenedModel:
    """Builds `source` into the cache, and serves it privately until the model is closed or forgotten.

    The keywords are the options of `boxwright build`, as in `labels="coco"` or `size=(384, 640)`.
    """
    source = os.path.expanduser(source)  # noqa: PTH111, since a Path would drop the ./ that marks a folder
    options, name = None, None
    if build_options:
        request = request_from_keywords(source, build_options)
        options, name = request.options, request.name
    with ExitStack() as server:
        url, name = server.enter_context(served_privately(source, options, name))
        return OpenedModel(Client(url, timeout_s=timeout_s), name, server.pop_all())
