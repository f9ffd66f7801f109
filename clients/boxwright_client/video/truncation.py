"""Whether a file is shorter than its container says. FFmpeg reads such a file as if it ended there."""

from pathlib import Path
from typing import BinaryIO

from av.video.stream import VideoStream

_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_RIFF_UNKNOWN_SIZE = 0xFFFFFFFF


def missing_bytes(stream: VideoStream, path: Path) -> int:
    """0 too where the container does not say: MPEG-TS, or a file that was written to a pipe."""
    if not path.is_file():
        return 0
    formats = stream.container.format.name.split(",")
    with path.open("rb") as file:
        if "mp4" in formats:
            stated = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
        elif "matroska" in formats:
            stated = _matroska_size(file)
        else:
            stated = _riff_size(file) if "avi" in formats else 0
    return max(0, stated - path.stat().st_size)


def _matroska_size(file: BinaryIO) -> int:
    file.seek(4)
    file.seek(_element_size(file), 1)
    return _element_size(file) + file.tell() if file.read(4) == _MATROSKA_SEGMENT else 0


def _element_size(file: BinaryIO) -> int:
    """Its leading zeros give its length. All ones means unknown."""
    first = file.read(1)
    length = 9 - int.from_bytes(first, "big").bit_length()
    ones = (1 << 7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & ones
    return 0 if size == ones else size


def _riff_size(file: BinaryIO) -> int:
    """A file past a gigabyte is several RIFF chunks."""
    end = 0
    while (header := file.read(8)).startswith(b"RIFF"):
        if (size := int.from_bytes(header[4:], "little")) == _RIFF_UNKNOWN_SIZE:
            return 0
        end += 8 + size
        file.seek(end)
    return end
