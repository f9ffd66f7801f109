"""Where a run's results go."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress

from boxwright_tools.detecting.hints import TileHint
from boxwright_tools.detecting.inputs import Source


class Outlets(NamedTuple):
    record: Callable[[str], None]
    note_events: Callable[[str], None]
    targets: dict[Source, Path]  # of annotated pictures and videos
    folder: Path | None  # for the videos of a sources file's cameras
    tile_hint: TileHint
    progress: Progress

    def write(self, printed: str, recorded: str) -> None:
        self.record(recorded)
        print(printed, end="", flush=True)
