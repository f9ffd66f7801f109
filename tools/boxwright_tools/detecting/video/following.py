"""One source's frames, from their detections on: tracks, counts, text and the annotated video."""

import json
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from boxwright_client.counting import Event, Places, TrackCounter
from boxwright_client.tracking import Tracker, TrackingThresholds
from boxwright_client.video.frames import SourceStatistics, VideoFrame
from boxwright_tools.detecting.records import PictureResult, RunSettings
from boxwright_tools.detecting.video.cameras import Camera
from boxwright_tools.detecting.video.encoding import VideoFile
from boxwright_tools.detecting.video.messages import Notice, Text
from boxwright_tools.detecting.video.overlay import Overlay
from boxwright_tools.detecting.video.summary import FRAME_COUNTS, Entry
from boxwright_tools.outputs import Draft, Ending, Recording


class Following:
    """It lasts as long as the command, so counts carry on and ids stay unique whatever befalls the source."""

    def __init__(
        self,
        camera: Camera,
        job: RunSettings,
        thresholds: TrackingThresholds | None,
        statistics: SourceStatistics,
    ) -> None:
        self.source = camera.source
        self.target: Path | None = None
        self.is_recording = False
        self.ending: Ending | None = None  # set when the source ends by itself
        self._job, self._thresholds, self._statistics = job, thresholds, statistics
        self._tracker: Tracker | None = None
        self._counter = TrackCounter(camera.lines, camera.zones)
        self._overlay = Overlay(job.font)
        self._output: Draft | Recording | None = None
        self._video: VideoFile | None = None
        self._notices: list[Notice] = []
        self._index = 0
        self._printed: list[str] = []
        self._recorded: list[str] = []
        self._events: list[str] = []

    def change(self, camera: Camera) -> None:
        self.source = camera.source
        self._note(self._counter.reshape(Places(camera.lines, camera.zones)))

    def take(self, frame: VideoFrame) -> None:
        found, self._index = frame.detections, frame.index
        if self._thresholds:
            self._tracker = self._tracker or Tracker(self._frame_rate)
            wanted = self._thresholds.wanted(found)
            found = self._tracker.update(found, frame.time, confident=wanted)
            # Weak sightings count too: someone who is half hidden has not left a zone.
            self._note(self._counter.update(found, frame.time))
            found = found if wanted.all() else found[wanted]
        else:
            self._counter.capped_frames += found.capped
        printed, recorded = self._job.result_format.texts(
            PictureResult(self.source, found, frame.index, frame.time)
        )
        self._printed.append(printed)
        self._recorded.append(recorded)
        if self.target and frame.pixels is not None:
            self._video = self._video or self._open_video(self.target)
            self._overlay.draw(frame.pixels, found, frame.time, self._counter)
            self._video.write(frame.pixels, frame.time)

    def finish(self) -> None:
        self._note(self._counter.finish())
        video, output, ending = self._video, self._output, self.ending or Ending.STOPPED
        self._video = self._output = self.ending = None
        try:
            if video:
                video.close()
        finally:
            # A recording plays up to where it failed, but a draft lacks its index.
            is_playable = video and (isinstance(output, Recording) or not video.has_failed)
            if output and (notice := output.finish(ending if is_playable else Ending.NOTHING)):
                self._notices.append(Notice(f"warning: {notice}"))

    def new_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def new_text(self) -> Text:
        parts = self._printed, self._recorded, self._events
        self._printed, self._recorded, self._events = [], [], []
        return Text(self.source.name, len(parts[0]), *map("".join, parts))

    def entry(self) -> Entry:
        return {key: getattr(self._statistics, key) for key in FRAME_COUNTS} | self._counter.summary()

    def _open_video(self, target: Path) -> VideoFile:
        self._output = output = Recording(target) if self.is_recording else Draft(target)
        if isinstance(output, Recording) and output.notice:
            self._notices.append(Notice(f"note: {output.notice}"))
        return VideoFile(output.file, self._frame_rate, self._statistics.is_live, output.name)

    @property
    def _frame_rate(self) -> float:
        return min(self._statistics.frame_rate, self._job.max_fps or self._statistics.frame_rate)

    def _note(self, events: Iterable[Event]) -> None:
        for kind, place, track_id, label, time, seconds, *_ in events:
            record = {"source": self.source.name, "frame": self._index, "time": time}
            if kind in ("forward", "backward"):
                record |= {"event": "cross", "line": place, "direction": kind}
            else:
                record |= {"event": kind, "zone": place} | ({} if seconds is None else {"seconds": seconds})
            record |= {"track_id": track_id, "label": label}
            if self._statistics.is_live:
                record["clock"] = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            self._events.append(json.dumps(record) + "\n")
