"""What a detector's video model takes and returns. The backend and the client read it from here."""

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from boxwright_client.errors import InvalidInputError
from boxwright_client.video.display import WIDEST_PIXEL

MICROSECONDS = 1_000_000

# Inputs, each [1,P].
PACKETS = "packets"
PACKET_TIMES = "packet_times"
KEY_FRAMES = "key_frames"
# Outputs, each [1,F]. The detector's own outputs have a row for each frame that was detected.
FRAME_TIMES = "frame_times"
FRAME_FATES = "frame_fates"
# A parameter and an output, both in JSON, with which many streams share one sequence.
RUNS = "runs"

CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg")
CODECS_PARAMETER = "codecs"  # of the video model's config, in JSON

MOST_PACKETS = 1024  # of one stream in a request
MOST_RUNS = 256  # in a request
MOST_NEWEST = 32
MOST_UNANSWERED = 8  # requests of a stream

# A gRPC stream's errors have no status code, so these start the messages that a client should not retry.
REFUSED = "refused: "
FULL = "full: "
FAILED = "failed: "

# Matrices, transfer functions and primaries have their numbers in ITU-T H.273.
UNSPECIFIED = 2
HDR_TRANSFERS = PQ, HLG = 16, 18

# What keeps a live stream's frames from being answered. "network" is the neural network, and "start" is the
# wait for a decoder to open.
Limit = Literal["decoder", "network", "cores", "start"]


class Fate(IntEnum):
    """What became of a frame."""

    DETECTED = 0
    THINNED = 1  # by `max_fps`
    DROPPED = 2  # by `newest` or `age`, to keep up with a live source
    DAMAGED = 3


class VideoParameters(NamedTuple):
    """A request's parameters besides the detector's own. All but the last three are read at the start."""

    codec: str = ""
    # These four are for a bitstream that does not say.
    matrix: int = UNSPECIFIED
    full_range: bool = False
    transfer: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    pixel_aspect: float | None = None  # a container's, which overrules the bitstream's
    low_latency: bool = False
    max_fps: float | None = None
    rotation: int = 0  # degrees, anticlockwise
    mirrored: bool = False  # left to right, once it is turned
    newest: int | None = None

    def to_wire(self) -> dict[str, float | int | str]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "codec": (f"one of {', '.join(CODECS)}", lambda value: value in CODECS),
    "matrix": ("a whole number from 0 to 17", lambda value: type(value) is int and 0 <= value <= 17),
    "full_range": ("true or false", lambda value: type(value) is bool),
    "transfer": ("a whole number from 0 to 18", lambda value: type(value) is int and 0 <= value <= 18),
    "primaries": ("a whole number from 0 to 22", lambda value: type(value) is int and 0 <= value <= 22),
    "pixel_aspect": (
        f"a number from {1 / WIDEST_PIXEL} to {WIDEST_PIXEL}",
        lambda value: type(value) in (int, float) and 1 / WIDEST_PIXEL <= value <= WIDEST_PIXEL,
    ),
    "low_latency": ("true or false", lambda value: type(value) is bool),
    "max_fps": ("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf),
    "rotation": ("0, 90, 180 or 270", lambda value: type(value) is int and value in (0, 90, 180, 270)),
    "mirrored": ("true or false", lambda value: type(value) is bool),
    "newest": (
        f"a whole number from 0 to {MOST_NEWEST}",
        lambda value: type(value) is int and 0 <= value <= MOST_NEWEST,
    ),
}


def parse_video_parameters(parameters: Mapping[str, Any]) -> VideoParameters:
    """It passes over the parameters that are not its own."""
    own = {name: value for name, value in parameters.items() if name in _RULES}
    for name, value in own.items():
        expected, is_valid = _RULES[name]
        if not is_valid(value):
            raise InvalidInputError(f"{name} must be {expected}, not {value!r:.80}")
    return VideoParameters(**own)
