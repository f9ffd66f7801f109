"""What one picture or frame gave."""

from typing import NamedTuple

from boxwright_client import Detections
from boxwright_tools.detecting.inputs import Source


class Result(NamedTuple):
    source: Source
    found: Detections
    frame: int | None = None
    time: float = 0.0  # of a frame, in seconds from the first
