"""What a front and a runner say to each other. Pictures travel in shared memory (`shared_memory`)."""

from typing import Literal

from msgspec import Struct, field, msgpack

from boxwright.geometry import Placement
from boxwright.jpeg import JpegLayout
from boxwright.manifest import Stage
from boxwright.refusal import Cause
from boxwright.usage import Usage
from boxwright_client.contract import Parameters
from boxwright_client.pixel_values import ValueRange
from boxwright_client.video.protocol import Limit, VideoParameters


class _Message(Struct, array_like=True, tag=True, gc=False):
    pass


class SharedPicture(Struct, array_like=True, gc=False):
    """A `Picture`, with the place of its content. The runner clears the byte at `flag` once it is done."""

    flag: int
    start: int
    stop: int
    frame_shape: tuple[int, ...] | None
    pixel_count: int
    is_plain_jpeg: bool
    orientation: int | None
    jpeg_layout: JpegLayout | None
    value_range: ValueRange | None = None
    has_more_pages: bool = False


class Job(Struct, array_like=True, gc=False):
    """The work on one picture. Stage "fused" is all of it; a later stage alone needs `size` and `tensors`."""

    token: bytes
    stage: Stage
    parameters: Parameters  # as `selection.for_labels` gives them
    masks: bool = False
    size: tuple[int, int] = (0, 0)
    tensors: dict[str, bytes] = field(default_factory=dict)
    picture: SharedPicture | None = None


class JobCall(_Message):
    """Queues `jobs`. If it has tokens to `collect`, it is answered with their outcomes once all are there."""

    jobs: list[Job]
    collect: list[bytes]
    # Leaves the results with the runner for a later step, and so does not fetch their masks.
    keep: bool = False
    in_parts: bool = False  # it is answered once any is there, and the others are `Unfinished`


class Cancel(_Message):
    """Ends those of these jobs that have not started, and a tiled one after the batch that it is at."""

    tokens: list[bytes]


class AskStatus(_Message):
    take_usage: bool


class Result(_Message):
    """In network pixels. Fronts do the rest, because there are several of them."""

    placement: Placement
    kept: bytes = b""
    masks: list[bytes] | None = None
    tensors: dict[str, bytes] = field(default_factory=dict)
    cut_short: bool = False


class Refused(_Message):
    cause: Cause
    message: str


class Lost(_Message):
    """The job's batch raised an error, which is in the log; no job has this token; or it was cancelled."""

    reason: Literal["failed", "unknown", "cancelled"]


class Unfinished(_Message):
    """Only for a call that is answered in parts."""


Outcome = Result | Refused | Lost | Unfinished


class PacketRun(Struct, array_like=True, gc=False):
    """One stream's packets in a request. Each of their frames gets a copy of `job`."""

    stream: int  # within its sequence
    starts: bool
    ends: bool
    parameters: VideoParameters
    job: Job
    packets: list[bytes]
    times: list[int]
    keys: list[bool]
    due_at: float | None = None  # of the first packet, by `time.monotonic`, if late ones may be shed


class RunAnswer(Struct, array_like=True, gc=False):
    stream: int
    times: list[int] = field(default_factory=list)
    fates: bytes = b""
    results: list[Result] = field(default_factory=list)  # of the frames that were detected
    failure: Refused | Lost | None = None
    limit: Limit | None = None  # why packets were shed


class PacketRequest(Struct, array_like=True, gc=False):
    number: int  # which its answer repeats
    sequence: int | str
    starts: bool
    ends: bool
    is_shared: bool  # by many streams, so it does not wait long for a slow one
    runs: list[PacketRun]
    refused: list[RunAnswer]  # by the front. Their packets are lost, so their streams end


class VideoCall(_Message):
    """Each request is answered by itself."""

    requests: list[PacketRequest]


class VideoAnswer(Struct, array_like=True, gc=False):
    number: int
    runs: list[RunAnswer] = field(default_factory=list)
    failure: Refused | Lost | None = None  # of the whole sequence


# A runner takes jobs from "serving" on, while it opens its further lanes.
Phase = Literal["loading", "serving", "loaded", "failed"]


class Status(Struct):
    pid: int
    phase: Phase
    problem: str  # why it failed
    busy_seconds: float  # the age of the oldest batch under way
    usage: Usage
    video_streams: int


encode = msgpack.encode
decode_request = msgpack.Decoder(JobCall | Cancel | VideoCall | AskStatus).decode
decode_outcomes = msgpack.Decoder(list[Outcome]).decode
decode_video_answers = msgpack.Decoder(list[VideoAnswer]).decode
decode_status = msgpack.Decoder(Status).decode
