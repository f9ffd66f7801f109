"""The client of a Boxwright server.

Names are imported on first use, because the backend and `boxwright --help` need only the contract and errors.
"""

import importlib
from typing import TYPE_CHECKING

from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)

if TYPE_CHECKING:
    from boxwright_client.async_client import AsyncClient
    from boxwright_client.client import Client
    from boxwright_client.description import ModelDescription
    from boxwright_client.detections import Detections
    from boxwright_client.drawing import draw
    from boxwright_client.masks import Masks
    from boxwright_client.tracking import Tracker
    from boxwright_client.transport import ModelInfo, Tls

__all__ = [
    "AsyncClient",
    "BoxwrightError",
    "Client",
    "Detections",
    "InvalidInputError",
    "Masks",
    "ModelDescription",
    "ModelInfo",
    "ModelNotFoundError",
    "RequestTimeoutError",
    "ServerError",
    "ServerUnavailableError",
    "Tls",
    "Tracker",
    "draw",
]

_MODULE_BY_NAME = {
    "AsyncClient": "async_client",
    "Client": "client",
    "Detections": "detections",
    "Masks": "masks",
    "ModelDescription": "description",
    "ModelInfo": "transport",
    "Tls": "transport",
    "Tracker": "tracking",
    "draw": "drawing",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
