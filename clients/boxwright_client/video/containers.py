"""Opens what holds a video: whether a file is one, whatever its name, and which of its streams to read."""

import re
import sys
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from boxwright_client.errors import InvalidInputError
from boxwright_client.video.camera_access import PYAV_VERSION, explain_failure, network_settings
from boxwright_client.video.logins import login_attempt
from boxwright_client.video.sources import Source, parse_source

# Before version 19, which dropped this argument, PyAV refuses a video with a tag that is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if PYAV_VERSION < 19 else {}
_WEBCAM_BY_PLATFORM = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}")}

# PNG, WebP, BMP, TIFF, and the brands that set AVIF and HEIC apart from MP4.
_PICTURE = re.compile(
    rb"\x89PNG|RIFF....WEBP|BM|II[*+]\0|MM\0[*+]|....ftyp(....){0,8}?(avi[fs]|hei[cxms]|mif1|msf1)", re.DOTALL
)
_HEADER_BYTES = 64
_JPEG, _JPEG_SUFFIXES = b"\xff\xd8\xff", (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
# A phone's JPEG may be followed by others: a preview, a depth map, a gain map.
_FEWEST_JPEGS = 5
_STILL_CODECS = ("mjpeg", "png", "bmp", "gif", "tiff", "webp")
_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg draws text files as a terminal would


def open_container(
    source: Source, options: Mapping[str, str] | None = None, times_reads: bool = True
) -> InputContainer:
    """`options` are FFmpeg's, for a URL. A camera that is off may hold this up for several seconds.

    Only an RTSP camera may be opened without `times_reads`. A read then lasts as long as it sends anything.
    """
    if source.kind == "url":
        with login_attempt(source):
            return _open(source, source.address, network_settings(source, options or {}, times_reads))
    if source.kind == "file":
        return _open(source, source.address, {})
    if sys.platform not in _WEBCAM_BY_PLATFORM:
        raise InvalidInputError("webcams are read on Linux and macOS only")
    driver, device = _WEBCAM_BY_PLATFORM[sys.platform]
    return _open(source, device.format(source.address), {"format": driver})


def _open(source: Source, address: str, settings: Mapping[str, Any]) -> InputContainer:
    try:
        container: InputContainer = av.open(address, "r", **settings, **_ANY_TAGS)
        return container
    except av.FFmpegError as error:
        reason, kind = reason_for(error), type(error)
    # Raised out here, so that FFmpeg's error is not kept as its context.
    if source.kind == "url":
        raise explain_failure(source, kind, reason)
    if source.kind == "webcam":
        raise InvalidInputError(f"cannot open it: check that it is plugged in, and not in use ({reason})")
    is_unreadable = issubclass(kind, OSError)
    raise InvalidInputError(f"cannot read it: {reason}" if is_unreadable else "not a video, or a damaged one")


def reason_for(error: av.FFmpegError) -> str:
    """Without the address, which may hold a password."""
    return "no answer in time" if isinstance(error, av.error.ExitError) else str(error.strerror)


def main_stream(container: InputContainer) -> VideoStream:
    """The one that is marked as the default. Among equals, a recording's largest and a camera's first."""
    best = container.streams.best("video")

    def rank(stream: VideoStream) -> tuple[bool, bool, int]:
        context = stream.codec_context
        # FFmpeg has counted each stream's first frames, and shows that only through its own choice.
        moves = context is not None and (context.name not in _STILL_CODECS or stream is best)
        area = context.width * context.height if moves and container.duration else 0
        return bool(stream.disposition & Disposition.default), moves, area

    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise InvalidInputError("it holds no video")
    stream = max(streams, key=rank)
    if stream.codec_context is None:
        raise InvalidInputError("its codec has no decoder here")
    return stream


def is_video(path: Path) -> bool:
    """By its content. False for a picture, and for what cannot be read."""
    try:
        if not path.is_file():  # looking into a pipe would use up its bytes
            return False
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if _PICTURE.match(header) or (header.startswith(_JPEG) and path.suffix.lower() in _JPEG_SUFFIXES):
            return False
        with open_container(parse_source(path)) as container:
            stream = main_stream(container)
            if stream.codec_context.name in _TEXT_CODECS or not stream.codec_context.width:
                return False
            fewest = _FEWEST_JPEGS if header.startswith(_JPEG) else 2
            filled = (packet for packet in container.demux(stream) if packet.size)
            return len(list(islice(filled, fewest))) == fewest
    except (InvalidInputError, av.FFmpegError, OSError):
        return False
