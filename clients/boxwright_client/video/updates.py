"""What a `Multiplexer` is asked for each stream, and what it reports."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.pixel_values import Pixels
from boxwright_client.transport import Query
from boxwright_client.video.protocol import Limit

if TYPE_CHECKING:  # it loads FFmpeg
    import av

    from boxwright_client.video.packets import Excerpt


class DamagedVideoError(InvalidInputError):
    """Some frames were lost to a damaged packet. The source goes on."""


class StreamSettings(NamedTuple):
    query: Query
    max_fps: float | None = None
    pixels: bool = False
    keep_s: float = 0.0  # how much of a camera's recent video `excerpt` can give
    waits: bool = True  # for a camera that has never opened, and for its server
    keeps_yuv: bool = False  # with `pixels`, a frame that is shown as it is stored comes as it was decoded


class Stream(Protocol):
    """A source, from when it is added until it ends or is removed."""

    def excerpt(self, start_time: float, end_time: float) -> "Excerpt | None":
        """The packets that it still holds of these times, from the key frame before. For any thread."""


class Online(NamedTuple):
    stream: Stream
    frame_rate: float
    stated_frames: int  # 0 where the source does not say
    is_live: bool


class Frame(NamedTuple):
    stream: Stream
    index: int  # type: ignore[assignment]
    time: float  # seconds, by the stream's own timestamps
    clock: float | None  # the Unix time at which a live frame reached this machine
    detections: Detections
    pixels: "Pixels | av.VideoFrame | None"


class Skipped(NamedTuple):
    """Frames that were not looked at."""

    stream: Stream
    dropped: int = 0
    thinned: int = 0
    damaged: int = 0
    limit: Limit | None = None  # why frames were dropped


class Damaged(NamedTuple):
    stream: Stream
    error: DamagedVideoError


class Offline(NamedTuple):
    """A camera or its server cannot be reached, and will be tried again."""

    stream: Stream
    error: BoxwrightError


class Ended(NamedTuple):
    stream: Stream
    error: Exception | None


Update = Online | Frame | Skipped | Damaged | Offline | Ended
