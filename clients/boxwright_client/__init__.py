"""The client of a Boxwright server.

Names are imported on first use, because the backend and `boxwright --help` need only the contract and errors.
"""

import importlib
from typing import TYPE_CHECKING

from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)

if TYPE_CHECKING:
    from boxwright_client.async_client import AsyncClient
    from boxwright_client.client import Client
    from boxwright_client.detections import Detections
    from boxwright_client.drawing import draw
    from boxwright_client.masks import Masks
    from boxwright_client.tracking import Tracker
    from boxwright_client.transport import Tls
    from boxwright_client.video.camera_record import SourceStatistics
    from boxwright_client.video.cameras import Camera
    from boxwright_client.video.news import CameraEvent, VideoFrame
    from boxwright_client.video.run import VideoRun
    from boxwright_client.video.updates import DamagedVideoError
    from boxwright_client.wire import ModelDescription

__all__ = [
    "AsyncClient",
    "BoxwrightError",
    "Camera",
    "CameraEvent",
    "Client",
    "DamagedVideoError",
    "Detections",
    "InvalidInputError",
    "Masks",
    "ModelDescription",
    "ModelNotFoundError",
    "OverloadedError",
    "RequestTimeoutError",
    "ServerError",
    "ServerUnavailableError",
    "SourceStatistics",
    "Tls",
    "Tracker",
    "VideoFrame",
    "VideoRun",
    "draw",
]

_MODULE_BY_NAME = {
    "AsyncClient": "async_client",
    "Camera": "video.cameras",
    "CameraEvent": "video.news",
    "Client": "client",
    "DamagedVideoError": "video.updates",
    "Detections": "detections",
    "Masks": "masks",
    "ModelDescription": "wire",
    "SourceStatistics": "video.camera_record",
    "Tls": "transport",
    "Tracker": "tracking",
    "VideoFrame": "video.news",
    "VideoRun": "video.run",
    "draw": "drawing",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
