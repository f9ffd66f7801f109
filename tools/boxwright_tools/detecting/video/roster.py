"""A run's sources of video, from the command line and the sources file, with their lines and zones."""

from collections.abc import Mapping, Sequence

from boxwright_client import InvalidInputError
from boxwright_tools.console import UsageError
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.video.cameras import Camera, VideoOptions
from boxwright_tools.detecting.video.sources_file import SourcesFile


class Roster:
    def __init__(self, sources: Sequence[InputSource], options: VideoOptions) -> None:
        self.options = options
        # By name: those of the command line, and those of the file.
        self.given = {
            source.name: Camera(source, options.lines, options.zones)
            for source in sources
            if source.kind != "picture"
        }
        self._file = SourcesFile(options.sources_file) if options.sources_file else None
        self.listed = self._completed(self._file.cameras) if self._file else {}
        self.has_video = bool(self.given or self._file)
        self.tracks = bool(options.track or options.events or self.place_names)
        if not self.has_video and (self.tracks or options.summary or options.max_fps):
            raise UsageError(
                "tracking, counting and --max-fps are for video, and these inputs are all pictures"
            )
        if options.events and not (self.place_names or self._file):
            raise UsageError("events happen at lines and zones: add --line or --zone", "--events")

    @property
    def place_names(self) -> set[str]:
        holders: list[Camera | VideoOptions] = [self.options, *self.listed.values()]
        return {name for holder in holders for name in (*holder.lines, *holder.zones)}

    def take_saved_change(self) -> tuple[list[Camera], list[str]]:
        """The cameras that are new or changed, and the names that are gone. A bad edit raises, once."""
        if self._file is None or (saved := self._file.saved_change()) is None:
            return [], []
        cameras = self._completed(saved)
        if not self.tracks and any(camera.lines or camera.zones for camera in cameras.values()):
            raise InvalidInputError(f"{self._file.path}: lines and zones need a command started with --track")
        earlier, self.listed = self.listed, cameras
        changed = [camera for name, camera in cameras.items() if camera != earlier.get(name)]
        return changed, [name for name in earlier if name not in cameras]

    def _completed(self, cameras: Mapping[str, Camera]) -> dict[str, Camera]:
        """With the command line's lines and zones, unless a camera has its own of the same name."""
        if twice := cameras.keys() & self.given.keys():
            raise InvalidInputError(f"{self.options.sources_file}: {min(twice)} is on the command line too")
        return {
            name: Camera(source, {**self.options.lines, **lines}, {**self.options.zones, **zones})
            for name, (source, lines, zones) in cameras.items()
        }
