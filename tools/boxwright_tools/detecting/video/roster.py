"""A run's sources of video, from the command line and the sources file, and the options that they share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright_client import Client, InvalidInputError, ModelDescription
from boxwright_client.counting import Line, Zone
from boxwright_client.transport import Query
from boxwright_client.video.cameras import Camera, CameraDefaults, CameraPlan, Shape
from boxwright_client.video.sources_file import follow_sources, split_numbers
from boxwright_tools.console import UsageError
from boxwright_tools.detecting.inputs import InputSource


class VideoOptions(NamedTuple):
    track: bool = False
    lines: Mapping[str, Line] = {}
    zones: Mapping[str, Zone] = {}
    sources_file: Path | None = None
    summary: Path | None = None
    events: Path | None = None
    max_fps: float | None = None
    processes: int | None = None


def parse_shapes(words: Iterable[str], kind: type[Shape], flag: str) -> dict[str, Shape]:
    """From NAME=X1,Y1,X2,Y2,..."""
    shapes: dict[str, Shape] = {}
    for word in words:
        name, _, numbers = (part.strip() for part in word.rpartition("="))
        if not name:
            raise UsageError(f"{word!r:.80} needs a name, as in door=640,0,640,720", flag)
        if name in shapes:
            raise UsageError(f"two are named {name!r}", flag)
        try:
            shapes[name] = kind(split_numbers(numbers))
        except InvalidInputError as error:
            raise UsageError(f"{name}: {error}", flag) from error
    return shapes


class Roster:
    def __init__(
        self, client: Client, sources: Sequence[InputSource], options: VideoOptions, query: Query, draws: bool
    ) -> None:
        self.options, self._client = options, client
        self._models: dict[str, ModelDescription] = {}
        # By name: those of the command line, and those of the file.
        self.given = {source.name: Camera(source.location) for source in sources if source.kind != "picture"}
        self._file = follow_sources(options.sources_file) if options.sources_file else None
        self.listed = self._file.value if self._file else {}
        self._refuse_shared_names(self.listed)
        self.has_video = bool(self.given or self._file)
        self.tracks = bool(options.track or options.events or self.place_names)
        if not self.has_video and (self.tracks or options.summary or options.max_fps):
            raise UsageError(
                "tracking, counting and --max-fps are for video, and these inputs are all pictures"
            )
        if options.events and not (self.place_names or self._file):
            raise UsageError("events happen at lines and zones: add --line or --zone", "--events")
        self._defaults = CameraDefaults(
            query, options.max_fps, options.lines, options.zones, self.tracks, pixels=draws, keeps_yuv=True
        )

    @property
    def place_names(self) -> set[str]:
        shapes = [self.options.lines, self.options.zones]
        shapes += [
            each for camera in self.listed.values() for each in (camera.places.lines, camera.places.zones)
        ]
        return {name for named in shapes for name in named}

    def describe(self, model: str) -> ModelDescription:
        """It is remembered, so that the file can be edited while the server is away."""
        if model not in self._models:
            self._models[model] = self._client.describe(model)
        return self._models[model]

    def plan(self, name: str) -> CameraPlan:
        return self._plan(name, self.given.get(name) or self.listed[name])

    def take_saved_change(self) -> tuple[list[str], list[str]]:
        """The names of the cameras that are new or changed, and of those that are gone.

        A bad edit raises, once.
        """
        if self._file is None or (cameras := self._file.saved_change()) is None:
            return [], []
        self._refuse_shared_names(cameras)
        changed = [name for name, camera in cameras.items() if camera != self.listed.get(name)]
        for name in changed:
            self._plan(name, cameras[name])
        earlier, self.listed = self.listed, cameras
        return changed, [name for name in earlier if name not in cameras]

    def _plan(self, name: str, camera: Camera) -> CameraPlan:
        try:
            return self._defaults.plan(camera, self.describe(self._defaults.model_of(camera)))
        except InvalidInputError as error:
            raise InvalidInputError(f"{name}: {error}") from None

    def _refuse_shared_names(self, cameras: Mapping[str, Camera]) -> None:
        if twice := cameras.keys() & self.given.keys():
            raise InvalidInputError(f"{self.options.sources_file}: {min(twice)} is on the command line too")
