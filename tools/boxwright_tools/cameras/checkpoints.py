"""What a camera needs to carry on in `watch`'s next run, so that nobody is counted twice.

The same code gets its pickled tracker and counter back. Any other gets a handover, which is JSON. So the
names of its fields, and of those in the classes that it holds, are part of the state folder's format.
"""

import hashlib
import pickle
from contextlib import suppress
from functools import cache
from importlib import resources

import msgspec
import numpy as np

from boxwright_client.counting import CameraState, TrackCounter
from boxwright_client.counting.counter import CounterHandover
from boxwright_client.tracking.tracker import Tracker, TrackerHandover
from boxwright_client.video.camera_group import SavedCamera
from boxwright_client.video.camera_record import CameraRecord, LastFrame
from boxwright_tools.cameras.history import Checkpoint


class _Live(msgspec.Struct, tag="live"):
    source: str
    last_frame: LastFrame
    objects: tuple[TrackerHandover, CounterHandover] | None


class _Recording(msgspec.Struct, tag="recording"):
    source: str
    has_ended: bool
    told_frames: int
    told_events: int


def checkpoint_of(source: str, pickled_record: bytes, pickled_objects: bytes) -> Checkpoint:
    record: CameraRecord = pickle.loads(pickled_record)
    handover: _Live | _Recording
    if record.is_camera:
        state: CameraState | None = pickle.loads(pickled_objects)
        objects = (state.tracker.hand_over(), state.counter().hand_over()) if state else None
        handover = _Live(source, record.last_frame, objects)
    else:
        has_ended = record.statistics.has_ended and not record.statistics.has_failed
        again = record.for_second_reading()
        handover = _Recording(source, has_ended, again.told_frames, again.told_events)
    return Checkpoint(_code_version(), msgspec.json.encode(handover), pickled_objects)


def resumed(name: str, source: str, checkpoint: Checkpoint | None) -> SavedCamera:
    """It starts afresh if the checkpoint is another source's, or cannot be read."""
    handover: _Live | _Recording | None = None
    if checkpoint:
        with suppress(msgspec.DecodeError):
            handover = msgspec.json.decode(checkpoint.handover, type=_Live | _Recording)
    if not (checkpoint and handover and handover.source == source):
        return SavedCamera(CameraRecord(name))
    if isinstance(handover, _Recording):
        record = CameraRecord(name, told_frames=handover.told_frames, told_events=handover.told_events)
        record.statistics.has_ended = handover.has_ended
        return SavedCamera(record)
    record = CameraRecord.after_frame(name, handover.last_frame)
    if checkpoint.code_version == _code_version():
        return SavedCamera(record, pickle.loads(checkpoint.objects))
    if handover.objects is None:
        return SavedCamera(record)
    tracker, counter = handover.objects
    state = CameraState(Tracker.take_over(tracker), pickle.dumps(TrackCounter.take_over(counter)))
    return SavedCamera(record, state)


@cache
def _code_version() -> str:
    """Of the classes that a checkpoint pickles."""
    package = resources.files("boxwright_client")
    files = [
        *(package / "tracking").iterdir(),
        *(package / "counting").iterdir(),
        package / "stage_answers.py",
    ]
    sources = sorted(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(b"".join([*sources, np.__version__.encode()])).hexdigest()[:16]
