"""What decodes one video stream, and the decoder that every device has: FFmpeg's."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import av

from boxwright.manifest import Limits
from boxwright.pictures import Picture
from boxwright.progress import say
from boxwright.refusal import RefusalError
from boxwright.usage import Fallback
from boxwright_client.video.conversion import RgbConverter
from boxwright_client.video.decoding import RawPacket, open_software_codec
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import VideoParameters

# 8K. A decoder holds up to 16 frames, so the limit for pictures is too generous.
_MOST_PIXELS = 8192 * 4320
# FFmpeg counts the margins of its buffers too, so its own guard is looser than the limit.
_GUARD_FACTOR, _GUARD_MARGIN = 2, 1 << 16
_GUARD_ERRORS = (errno.EINVAL, errno.ERANGE)


class VideoCodec(ABC):
    """Decodes one video stream. Only one thread may use it."""

    fallback: Fallback | None = None

    @property
    @abstractmethod
    def sample_aspect_ratio(self) -> Any:
        """As the client's `Codec`."""

    @abstractmethod
    def expect(self, packets: Sequence[RawPacket]) -> None:
        """Names the packets that `decode` will get next, so that it can decode several at once."""

    @abstractmethod
    def decode(self, packet: RawPacket | None, /) -> Sequence[Any]:
        """As the client's `Codec`. It raises `RefusalError` for frames past the pixel limit."""

    @abstractmethod
    def picture(self, frame: Any, display: Display) -> Picture:
        """One of its frames, as it is shown. The picture lasts as long as it is kept."""

    @abstractmethod
    def close(self) -> None: ...


class SoftwareCodec(VideoCodec):
    def __init__(self, parameters: VideoParameters, limits: Limits) -> None:
        self._most_pixels = min(limits.max_image_pixels, _MOST_PIXELS)
        self.context = open_software_codec(parameters, _GUARD_FACTOR * self._most_pixels + _GUARD_MARGIN)
        self._converter = RgbConverter()
        self._has_decoded = False

    @property
    def sample_aspect_ratio(self) -> Any:
        return self.context.sample_aspect_ratio

    def expect(self, packets: Sequence[RawPacket]) -> None:
        """FFmpeg takes one at a time."""

    def decode(self, packet: RawPacket | None, /) -> Sequence[av.VideoFrame]:
        try:
            frames: list[av.VideoFrame] = self.context.decode(packet.to_av() if packet else None)
        except av.FFmpegError as error:
            self.check_size(self.context.width, self.context.height)
            # Some decoders keep no size when FFmpeg's guard stops them, so only the error tells.
            if error.errno in _GUARD_ERRORS and not (self._has_decoded or self.context.width):
                raise self._refusal("too large, or their header is damaged") from None
            raise
        finally:
            if packet is None:
                self.context.flush_buffers()  # or it would take no more
        self.check_size(self.context.width, self.context.height)
        for frame in frames:
            self.check_size(frame.width, frame.height)
        self._has_decoded = True
        return frames

    def picture(self, frame: Any, display: Display) -> Picture:
        height, width = display.shape(frame.height, frame.width)
        self.check_size(width, height)
        return Picture(self._converter.shown(frame, display), width * height)

    def close(self) -> None:
        """FFmpeg's decoder is freed with it."""

    def check_size(self, width: int, height: int) -> None:
        if width * height > self._most_pixels:
            raise self._refusal(f"{width}x{height} pixels")

    def _refusal(self, size: str) -> RefusalError:
        limit = f"{self._most_pixels / 1e6:g} megapixels"
        return RefusalError("too_large", f"its frames are {size}, and the limit is {limit}")


@cache
def say_why_in_software(reason: str) -> None:
    """Logs each reason once."""
    say(f"video is decoded in software, since {reason}")
