"""What a run of cameras tells whoever drives it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError

if TYPE_CHECKING:
    import av

EventKind = Literal["cross", "enter", "exit", "appear", "leave", "linger", "crowd", "online", "offline"]
Entry = dict[str, Any]  # one camera's part of the summary, ready for JSON


@dataclass(frozen=True, slots=True, eq=False)
class VideoFrame:
    source: str  # its name, which holds no password
    index: int  # from 0; frames that were dropped, thinned or damaged leave gaps
    time: float  # seconds from the source's first frame, by its timestamps
    detections: Detections
    pixels: NDArray[np.uint8] | None = None  # upright RGB, if asked for
    _decoded: "av.VideoFrame | None" = None  # in their place, for a stream that `keeps_yuv`

    @property
    def picture(self) -> "NDArray[np.uint8] | av.VideoFrame | None":
        """For the commands' outputs, which take either. It is not public."""
        return self._decoded or self.pixels


class CameraEvent(NamedTuple):
    """Something that happened at a camera. A field that does not apply to its kind is None."""

    id: str  # no other event has it, in any run
    source: str
    frame: int  # the frame at which it became known
    time: float  # when it happened, as a frame's time
    clock: float | None  # the same in Unix time, for a live source
    kind: EventKind
    line: str | None = None
    direction: str | None = None
    zone: str | None = None
    seconds: float | None = None  # inside the zone or, for `leave`, in view
    count: int | None = None  # type: ignore[assignment]  # how many make the crowd
    track_id: int | None = None
    label: str | None = None
    box: tuple[float, ...] | None = None  # x1, y1, x2, y2
    score: float | None = None
    reason: str | None = None  # why it is offline
    box_time: float | None = None  # of the frame that `box` is in, which may be later than `time`
    answers: Mapping[str, Any] | None = None  # its stages', by name, combined over its track

    def to_dict(self) -> dict[str, Any]:
        """The event as `detect --events` writes it."""
        fields = self._asdict() | {
            "clock": self.clock and iso_time(self.clock),
            "box": self.box and [*self.box],
            "box_time": None,
            "answers": None,
            **(self.answers or {}),
        }
        return {
            "event" if key == "kind" else key: value for key, value in fields.items() if value is not None
        }


class PictureSize(NamedTuple):
    """A source's first frame has come, or one of another size."""

    name: str
    image_size: tuple[int, int]  # height, width
    stated_frames: int


class Problem(NamedTuple):
    """One that the source outlasts."""

    name: str
    error: BoxwrightError
    has_opened: bool


class Status(NamedTuple):
    name: str
    entry: Entry
    watched_s: float = 0.0  # in all, by a live source's own times


class Finished(NamedTuple):
    """A source's last news."""

    name: str
    error: BoxwrightError | None = None
    was_stopped: bool = False  # it did not end by itself


News = VideoFrame | CameraEvent | PictureSize | Problem | Status | Finished


def iso_time(clock: float) -> str:
    return datetime.fromtimestamp(clock, timezone.utc).isoformat(timespec="milliseconds")
