"""Snapshots, clips and the latest frame, made in a camera's worker from the packets that it holds.

Each errand only cuts an excerpt in the worker's own thread. Other threads decode and write.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.atomic_files import replacing
from boxwright_client import Client, Detections, Tls
from boxwright_client.counting import Places, foot
from boxwright_client.drawing import Canvas
from boxwright_client.video.camera_group import RunningCamera
from boxwright_client.video.news import CameraEvent
from boxwright_client.video.packets import Excerpt
from boxwright_client.video.protocol import MICROSECONDS
from boxwright_client.video.worker import Tell
from boxwright_tools.cameras.settings import CLIP_MARGIN_S
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.detecting.video.overlay import draw_shapes

Pixels = NDArray[np.uint8]
_Subject = tuple[CameraEvent, Detections | None]  # with what its snapshot marks

_JPEG_QUALITY = 85
_MP4_TIME_BASE = Fraction(1, 90_000)
# Of one worker. Past this many, detection matters more than another picture.
_WAITING_RECORDINGS = threading.Semaphore(64)
_DECODERS = ThreadPoolExecutor(2, "boxwright-snapshot")
_PREVIEWER = ThreadPoolExecutor(1, "boxwright-preview")


class Picture(NamedTuple):
    """The answer to a request for one."""

    request: int
    jpeg: bytes | None


class SnapshotSaved(NamedTuple):
    camera: str
    jpeg: bytes


class FootageProblem(NamedTuple):
    text: str


@dataclass(frozen=True)
class LatestFrame:
    request: int
    width: int | None
    is_quick: bool  # the latest key frame will do, which needs no others decoded

    def __call__(self, camera: RunningCamera, tell: Tell) -> None:
        time = camera.record.time
        excerpt = cutter(camera)(time, time)
        if excerpt and self.is_quick:
            excerpt = excerpt._replace(packets=excerpt.packets[:1])

        def answer() -> None:
            pixels = excerpt.pixels(time) if excerpt else None
            tell(Picture(self.request, None if pixels is None else as_jpeg(pixels, self.width)))

        _PREVIEWER.submit(answer)


@dataclass(frozen=True)
class RecordEvents:
    """Saves a snapshot and a clip for each of one camera's events."""

    events: list[CameraEvent]
    folder: StateFolder

    def __call__(self, camera: RunningCamera, tell: Tell) -> None:
        if not self.folder.has_room_for_media():
            return
        by_time: defaultdict[float, list[_Subject]] = defaultdict(list)
        for event in self.events:
            if event.kind == "crowd" and (crowd := _crowd_in_view(camera, event)):
                by_time[camera.record.time].append((event, crowd))
            else:
                time = event.time if event.box_time is None else event.box_time
                by_time[time].append((event, _own_object(event, camera.image_size)))
        for time, events in by_time.items():
            if not _WAITING_RECORDINGS.acquire(blocking=False):
                tell(
                    FootageProblem(
                        "snapshots are wanted faster than they can be made: list fewer in `snapshots`"
                    )
                )
            else:
                threading.Thread(target=_Recording(camera, time, events, self.folder, tell).make).start()


class _Recording:
    """The snapshots and clips of the events of one frame."""

    def __init__(
        self, camera: RunningCamera, time: float, subjects: list[_Subject], folder: StateFolder, tell: Tell
    ) -> None:
        self._time, self._subjects, self._folder, self._tell = time, subjects, folder, tell
        self._events = events = [event for event, _ in subjects]
        self._places, self._size = placed(camera), camera.image_size
        span = min(event.time for event in events) - CLIP_MARGIN_S, time + CLIP_MARGIN_S
        self._cut, self._wait_s = cutter(camera), span[1] - camera.record.time + 0.5
        self._span, self._so_far, self._frame = span, self._cut(*span), self._cut(time, time)

    def make(self) -> None:
        try:
            snapshots = _DECODERS.submit(self._save_snapshots)
            # If the worker stops meanwhile, the clip is cut short.
            threading.main_thread().join(max(self._wait_s, 0))
            self._save_clips()
            snapshots.result()
        finally:
            _WAITING_RECORDINGS.release()

    def _save_snapshots(self) -> None:
        if not self._frame or (pixels := self._frame.pixels(self._time)) is None:
            return
        for event, found in self._subjects:
            jpeg = as_jpeg(_marked(pixels.copy(), event, found, self._places))
            with self._saving("snapshot"), replacing(self._folder.media_file(event.id, ".jpg")) as draft:
                draft.write_bytes(jpeg)
                self._tell(SnapshotSaved(event.source, jpeg))

    def _save_clips(self) -> None:
        early, whole = self._so_far, self._cut(*self._span)
        if not early or not self._size:
            return
        # A camera that has reconnected since then no longer holds the event.
        has_event = whole and whole.packets[0].pts <= early.packets[-1].pts
        for event in self._events:
            with self._saving("clip"), replacing(self._folder.media_file(event.id, ".mp4")) as draft:
                write_clip(whole if whole and has_event else early, self._size, draft)

    @contextmanager
    def _saving(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, av.FFmpegError) as error:
            cause = getattr(error, "strerror", None) or error
            self._tell(FootageProblem(f"{self._events[0].source}: cannot save a {what}: {cause}"))


