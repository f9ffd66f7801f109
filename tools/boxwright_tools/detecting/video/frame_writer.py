"""Turns one source's frames into text and an annotated video, in its worker."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from boxwright_client import InvalidInputError
from boxwright_client.counting import TrackCounter
from boxwright_client.video.camera_group import RunningCamera
from boxwright_client.video.news import Finished, VideoFrame
from boxwright_tools.detecting.blurring import FrameBlur, VideoBlur
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.records import PictureResult, RunSettings
from boxwright_tools.detecting.video.overlay import Overlay
from boxwright_tools.detecting.video.video_file import VideoFile
from boxwright_tools.outputs import Draft, Ending, Recording

# A shorter video is done before processes could start.
_FRAMES_WORTH_PROCESSES = 60


class FrameText(NamedTuple):
    """Of some frames of one source: for stdout, and for the file of `-o`."""

    name: str
    printed: str
    recorded: str


class Notice(NamedTuple):
    """A line for stderr."""

    text: str


def ending_of(finished: Finished) -> Ending:
    if isinstance(finished.error, InvalidInputError):
        return Ending.FLAWED
    return Ending.STOPPED if finished.error or finished.was_stopped else Ending.WHOLE


def _write_blurred(frames: Iterable[tuple[VideoFrame, FrameBlur]], video: VideoFile) -> None:
    for frame, blur in frames:
        if frame.picture is not None:
            video.write(frame.picture, frame.time, blur.hide)


class FrameWriter:
    """`target` is for the annotated video. If that `is_recording`, it takes no earlier video's place.

    Up to `painters` processes draw it.
    """

    def __init__(
        self,
        source: InputSource,
        settings: RunSettings,
        target: Path | None,
        is_recording: bool,
        painters: int = 0,
    ) -> None:
        self._source, self._format = source, settings.result_format
        self._target, self._is_recording, self._painters = target, is_recording, painters
        self._overlay = Overlay(settings.font)
        self._blur = VideoBlur(settings.blurred) if settings.blurred else None
        self._output: Draft | Recording | None = None
        self._video: VideoFile | None = None
        self._notices: list[object] = []
        self._texts: list[tuple[str, str]] = []

    def take(self, frame: VideoFrame, camera: RunningCamera, counter: TrackCounter | None) -> None:
        if frame.index >= camera.record.told_frames:
            result = PictureResult(self._source, frame.detections, frame.index, frame.time)
            self._texts.append(self._format.texts(result))
        if self._target and frame.picture is not None:
            self._video = self._video or self._open_video(self._target, camera)
            if self._blur:
                _write_blurred(self._blur.add(frame), self._video)
            else:
                marks = self._overlay.marks(frame.detections, frame.time, counter)
                self._video.write(frame.picture, frame.time, marks.draw)

    def report(self) -> list[object]:
        news, texts, self._notices, self._texts = self._notices, self._texts, [], []
        if texts:
            news.append(FrameText(self._source.name, *map("".join, zip(*texts, strict=True))))
        return news

    def close(self, finished: Finished) -> None:
        video, output = self._video, self._output
        try:
            if video:
                with closing(video):
                    _write_blurred(self._blur.finish() if self._blur else (), video)
        finally:
            # A recording plays up to where it failed, but a draft lacks its index.
            is_playable = video and (self._is_recording or not video.has_failed)
            if output and (notice := output.finish(ending_of(finished) if is_playable else Ending.NOTHING)):
                self._notices.append(Notice(f"warning: {notice}"))

    def _open_video(self, target: Path, camera: RunningCamera) -> VideoFile:
        self._output = output = Recording(target) if self._is_recording else Draft(target)
        if isinstance(output, Recording) and output.notice:
            self._notices.append(Notice(f"note: {output.notice}"))
        statistics = camera.record.statistics
        painters = 0 if 0 < statistics.stated_frames < _FRAMES_WORTH_PROCESSES else self._painters
        return VideoFile(output.file, camera.frame_rate, statistics.is_live, output.name, painters)
