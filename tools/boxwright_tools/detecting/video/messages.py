"""What the command and its workers tell each other."""

from pathlib import Path
from typing import NamedTuple

from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.video.cameras import Camera
from boxwright_tools.detecting.video.summary import Entry
from boxwright_tools.outputs import Ending


class Watch(NamedTuple):
    """Start on a source, or take its new address, lines and zones. `target` is for its annotated video."""

    camera: Camera
    target: Path | None
    is_recording: bool  # that video takes no earlier one's place


class Drop(NamedTuple):
    name: str


class Stop(NamedTuple):
    pass


Command = Watch | Drop | Stop


class Started(NamedTuple):
    """A source's first frame has come."""

    name: str
    image_size: tuple[int, int]
    stated_frames: int


class Text(NamedTuple):
    """Of some frames of one source: for stdout, for the file of `-o`, and for that of `--events`."""

    name: str
    frames: int
    printed: str
    recorded: str
    events: str


class Problem(NamedTuple):
    name: str
    message: str
    ending: Ending | None  # of the source, unless it goes on
    has_opened: bool


class Notice(NamedTuple):
    """A line for stderr."""

    text: str


class Tally(NamedTuple):
    name: str
    entry: Entry


class SourceEnded(NamedTuple):
    """By itself, and not by a command."""

    source: InputSource


Report = Started | Text | Problem | Notice | Tally | SourceEnded