def connect_worker(url: str, timeout_s: float, tls: Tls | None) -> Client:
    """It is here so that a worker imports this module as it starts. Later, that would stall its cameras."""
    return Client(url, timeout_s=timeout_s, tls=tls)


def cutter(camera: RunningCamera) -> Callable[[float, float], Excerpt | None]:
    """Cuts from the camera's present stream, in any thread. All times are the camera's own."""
    stream, offsets = camera.stream, camera.offsets

    def cut_between(start: float, end: float) -> Excerpt | None:
        if stream is None or offsets is None:
            return None
        excerpt = stream.excerpt(start - offsets[1], end - offsets[1])
        return excerpt and excerpt._replace(origin=excerpt.origin - round(offsets[1] * MICROSECONDS))

    return cut_between


def placed(camera: RunningCamera) -> Places:
    """Its lines and zones, in the pixels of its present picture."""
    places, first, size = camera.plan.places, camera.record.first_size, camera.image_size
    return places.scaled(places.size or first[::-1]).scaled(size[::-1]) if first and size else places


def as_jpeg(pixels: Pixels, most_width: int | None = None) -> bytes:
    """From RGB."""
    height, width = pixels.shape[:2]
    shown: cv2.typing.MatLike = pixels
    if most_width and width > most_width:
        blending = cv2.INTER_AREA if width > 2 * most_width else cv2.INTER_LINEAR
        shown = cv2.resize(
            pixels, (most_width, max(1, round(height * most_width / width))), interpolation=blending
        )
    shown = cv2.cvtColor(shown, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", shown, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1].tobytes()


def write_clip(excerpt: Excerpt, image_size: tuple[int, int], path: Path) -> None:
    """The packets go into an MP4 file as they are."""
    codec, start = excerpt.parameters.codec, excerpt.packets[0].pts
    # Frames that lead an open group lack their references.
    packets = [packet for packet in excerpt.packets if packet.data and packet.pts >= start]
    shown_at = [round((packet.pts - start) / MICROSECONDS / _MP4_TIME_BASE) for packet in packets]
    # RTSP gives no decoding times. These rise, and none is later than its frame's own.
    in_order = sorted(shown_at)
    delay = max(decoded - shown for decoded, shown in zip(in_order, shown_at, strict=True))
    with av.open(str(path), "w", "mp4", {"movflags": "faststart"}) as container:
        stream = container.add_mux_stream(codec, width=image_size[1], height=image_size[0])
        stream.time_base, decoded_at = _MP4_TIME_BASE, -delay - 1
        for raw, shown, due in zip(packets, shown_at, in_order, strict=True):
            packet, decoded_at = raw.to_av(), max(due - delay, decoded_at + 1)
            packet.stream, packet.time_base = stream, _MP4_TIME_BASE
            packet.pts, packet.dts, packet.duration = (
                max(shown, decoded_at),
                decoded_at,
                in_order[-1] // len(packets),
            )
            container.mux(packet)


def _marked(pixels: Pixels, event: CameraEvent, found: Detections | None, places: Places) -> Pixels:
    canvas = Canvas(pixels)
    lines = {name: line for name, line in places.lines.items() if name == event.line}
    draw_shapes(canvas, lines, {name: zone for name, zone in places.zones.items() if name == event.zone})
    if found and found.image_size == pixels.shape[:2]:
        canvas.detections(found)
    return pixels


def _own_object(event: CameraEvent, image_size: tuple[int, int] | None) -> Detections | None:
    if not (event.box and image_size):
        return None
    boxes, scores = np.array([event.box], np.float32), np.array([event.score], np.float32)
    ids = np.array([event.track_id])
    return Detections(boxes, scores, np.zeros(1, np.int32), [event.label or ""], image_size, track_ids=ids)


def _crowd_in_view(camera: RunningCamera, event: CameraEvent) -> Detections | None:
    """An event has only the last to come in. The latest frame has them all, if they stayed."""
    if camera.seen is None or (zone := placed(camera).zones.get(event.zone or "")) is None:
        return None
    found = camera.seen.detections
    objects, parts = enumerate(zip(found.boxes.tolist(), found.labels, strict=True)), found.part_rows()
    is_inside = [
        zone.admits(label, 1, row in parts) and zone.distance(foot(box)) >= 0 for row, (box, label) in objects
    ]
    inside = found[np.array(is_inside, bool)]
    return inside if len(inside) >= (event.count or 1) else None
