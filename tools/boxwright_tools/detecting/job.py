"""What holds for every source of a run."""

from pathlib import Path
from typing import NamedTuple

from boxwright_client.contract import Parameters
from boxwright_tools.detecting.records import Wording


class Job(NamedTuple):
    model: str
    parameters: Parameters
    masks: bool
    track: bool
    max_fps: float | None
    wording: Wording
    draws: bool
    font: Path | None
